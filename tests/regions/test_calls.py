from types import SimpleNamespace

import pytest

from api.http.region_calls import RegionCalls
from domain.regions import Renewal
from infra.database import Database
from orchestration.books import UnavailableError


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("renew", {"renewal": Renewal(1, "a", 1, (1, 1), exposed=False)}),
        ("cut", {"epoch": 1}),
        ("parcels", {"after": 0}),
    ],
)
async def test_a_region_between_two_schemas_is_unavailable_not_broken(postgres, name, arguments):
    async with Database(postgres, "set_aside") as database:
        calls = RegionCalls(None, SimpleNamespace(links=[SimpleNamespace(database=database)]))
        with pytest.raises(UnavailableError, match="rejoining"):
            await calls.answer(name, {"shard": 0, **arguments})
