"""Card setups do not steer payments."""

import pytest

from domain.core.values import SECOND
from domain.payments.providers import ProviderResponse
from orchestration.traffic import TrafficControl, TrafficRules
from tests.memory import MemoryBooks


@pytest.mark.parametrize(("amount", "falls"), [(0, False), (100, True)])
def test_a_decline_lowers_the_approval_rate_only_if_it_had_an_amount(amount, falls):
    books = MemoryBooks()
    traffic = TrafficControl({"a": TrafficRules(calls_per_second=1, timeout=SECOND)})
    before = traffic.health("a", None, books.now).approval_ppm
    books.pay(amount, capture="manual")
    traffic.began(books.provider_calls[0])
    traffic.ended(books.provider_calls[0], ProviderResponse(outcome="declined"), books.now)
    assert (traffic.health("a", None, books.now).approval_ppm < before) == falls
