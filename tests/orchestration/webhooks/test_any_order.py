"""Any order and duplication of a payment's webhooks ends in the same state and postings.

One story is played twice at a sandbox provider. The first time, each step's webhooks are processed
at once. The second time they are held, shuffled, repeated, and repeated under new ids, and some of
our own requests lose their answers. Both must end alike, and agree with the provider's books.
"""

import asyncio
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.core.refusals import RefusalError
from domain.core.values import SECOND
from domain.ledger.chart import PLATFORM_FEES, receivable
from domain.ledger.journal import balance_id
from domain.merchants.pricing import Quote
from domain.operations.cases import Case
from tests.launcher import LONG
from tests.memory import SHOP
from tests.orchestration.webhooks.rig import Rig

AMOUNT = 10_001
PRICING = Quote(percent="2.9", fixed={"USD": 30}).pricing()
MERCHANTS = ("capture", "refund", "cancel")

parts = st.sampled_from([1, 3_333, 3_334, 6_667, AMOUNT])
places = st.integers(0, 3)
after_capture = st.one_of(
    st.tuples(st.just("refund"), parts),
    st.tuples(st.just("dashboard_refund"), parts),
    st.tuples(st.sampled_from(["refund_fails", "refund_comes_back"]), places),
    st.tuples(st.just("dispute"), st.sampled_from([4_000, AMOUNT, AMOUNT + 150])),
    st.tuples(st.sampled_from(["won", "lost", "second_chargeback"]), places),
)
before_refunds = st.one_of(
    st.tuples(st.just("capture"), st.sampled_from([AMOUNT, 6_667])),
    st.tuples(st.sampled_from(["cancel", "expire", "fail_capture"]), st.just(0)),
)
stories = st.one_of(
    st.tuples(st.just("automatic"), st.lists(after_capture, min_size=2, max_size=8)),
    st.tuples(
        st.sampled_from(["automatic", "manual"]),
        st.builds(
            list.__add__,
            st.lists(before_refunds, min_size=1, max_size=3),
            st.lists(after_capture, max_size=3),
        ),
    ),
)


