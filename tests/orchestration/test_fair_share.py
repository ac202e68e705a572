"""One merchant's load takes no other's share of a provider."""

from domain.core.values import SECOND
from domain.routing.traffic import Priority
from orchestration.traffic import TrafficControl, TrafficRules
from tests.memory import MemoryBooks
from tests.site import eventually

LIVE, BACKLOG = Priority.LIVE, Priority.BACKLOG


def admitted(demand, seconds=20, rate=25):
    """Calls a second that each merchant gets, of those that it asks for at an even pace."""
    traffic = TrafficControl({"a": TrafficRules(calls_per_second=rate, timeout=30 * SECOND)})
    asks = sorted(
        (number * SECOND // per_second + 7 * place, merchant, priority)
        for place, ((merchant, priority), per_second) in enumerate(demand.items())
        for number in range(seconds * per_second)
    )
    got = dict.fromkeys(demand, 0)
    for at, merchant, priority in asks:
        now = 10**15 + at
        got[merchant, priority] += traffic.admit(
            "a", priority, now, past_breaker=False, merchant=merchant
        )
    return [calls / seconds for calls in got.values()]


def test_a_light_merchant_gets_all_that_it_asks_for_and_a_heavy_one_the_rest():
    heavy, light, queued = admitted({("big", LIVE): 100, ("small", LIVE): 2, ("tiny", BACKLOG): 1})
    assert (light, queued) == (2, 1)
    assert 22 <= heavy <= 23


def test_heavy_merchants_each_get_a_share_however_hard_one_of_them_asks():
    rates = admitted({("a", LIVE): 1000, ("b", LIVE): 30, ("c", LIVE): 30})
    assert min(rates) >= 25 / 4 and 25 <= sum(rates) <= 26


def test_a_merchant_alone_gets_the_whole_rate_and_its_live_payments_go_before_its_backlog():
    live, backlog = admitted({("a", LIVE): 20, ("a", BACKLOG): 100})
    assert live == 20 and 5 <= backlog <= 6


def test_a_merchant_whose_calls_hang_leaves_connections_to_the_others():
    rules = TrafficRules(calls_per_second=1000, max_connections=100, timeout=30 * SECOND)
    books = MemoryBooks(traffic=(traffic := TrafficControl(dict.fromkeys("abc", rules))))
    books.pay()
    (provider_call,) = books.provider_calls
    for step in range(500):
        now = books.now + step * SECOND // 100
        if traffic.admit("a", LIVE, now, past_breaker=False, merchant=provider_call.merchant):
            traffic.began(provider_call)

    assert not traffic.admit("a", LIVE, now, past_breaker=False, merchant=provider_call.merchant)
    assert traffic.admit("a", LIVE, now, past_breaker=False, merchant="another")


def test_a_merchants_queued_payments_do_not_wait_behind_anothers_backlog(new_site):
    site, backlog = new_site, 120
    with site.edit() as settings:
        settings["providers"]["alpha"]["calls_per_second"] = 10
    site.serve()
    heavy, light = site.merchant(), site.merchant()
    site.run("provider", "off", "alpha", "--why", "A backlog builds up")
    for _ in range(backlog):
        heavy.pay()
    payments = [light.pay() for _ in range(3)]
    site.run("provider", "auto", "alpha", "--why", "It drains")

    eventually(lambda: all(map(site.charges, payments)))

    charged = [charge["payment_id"] for charge in site.sandbox.charges("alpha")]
    assert max(charged.index(payment["id"]) for payment in payments) < backlog / 4
