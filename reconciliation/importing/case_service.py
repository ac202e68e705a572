"""Working on cases, whose resolutions can span the house book and a merchant's book."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from psycopg import AsyncConnection

from domain.bank.resolutions import BANK_CASES
from domain.core.decision import Decision
from domain.core.ids import is_id, is_merchant_id
from domain.core.money import format_money
from domain.core.refusals import conflict, invalid, not_found
from domain.operations.approvals import person, signer
from domain.operations.cases import Case, CaseClosed, Resolution
from domain.operations.consequences import Consequences
from domain.settlement.allocation import Target
from domain.settlement.cases import (
    ApproveResolution,
    CaseCommand,
    ProposeResolution,
    ReadCase,
    RematchLine,
    allocate_to,
    can_be_rematched,
    checked_text,
    closed_already,
    proposal_of,
)
from domain.settlement.claims import MISSING, Allocation, ClaimedLine, line_id
from domain.settlement.external_payments import AdoptPayment
from domain.settlement.previews import (
    CaseOptions,
    PreviewLine,
    PreviewRematch,
    PreviewResolution,
    case_options,
)
from domain.settlement.provider_accounts import our_payment_id
from domain.transfers.sellers import known_seller
from domain.transfers.splits import Split
from infra.event_store.folding import ask
from infra.settings import Settings
from orchestration.ports import Clock, CommandBus
from orchestration.transfers import read_merchants
from projections import settlement_queries as queries
from projections.cases import ORDER, case_document, cases, cases_by_id
from projections.paging import Page, PageRequest, merged_page
from reconciliation.bank.case_work import BankCases
from reconciliation.importing.line_poster import LinePoster
from reconciliation.importing.shards import Shards

Document = dict[str, Any]

_NOTHING_MORE = Consequences(("Nothing more: the case is closed.",))


class CaseAction(NamedTuple):
    """An action that has passed a dry run: what follows from it, and how to carry it out."""

    follows: Consequences
    run: Callable[[], Awaitable[Document]]


@dataclass(frozen=True, kw_only=True)
class CaseService:
    """Lists, previews and resolves cases. Each action returns the updated case."""

    bus: CommandBus
    shards: Shards
    settings: Settings
    clock: Clock
    actor: str
    line_poster_for: Callable[[str], LinePoster]
    bank: BankCases

    async def page(self, page: PageRequest, *, is_open: bool | None, **equal: str | None) -> Page:
        async def one_shards(wanted: PageRequest, connection: AsyncConnection) -> list[Document]:
            return (await cases(connection, wanted, is_open=is_open, **equal)).rows

        rows, cursor = await merged_page(
            lambda wanted: self.shards.rows(partial(one_shards, wanted)), ORDER, page
        )
        return Page([case_document(row, self.clock()) for row in rows], cursor)

    async def show(self, case_id: str) -> Document:
        ids = [case_id] if is_id(case_id, "cas") else []
        rows = await self.shards.rows(partial(cases_by_id, ids=ids))
        if not rows:
            raise not_found("case")
        if rows[0]["kind"] in BANK_CASES:
            case = case_document(rows[0], self.clock())
            return case | await self.bank.describe(case)
        (options,) = await self.shards.rows(partial(self._options, case_id), fresh=False)
        endings = [each._asdict() for each in options.endings]
        return case_document(rows[0], self.clock()) | options._asdict() | {"endings": endings}

    async def _options(self, case_id: str, connection: AsyncConnection) -> list[CaseOptions]:
        def question(decision: Decision) -> list[CaseOptions]:
            case = decision.find(case_id, Case)
            return [case_options(decision, case)] if case else []

        return await ask(connection, question, self.clock())

    async def do(self, command: CaseCommand) -> Document:
        case, claimed = await self.bus.submit(command)
        if case.opened.kind in BANK_CASES:
            await self.bank.finish(case)
        if claimed:
            await self._post(claimed)
        return await self.show(command.case_id)

    async def plan_resolution(
        self, case_id: str, resolution: Resolution, *, by: str, why: str
    ) -> CaseAction:
        signer(by, self.actor)
        if resolution.splits:
            splits = await self._with_terms(resolution.splits)
            resolution = resolution.model_copy(update={"splits": splits})
        command = ProposeResolution(
            actor=self.actor,
            case_id=case_id,
            resolution=resolution,
            by=by,
            why=checked_text(why, "why"),
            thresholds=self.settings.reconciliation.thresholds(),
        )
        return CaseAction(await self._preview(case_id, command), partial(self.do, command))

    async def plan_bank_match(
        self, case_id: str, items: Sequence[str], *, by: str, why: str
    ) -> CaseAction:
        """Match a statement's entry to items of the cash book, or to payouts."""
        case, _ = await self.bus.submit(ReadCase(case_id=case_id))
        resolution = Resolution(action="match", matches=await self.bank.matches_for(case, items))
        return await self.plan_resolution(case_id, resolution, by=by, why=why)

    async def match(
        self, case_id: str, items: Sequence[str], *, by: str, why: str, dry_run: bool = False
    ) -> Document:
        action = await self.plan_bank_match(case_id, items, by=by, why=why)
        return await self._take(case_id, action, dry_run)

    async def _with_terms(self, splits: tuple[Split, ...]) -> tuple[Split, ...]:
        """A seller that has been suspended since is still owed its share."""
        named = [each.merchant_id for each in splits]
        sellers = await read_merchants(self.bus, filter(is_merchant_id, named))
        terms = [known_seller(sellers, seller, "splits").profile for seller in named]
        return tuple(
            split.model_copy(update={"pricing": own.pricing, "reserve": own.reserve})
            for split, own in zip(splits, terms, strict=True)
        )

    async def plan_approval(self, command: ApproveResolution) -> CaseAction:
        signer(command.by, command.actor)
        return CaseAction(await self._preview(command.case_id), partial(self.do, command))

    async def plan_match(
        self, case_id: str, *, by: str, why: str, payment_id: str | None, line_key: str | None
    ) -> CaseAction:
        """Match an unmatched line to a payment, or a missing item to a line."""
        case, claimed = await self.bus.submit(ReadCase(case_id=case_id))
        if case.closed:
            return self._repeated(case_id, by, case.closed)
        if case.opened.kind == MISSING and line_key:
            provider = case.opened.provider or ""
            claimed = await self.line_poster_for(provider).find(line_id(provider, line_key))
            if claimed is None:
                raise not_found("line")
            payment_id = case.opened.payment_id
        if claimed is None or not can_be_rematched(claimed):
            detail = "Only a line that is a case, or was booked to an account, can be matched."
            raise conflict("nothing_to_match", detail)
        if payment_id:
            allocation = allocate_to(await self._target(payment_id), by_hand=True)
        elif target := (await self.line_poster_for(claimed.provider).targets([claimed.line]))[0]:
            allocation = allocate_to(target)
        else:
            detail = "Give the payment's id. The line's own ids lead to no payment."
            raise invalid("invalid_request", detail, "payment_id")
        command = self._rematching(claimed, allocation, by, why, "rematched")

        async def run() -> Document:
            await self._send(command)
            return await self.show(case_id)

        return CaseAction(await self._preview_match(claimed, command), run)

    async def plan_adoption(self, case_id: str, *, by: str, why: str) -> CaseAction:
        """Recreate a lost payment from its settlement line, and match the line to it."""
        signer(by, self.actor)
        by, why = person(by), checked_text(why, "why")
        case, claimed = await self.bus.submit(ReadCase(case_id=case_id))
        if case.closed:
            return self._repeated(case_id, by, case.closed)
        payment_id = claimed and our_payment_id(claimed.line)
        if not claimed or not payment_id or claimed.line.kind != "capture":
            detail = "A payment can be recreated only from a capture that has our reference."
            raise conflict("not_adoptable", detail)
        poster = self.line_poster_for(claimed.provider)
        await self.shards.catch_up()
        (known,) = await poster.targets([claimed.line])
        if known and known.payment_id != payment_id:
            raise conflict("not_adoptable", f"Its ids are those of {known.payment_id}.")
        adoption = AdoptPayment(actor=self.actor, payment_id=payment_id, claimed=claimed)
        command = self._rematching(claimed, allocate_to(Target(payment_id)), by, why, "adopted")

        async def run() -> Document:
            await self.bus.submit(adoption)
            await self._send(command)
            await poster.retry_cases()
            return await self.show(case_id)

        follows = await self._preview_match(claimed, command, adopts=True)
        others = "Any lines of its refunds and chargebacks that are cases are matched too."
        return CaseAction(follows.noting(others), run)

    async def propose(
        self, case_id: str, resolution: Resolution, *, by: str, why: str, dry_run: bool = False
    ) -> Document:
        action = await self.plan_resolution(case_id, resolution, by=by, why=why)
        return await self._take(case_id, action, dry_run)

    async def approve(self, command: ApproveResolution, *, dry_run: bool = False) -> Document:
        return await self._take(command.case_id, await self.plan_approval(command), dry_run)

    async def rematch(self, case_id: str, *, dry_run: bool = False, **match: Any) -> Document:
        return await self._take(case_id, await self.plan_match(case_id, **match), dry_run)

    async def adopt(self, case_id: str, *, by: str, why: str, dry_run: bool = False) -> Document:
        return await self._take(case_id, await self.plan_adoption(case_id, by=by, why=why), dry_run)

    async def _take(self, case_id: str, action: CaseAction, dry_run: bool) -> Document:
        case = await (self.show(case_id) if dry_run else action.run())
        return case | {"consequences": action.follows.sentences()}

    def _repeated(self, case_id: str, by: str, ending: CaseClosed) -> CaseAction:
        if ending.by != person(by) or ending.resolution not in ("rematched", "adopted"):
            raise closed_already(ending)
        return CaseAction(_NOTHING_MORE, partial(self.show, case_id))

    async def _preview(
        self, case_id: str, proposing: ProposeResolution | None = None
    ) -> Consequences:
        """Describe a new resolution, or else the one that awaits approval. Refuses an unfit one."""
        case, _ = await self.bus.submit(ReadCase(case_id=case_id))
        if case.closed:
            return _NOTHING_MORE
        chosen = proposing.resolution if proposing else proposal_of(case).remedy
        if chosen.payment_id:
            await self._target(chosen.payment_id)
        claimed, follows = await self.bus.submit(
            PreviewResolution(case_id=case_id, resolution=chosen, proposing=proposing)
        )
        if claimed:
            result, posting = await self.bus.submit(PreviewLine(claimed=claimed))
            if result.rejection:
                raise conflict("does_not_match", f"The line {result.rejection.summary}")
            follows = follows.then(posting)
        if chosen.matches:
            # The entry's own notes say what becomes of the case.
            follows = follows._replace(notes=()).then(await self.bank.preview(case, chosen.matches))
        return await self._with_late_entries(follows)

    async def _preview_match(
        self, claimed: ClaimedLine, command: RematchLine, *, adopts: bool = False
    ) -> Consequences:
        """What matching the line would cause. Refuses if it does not fit."""
        trial = claimed._replace(allocation=command.allocation, revision=claimed.revision + 1)
        tolerance = self.settings.reconciliation.fee_tolerance
        result, posting = await self.bus.submit(
            PreviewLine(claimed=trial, fee_tolerance=tolerance, adopts=adopts)
        )
        rejection = result.rejection
        # A mere difference in amount is allowed. It becomes a new case, which can be resolved.
        if rejection and not (rejection.difference and not claimed.allocation.has_item):
            raise conflict("does_not_match", f"The line {rejection.summary}")
        matched = f"The line is matched to {command.allocation.payment_id}"
        if rejection and rejection.difference:
            amount, currency = rejection.difference
            matched += (
                f", but the amounts differ by {format_money(abs(amount), currency)}. "
                "It is settled only once that difference is resolved"
            )
        in_house = await self.bus.submit(PreviewRematch(rematch=command, result=result))
        follows = Consequences((f"{matched}.",)).then(in_house).then(posting)
        return await self._with_late_entries(follows)

    async def _with_late_entries(self, follows: Consequences) -> Consequences:
        return follows.noting(*await self.shards.late_entry_notes(follows.dates))

    def _rematching(
        self, claimed: ClaimedLine, allocation: Allocation, by: str, why: str, how: str
    ) -> RematchLine:
        return RematchLine(
            actor=self.actor,
            line_id=claimed.id,
            revision=claimed.revision,
            allocation=allocation,
            by=by,
            why=why,
            resolution=how,
        )

    async def _send(self, command: RematchLine) -> None:
        moved = await self.bus.submit(command)
        await self.line_poster_for(moved.provider).post([moved])

    async def _post(self, claimed: ClaimedLine) -> None:
        (result,) = await self.line_poster_for(claimed.provider).post([claimed])
        if result.rejection:
            detail = f"The line is a case again: it {result.rejection.summary}"
            raise conflict("does_not_match", detail)

    async def _target(self, payment_id: str) -> Target:
        names = [payment_id] if is_id(payment_id, "pay") and "-" not in payment_id else []
        query = partial(queries.targets, provider="", names=names, thorough=True)
        if not await self.shards.rows(query):
            raise not_found("payment")
        return Target(payment_id)