class Play:
    """With no `random`, every webhook is processed at once and no answer is lost."""

    def __init__(self, provider, has_fee, random=None):
        self.rig = Rig(provider, pricing=PRICING) if has_fee else Rig(provider)
        self.random = random
        self.held, self.delivered = [], []

    async def run(self, capture, steps):
        """Returns the steps that could be taken."""
        rig, taken = self.rig, []
        self.payment = rig.ask(AMOUNT, capture=capture)
        # Adyen's capture is our reply to the approval, so the story could not go on without it.
        await self.send(may_lose=capture == "manual" or rig.bench.stripe)
        for step in steps:
            await self.deliver(everything=False)
            # Equal ids in both plays, however many reads each has made.
            rig.bench.world.random.seed(f"step {len(taken)}")
            if await (self.ask if step[0] in MERCHANTS else self.befall)(*step, key=len(taken)):
                taken.append(step)
        await self.deliver(everything=True)
        # What we do in reply, such as a void, waits until now, so that both plays have one history.
        await rig.run_provider_calls()
        await self.deliver(everything=True)
        await rig.run_for(600, self.payment)
        if any(each.retry_until for each in rig.books.payment_state(self.payment).attempts):
            await rig.run_for(rig.books.policy.provider_retry_window // SECOND, self.payment)
        return taken

    async def send(self, *, may_lose=True):
        await self.rig.run_provider_calls(lose_answer=may_lose and self.chance(0.3))

    def chance(self, share):
        return self.random is not None and self.random.random() < share

    async def ask(self, action, amount, key, *, again=True):
        books = self.rig.books
        replies, books.provider_calls = books.provider_calls, []
        try:
            if action == "cancel":
                if books.payment_state(self.payment).payment.ending:
                    return False
                books.cancel(self.payment)
            else:
                getattr(books, action)(self.payment, amount, key=f"key {key}")
            await self.send()
            return True
        except RefusalError:
            if not (again and self.random):
                return False
        finally:
            books.provider_calls += replies
        # The merchant could not have asked for this before hearing what we have not yet heard.
        await self.deliver(everything=True)
        await self.rig.run_for(600, self.payment)
        self.rig.bench.world.random.seed(f"step {key}")
        return await self.ask(action, amount, key, again=False)

    async def befall(self, event, value, key):
        rig = self.rig
        if event in ("expire", "fail_capture"):
            return rig.on_charge(event)
        if event in ("dashboard_refund", "dispute"):
            return rig.on_charge(event.removeprefix("dashboard_"), amount=value)
        rows = rig.bench.rows("refunds" if event.startswith("refund") else "disputes")
        if not rows:
            return None
        chosen = rows[value % len(rows)]["id"]
        if event.startswith("refund"):
            return rig.control(f"refunds/{chosen}/fail", reversed=event == "refund_comes_back")
        return rig.control(f"disputes/{chosen}", outcome=event)

    async def deliver(self, *, everything):
        self.held += self.rig.post()
        while self.held and (everything or not self.chance(0.7)):
            notice = self.held.pop(self.random.randrange(len(self.held)) if self.random else 0)
            self.delivered.append(notice)
            batch = [notice]
            while self.chance(0.3):
                earlier = self.random.choice(self.delivered)
                renamed = earlier._replace(id=f"{earlier.id}:{len(self.rig.inbox.rows)}")
                batch.append(renamed if self.chance(0.7) else earlier)
            await self.rig.deliver(*batch)

    def state(self):
        document = self.rig.document(self.payment)
        for kind in ("captures", "refunds", "disputes"):
            document[kind] = {each["id"]: each | {"created_at": None} for each in document[kind]}
        if not document["amount_captured"]:
            # A lapse that is heard first ends the payment before an approval describes the card.
            del document["card"]
        cases = {case.opened.kind for case in self.rig.books.all(Case) if case.is_open}
        return document, cases

    def balances(self):
        balance = self.rig.books.aggregates.get(balance_id(SHOP))
        return {account: held for account, held in balance.state.accounts.items() if held}

    def entries(self):
        return {(each.kind, each.source): each.postings for each in self.rig.books.entries()}


def at_the_provider(entries, provider):
    return {
        cause: Counter(p for p in postings if p.account == receivable(provider))
        for cause, postings in entries.items()
    }


async def play_twice(provider, story, random, has_fee=True):
    capture, steps = story
    plain, scrambled = Play(provider, has_fee), Play(provider, has_fee, random)
    steps = await plain.run(capture, steps)
    assert await scrambled.run(capture, steps) == steps

    (charge,) = scrambled.rig.bench.rows()
    assert plain.rig.bench.rows() == [charge]
    ours, _ = scrambled.state()
    assert (ours["amount_captured"], ours["amount_refunded"], ours["amount_disputed"]) == (
        charge["captured"],
        charge["refunded"],
        charge["charged_back"],
    )
    owed = charge["captured"] - charge["refunded"] - charge["charged_back"]
    assert scrambled.rig.books.account(receivable(provider)) == owed
    assert set(scrambled.rig.states()) == {"done"}

    assert scrambled.state() == plain.state()
    assert scrambled.balances() == plain.balances()
    if charge["refunded"] == charge["captured"]:
        assert scrambled.rig.books.account(PLATFORM_FEES) == 0
    if not has_fee or len(ours["refunds"]) < 2:
        assert scrambled.entries() == plain.entries()
    else:
        # Shares of a fee add up exactly, so which refund bears the rounding depends on their order.
        theirs = at_the_provider(plain.entries(), provider)
        assert at_the_provider(scrambled.entries(), provider) == theirs


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
@settings(max_examples=150 if LONG else 60)
@given(story=stories, seed=st.integers(0, 2**32), has_fee=st.booleans())
def test_any_order_and_duplication_ends_in_the_same_state_and_postings(
    provider, story, seed, has_fee
):
    asyncio.run(play_twice(provider, story, Random(seed), has_fee))


HARD_STORIES = {
    "a failed refund is made again": [
        ("dashboard_refund", AMOUNT),
        ("refund_fails", 0),
        ("dashboard_refund", AMOUNT),
    ],
    "refunds round the fee": [("dashboard_refund", part) for part in (3_333, 3_334, 1)],
    "a dashboard refund looks like ours": [
        ("dashboard_refund", 3_333),
        ("refund", 3_333),
        ("refund_fails", 1),
    ],
    "a failed capture's hold lapses": [("fail_capture", 0), ("expire", 0)],
    "a won dispute is charged back again": [
        ("refund", 3_333),
        ("dispute", AMOUNT + 150),
        ("won", 0),
        ("second_chargeback", 0),
    ],
}


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
@pytest.mark.parametrize("name", HARD_STORIES)
async def test_the_stories_that_order_most_endangers_end_alike(provider, name):
    for seed in range(15 if LONG else 6):
        await play_twice(provider, ("automatic", HARD_STORIES[name]), Random(seed))
