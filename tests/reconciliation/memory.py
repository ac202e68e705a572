"""Settlement lines against books in memory."""

import itertools
from collections import Counter

from domain.core.ids import HOUSE
from domain.ledger.chart import PENDING, receivable, unmatched
from domain.operations.approvals import Thresholds
from domain.operations.cases import Case, Resolution
from domain.payments.payment import Payment
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import DisputeEvent, DisputeMovement
from domain.settlement.allocation import Target
from domain.settlement.cases import ProposeResolution
from domain.settlement.claiming import ClaimLines, ImportedLine
from domain.settlement.claims import ClaimedLine, line_id
from domain.settlement.gaps import Gap, ReportMissing
from domain.settlement.items import items_of, settlement_of
from domain.settlement.lines import Line
from domain.settlement.posting import PostLines
from domain.settlement.results import RecordLineResults
from tests.memory import SHOP, MemoryBooks

_keys = itertools.count()


def line(kind, gross, fee=0, currency="USD", **fields):
    fields = {"key": f"key{next(_keys)}", "net": gross - fee, "type": kind} | fields
    return Line(number=1, kind=kind, currency=currency, gross=gross, fee=fee, **fields)


class SettlingBooks(MemoryBooks):
    """Every line is provider `a`'s."""

    def claim(self, each, payment_id=None):
        imported = ImportedLine(each, self.now, payment_id and Target(payment_id))
        (claim,) = self.do(ClaimLines(provider="a", file_id="", lines=(imported,)))
        return claim

    def post(self, claimed, **options):
        (verdict,) = self.do(PostLines(book=SHOP, lines=(claimed,), **options))
        if verdict.outcome != "wait":
            posted = (claimed.id,) if verdict.outcome == "posted" else ()
            self.do(RecordLineResults(posted=posted, exceptions=(verdict,)))
        return verdict.outcome

    def settle(self, payment_id, *lines):
        """As an import does: those that must wait for another are posted last."""
        waiting = [c for each in lines if (c := self.claim(each, payment_id).to_post)]
        for may_defer in (True, True, False):
            waiting = [each for each in waiting if self.post(each, may_defer=may_defer) == "wait"]
        self.check()

    def refunded(self, payment_id, amount, ref="re_1"):
        refund_id = self.refund(payment_id, amount)
        self.answer("approved", provider_ref=ref)
        return refund_id

    def dispute(self, payment_id, ref, *movements, stage=1):
        """A webhook, with each movement's key and amount."""
        report = DisputeEvent(
            dispute_ref=ref,
            status="open",
            stage=stage,
            amount=abs(movements[0][1]),
            currency="USD",
            movements=tuple(DisputeMovement(key=key, amount=amount) for key, amount in movements),
        )
        approval = self.state(payment_id).attempts[0]
        self.do(ApplyProviderEvent(attempt_id=approval, provider="a", report=report))

    def miss(self, payment_id):
        gap = Gap(payment_id, f"capture:{self.state(payment_id).captured_by}")
        return self.do(ReportMissing(gaps=(gap,), why="it is late"))

    def case(self, kind=None):
        (case,) = (c for c in self.all(Case) if c.is_open and kind in (None, c.opened.kind))
        return case

    def remedy(self, action, kind=None, threshold=10**9, by="Ada", **fields):
        command = ProposeResolution(
            case_id=self.case(kind).id,
            resolution=Resolution(action=action, **fields),
            by=by,
            why="agreed with the provider",
            thresholds=Thresholds(limits={"*": threshold}),
        )
        return self.work(command)

    def work(self, command):
        case, claimed = self.do(command)
        if claimed:
            self.post(claimed)
        self.check()
        return self.state(case.id)

    def claimed(self, each):
        return self.state(line_id("a", each.key))

    def total(self, account, currency="USD"):
        return self.account(account, currency) + self.account(account, currency, HOUSE)

    def check(self):
        """The journal against what payments and lines say of themselves."""
        expected = Counter()
        for payment in self.all(Payment):
            expected[PENDING, payment.request.currency] -= payment.pending
            for item in items_of(self.payment_state(payment.id)):
                if not settlement_of(payment, item):
                    expected[receivable("a"), item.currency] += item.amount
        for claimed in self.all(ClaimedLine):
            if claimed.allocation.state == "case":
                expected[unmatched("a"), claimed.line.currency] -= claimed.line.net
        for key in itertools.product((PENDING, receivable("a"), unmatched("a")), ("USD", "EUR")):
            assert self.total(*key) == expected[key], key
