"""What settlement files leave out: items without a line, and batches that do not add up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change
from domain.core.ids import HOUSE
from domain.core.money import format_money
from domain.ledger.chart import ADJUSTMENTS
from domain.operations.cases import Case, CaseOpened, case_id, close_case, raise_case
from domain.payments.context import PaymentContext
from domain.payments.payment import ItemOverdue, Payment
from domain.settlement.batching import for_each
from domain.settlement.claims import BATCH_MISMATCH, MISSING
from domain.settlement.items import Item, items_of, settlement_of
from domain.settlement.releasing import settle_items

_MAX_SUMS = 4_096


class Gap(NamedTuple):
    """An item that no settlement line has settled."""

    payment_id: str
    item_id: str


@dataclass(frozen=True, kw_only=True)
class ReportMissing(Command[list[str]]):
    """Open a case for each of one book's items that is still unsettled. Returns the cases' ids."""

    gaps: tuple[Gap, ...]
    why: str
    evidence: str | None = None
    own_account_only: bool = False
    """Set if the evidence does not cover merchants' own accounts at the provider."""

    def streams(self) -> list[str]:
        return [gap.payment_id for gap in self.gaps]

    def decide(self, decision: Decision) -> list[str]:
        payments = [decision.get(gap.payment_id, Payment) for gap in self.gaps]
        decision.need([attempt for payment in payments for attempt in payment.attempts])
        cases = for_each(self.gaps, lambda gap: self._report(decision, gap))
        return [case for case in cases if case]

    def _report(self, decision: Decision, gap: Gap) -> str | None:
        context = PaymentContext(decision, decision.get(gap.payment_id, Payment))
        item = next((each for each in items_of(context.state) if each.id == gap.item_id), None)
        if item is None or settlement_of(context.payment, item):
            return None
        provider = item.attempt.provider
        terms = decision.policy.providers.get(provider)
        if self.own_account_only and terms and item.attempt.instruction.account != terms.account:
            return None
        if self.own_account_only and context.payment.request.rules.flow != "card":
            # Each bank's method settles on a schedule of its own, so it leaves no hole among cards.
            return None
        if cancel_out(context, item):
            return None
        if item.id not in context.payment.overdue:
            context.record(ItemOverdue(item=item.id))
        what = f"{item.kind.replace('_', ' ')} of {format_money(abs(item.amount), item.currency)}"
        opened = CaseOpened(
            kind=MISSING,
            subject=item.id,
            summary=f"{provider} has not settled a {what}: {self.why}.",
            at=decision.now,
            provider=provider,
            payment_id=gap.payment_id,
            amount=item.amount,
            currency=item.currency,
            evidence=self.evidence,
        )
        return raise_case(decision, context.book, opened).id


def with_its_reversal(context: PaymentContext, item: Item) -> list[Item]:
    """The item and its opposite, if neither is settled. Otherwise nothing."""
    pair = [
        each
        for each in items_of(context.state)
        if each.source == item.source
        and each.kind.removesuffix("_reversed") == item.kind.removesuffix("_reversed")
        and not settlement_of(context.payment, each)
    ]
    return pair if len(pair) == 2 else []


def cancel_out(context: PaymentContext, item: Item) -> bool:
    """A capture or refund that failed before the provider settled it may never get a line."""
    if not (pair := with_its_reversal(context, item)):
        return False
    settle_items(context, pair, item.source, context.now, borne_by=ADJUSTMENTS)
    for each in pair:
        if each.id in context.payment.overdue:
            missing = case_id(context.book, MISSING, each.id)
            close_case(context.decision, missing, "resolved", "It was reversed before it settled.")
    return True


class RemainderCleared(Change[Case]):
    """A resolution cleared a batch's remainder from the provider's settled account."""

    topic = "case.remainder_cleared.v1"

    batch_id: str
    amount: int

    def apply(self, case: Case) -> Case:
        return case


@dataclass(frozen=True, kw_only=True)
class CheckBatch(Command[None]):
    """Open a case for a batch that does not add up, or close the case once it does."""

    batch_id: str
    provider: str
    batch: str
    currency: str
    unexplained: int
    """The sum of its lines, including its payout, that no other case accounts for."""
    closings: int
    """How often its case had been closed when that was worked out."""

    def streams(self) -> tuple[str]:
        return (case_id(HOUSE, BATCH_MISMATCH, self.batch_id),)

    def decide(self, decision: Decision) -> None:
        (stream,) = self.streams()
        case = decision.find(stream, Case)
        if case and case.closings != self.closings:
            return
        if not self.unexplained:
            close_case(decision, stream, "resolved", "The batch is accounted for.")
            return
        size = format_money(abs(self.unexplained), self.currency)
        opened = CaseOpened(
            kind=BATCH_MISMATCH,
            subject=self.batch_id,
            summary=(
                f"The lines of batch {self.batch} come to {size} "
                f"{'more' if self.unexplained > 0 else 'less'} than was paid out."
            ),
            at=decision.now,
            provider=self.provider,
            amount=self.unexplained,
            currency=self.currency,
            evidence=self.batch_id,
        )
        raise_case(decision, HOUSE, opened)


def explain(
    remainder: int, case_amounts: Sequence[Sequence[int]], absent: Mapping[Gap, int]
) -> tuple[Gap, ...] | None:
    """Return the items that a batch lacks, if they and its open cases explain its remainder.

    `case_amounts` has, for each case, the amounts by which it may have unbalanced the batch.
    `absent` has the net that each unsettled item would have added, the likeliest first.
    """
    if remainder == sum(options[0] for options in case_amounts):
        return ()
    sums: dict[int, tuple[Gap, ...]] = {0: ()}
    steps: list[tuple[Sequence[int], tuple[Gap, ...]]] = [(options, ()) for options in case_amounts]
    for options, gap in steps + [((-net,), (gap,)) for gap, net in absent.items()]:
        # Among very many sums, one would fit by chance.
        known = list(sums.items()) if len(sums) < _MAX_SUMS else [(0, ())]
        for total, gaps in known:
            for amount in options:
                other = sums.get(total + amount)
                if other is None or len(gaps + gap) < len(other):
                    sums[total + amount] = gaps + gap
    return sums.get(remainder)
