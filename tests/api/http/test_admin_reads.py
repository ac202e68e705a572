"""An admin key reads a merchant's data, but none of the secrets in it."""

from unittest.mock import AsyncMock, MagicMock, Mock

import orjson
import pytest

from api.http.payment_schemas import PaymentQuery
from api.http.routes import endpoints, payments
from domain.core.ids import derive_id
from infra.security.keyring import Keyring, challenge_sealer, endpoint_sealer
from projections.merchants import Caller
from projections.paging import Page
from tests.memory import SHOP

KEYRING = Keyring(lambda: "4f" * 32)
LINK = "https://shop.example/hooks/secret?token=secret"


def request_by(role, **parts):
    service = MagicMock(installation=Mock(keyring=KEYRING), clock=lambda: 1, **parts)
    return Mock(scope={"caller": Caller("key", SHOP, role, SHOP), "service": service})


@pytest.mark.parametrize(("role", "shown"), [("merchant", {"url": LINK}), ("admin", None)])
async def test_only_the_merchant_is_shown_a_challenge(role, shown):
    sealer = challenge_sealer(KEYRING)
    stored = {"next_action": sealer.seal(orjson.dumps({"url": LINK}).decode())}
    reads = AsyncMock()
    reads.together.return_value = dict(stored)
    reads.query.return_value = Page([{"document": stored}], None)
    request = request_by(role, sealer=sealer, reads=reads)

    one = await payments.get_payment(request, derive_id("pay", SHOP, "1"))
    listed = await payments.list_payments(request, PaymentQuery())

    assert [orjson.loads(one.body)] == orjson.loads(listed.body)["data"] == [{"next_action": shown}]


@pytest.mark.parametrize(("role", "shown"), [("merchant", LINK), ("admin", "https://shop.example")])
def test_only_the_merchant_is_shown_the_whole_url_of_an_endpoint(role, shown):
    row = {"id": "1", "types": ["*"], "enabled": True, "created_at": 0, "secrets": [("", None)]}
    row["sealed_url"] = endpoint_sealer(KEYRING).seal(LINK)

    assert endpoints._endpoint(request_by(role), row)["url"] == shown
