"""Read-only commands on a case: how it can be resolved, and what a resolution would book."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import book_of
from domain.core.refusals import RefusalError
from domain.ledger.chart import adjustable_accounts
from domain.operations.cases import DOES_NOT_FIT, Case, Resolution, case_id
from domain.operations.consequences import Consequences, consequences
from domain.payments.attempt import AT_PROVIDER
from domain.payments.context import PaymentContext, payment_streams
from domain.payments.payment import Payment
from domain.settlement.cases import ProposeResolution, RematchLine, try_resolution
from domain.settlement.claims import ABOUT_A_PAYMENT, MISSING, ClaimedLine
from domain.settlement.external_payments import AdoptPayment
from domain.settlement.posting import MatchResult, PostLines
from domain.settlement.provider_accounts import our_payment_id
from domain.settlement.resolutions import plan, unmatched_line_of
from domain.settlement.results import RecordLineResults


class ResolutionOption(NamedTuple):
    """A resolution that fits a case in its current state."""

    action: Literal["write_off", "adjust", "dismiss", "split", "match"]
    accounts: tuple[str, ...]
    takes_amount: bool


class CaseOptions(NamedTuple):
    """The ways in which a case can end now, and where its line went if it has ended."""

    endings: list[ResolutionOption]
    can_rematch: bool
    can_adopt: bool
    next_case_id: str | None


def case_options(decision: Decision, case: Case) -> CaseOptions:
    if not case.is_open:
        claimed = decision.find(case.opened.subject, ClaimedLine) if _is_of_a_line(case) else None
        latest = claimed.case_id if claimed else None
        return CaseOptions([], False, False, None if latest == case.id else latest)
    can_rematch, can_adopt = case.opened.kind == MISSING, False
    if claimed := unmatched_line_of(decision, case):
        line, held = claimed.line, claimed.allocation
        # A line that does not add up would differ from any other payment too.
        can_rematch = line.kind in ABOUT_A_PAYMENT and not (line.problem and held.has_item)
        is_lost = line.kind == "capture" and our_payment_id(line) and not held.payment_id
        can_adopt = bool(is_lost and line.approval_ref and not line.problem)
    return CaseOptions(resolution_options(decision, case), can_rematch, can_adopt, None)


def _is_of_a_line(case: Case) -> bool:
    return case.opened.subject.startswith("lin_") and "/" not in case.opened.subject


def resolution_options(decision: Decision, case: Case) -> list[ResolutionOption]:
    """Try each resolution against the real rules, so that none is offered and then refused."""

    def refusal_of(resolution: Resolution) -> str | None:
        try:
            plan(decision, case, resolution)
        except RefusalError as refusal:
            return DOES_NOT_FIT if refusal.code == DOES_NOT_FIT else refusal.field
        return None

    resolutions = [
        Resolution(action="write_off"),
        *(
            Resolution(action="adjust", account=account)
            for account in adjustable_accounts(case.opened.provider or "")
        ),
        Resolution(action="split"),
        Resolution(action="dismiss"),
    ]
    found: dict[str, ResolutionOption] = {}
    for resolution in resolutions:
        if (lacking := refusal_of(resolution)) != DOES_NOT_FIT:
            accounts = found[resolution.action].accounts if resolution.action in found else ()
            accounts += (resolution.account,) if resolution.account else ()
            found[resolution.action] = ResolutionOption(
                resolution.action, accounts, lacking == "amount"
            )
    return list(found.values())


class ResolutionPreview(NamedTuple):
    to_post: ClaimedLine | None
    """A line that is then posted in a merchant's book."""
    consequences: Consequences


@dataclass(frozen=True, kw_only=True)
class PreviewResolution(Command[ResolutionPreview]):
    case_id: str
    resolution: Resolution
    proposing: ProposeResolution | None = None
    """The command that would propose it, which decides whether a second approver is needed."""

    def streams(self) -> tuple[str, ...]:
        return (self.case_id,)

    def decide(self, decision: Decision) -> ResolutionPreview:
        case, trial = decision.get(self.case_id, Case), decision.dry_run()
        worked = try_resolution(trial, case, self.resolution)
        waits = bool(self.proposing and self.proposing.decide(decision.dry_run()).case.proposal)
        return ResolutionPreview(worked.to_post, consequences(trial)._replace(needs_approval=waits))


@dataclass(frozen=True, kw_only=True)
class PreviewRematch(Command[Consequences]):
    """What matching a line does in the house book, given the result in its merchant's book."""

    rematch: RematchLine
    result: MatchResult

    def streams(self) -> tuple[str, ...]:
        return self.rematch.streams()

    def decide(self, decision: Decision) -> Consequences:
        trial = decision.dry_run()
        self.rematch.decide(trial)
        RecordLineResults(posted=(), exceptions=(self.result,)).decide(trial)
        return consequences(trial)


@dataclass(frozen=True, kw_only=True)
class PreviewLine(Command[tuple[MatchResult, Consequences]]):
    """What posting a line in its merchant's book would cause."""

    claimed: ClaimedLine
    fee_tolerance: int = 0
    adopts: bool = False
    """Whether the line's payment is adopted first."""

    def streams(self) -> tuple[str, ...]:
        return payment_streams(self.claimed.allocation.payment_id or "")

    def decide(self, decision: Decision) -> tuple[MatchResult, Consequences]:
        trial, book = decision.dry_run(), book_of(self.streams()[0])
        if self.adopts:
            AdoptPayment(payment_id=self.streams()[0], claimed=self.claimed).decide(trial)
        posting = PostLines(book=book, lines=(self.claimed,), fee_tolerance=self.fee_tolerance)
        (result,) = posting.decide(trial)
        return result, consequences(trial)


@dataclass(frozen=True, kw_only=True)
class ReadPendingUndos(Command[tuple[bool, list[str]]]):
    """Returns whether a void or refund is in flight, and the cases that its refusal would open."""

    payment_id: str

    def streams(self) -> tuple[str, ...]:
        return (self.payment_id,)

    def decide(self, decision: Decision) -> tuple[bool, list[str]]:
        context = PaymentContext(decision, decision.get(self.payment_id, Payment))
        undos = [attempt for attempt in context.state.attempts if attempt.undoes]
        cases = [case_id(context.book, "undo_failed", each.approval or "") for each in undos]
        return any(each.status in AT_PROVIDER for each in undos), cases
