"""Builds the parts of `finance` from a service, for HTTP, the console and the command line."""

from contextlib import AbstractAsyncContextManager, ExitStack
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO

from domain.core.ids import HOUSE
from domain.ledger.payout_rules import Outcome
from domain.payouts.commands import ReportedOutcome
from domain.payouts.payout import NewOutcome, Reason
from finance.audit.records import refuse_if_damaged
from finance.closing import Closing, close_period
from finance.manual_entries import ManualEntries
from finance.payouts.answers import BankAnswers
from finance.payouts.exporting import Signatory
from finance.payouts.outcomes import OutcomeService
from finance.payouts.pay_runs import PayRunService
from finance.payouts.paying_accounts import PayingAccounts
from finance.payouts.service import PayoutService
from finance.reports.calendar import Period, parse_day
from finance.reports.report import Writer
from finance.reports.snapshot import LedgerSnapshot, open_snapshot
from finance.transfers import TransferService
from infra.projector.replay import Progress
from infra.security.beneficiaries import BeneficiaryStore
from reconciliation.own_payouts import OwnPayouts
from service.parts import Service

_KEPT_IN_MEMORY_BYTES = 1024 * 1024


def _bank_details_of(service: Service) -> BeneficiaryStore:
    house = service.at(HOUSE)
    return BeneficiaryStore(house.database, house.shard, service.installation)


def payout_service_of(service: Service) -> PayoutService:
    store = _bank_details_of(service)
    thresholds = service.settings.reconciliation.thresholds()
    reads = [shard.reads for shard in service.shards]
    paying = PayingAccounts(service.settings.bank_accounts, service.settings.finance.time_zone)
    before_export = partial(_refuse_damage, service)
    return PayoutService(
        service.bus, reads, store, thresholds, paying, service.clock, before_export
    )


def pay_run_service_of(service: Service) -> PayRunService:
    reads, time_zone = [each.reads for each in service.shards], service.settings.finance.time_zone
    payouts, is_automatic = payout_service_of(service), bool(service.settings.finance.payout_folder)
    return PayRunService(payouts, reads, time_zone, service.clock, batches_requests=is_automatic)


async def _refuse_damage(service: Service) -> None:
    for shard in service.shards:
        await shard.database.query(refuse_if_damaged)


def payout_outcomes(service: Service) -> OutcomeService:
    return OutcomeService(payout_service_of(service), service.clock)


def bank_answers(service: Service) -> BankAnswers:
    return BankAnswers(
        payout_service_of(service),
        payout_outcomes(service),
        OwnPayouts([shard.reads for shard in service.shards]),
        _bank_details_of(service),
        service.settings.finance.time_zone,
        service.clock,
    )


def transfer_service(service: Service) -> TransferService:
    reads = [shard.reads for shard in service.shards]
    thresholds = service.settings.reconciliation.thresholds()
    return TransferService(service.bus, reads, service.texts, thresholds)


def manual_entries_of(service: Service) -> ManualEntries:
    settings, reads = service.settings, [shard.reads for shard in service.shards]
    thresholds, time_zone = settings.reconciliation.thresholds(), settings.finance.time_zone
    return ManualEntries(service.bus, reads, service.texts, thresholds, time_zone)


def snapshot_of(
    service: Service, progress: Progress | None = None
) -> AbstractAsyncContextManager[LedgerSnapshot]:
    return open_snapshot(service.shards, service.settings, service.clock(), progress, service.texts)


async def marking(
    service: Service,
    outcome: NewOutcome,
    reason: Reason | None,
    day: str | None,
    instead_of: Outcome | None,
) -> ReportedOutcome:
    """What the bank says happened on a day is booked at that day's start."""
    if day is None:
        return ReportedOutcome(outcome, reason, None, instead_of)
    async with snapshot_of(service) as snapshot:
        start = snapshot.calendar.start_of(parse_day(day, "date"))
    return ReportedOutcome(outcome, reason, start, instead_of)


async def close(service: Service, signatory: Signatory, period: Period) -> Closing:
    moments = partial(snapshot_of, service)
    return await close_period(
        service.bus, moments, period, actor=signatory.actor, by=signatory.name
    )


async def produce(service: Service, write: Writer, progress: Progress | None = None) -> IO[bytes]:
    """Writes a whole report to a temporary file, which the caller closes.

    This way a slow reader holds no snapshot open, and a report that fails is never half sent.
    """
    with ExitStack() as on_failure:
        file = on_failure.enter_context(SpooledTemporaryFile(_KEPT_IN_MEMORY_BYTES))
        async with snapshot_of(service, progress) as snapshot:
            async for piece in write(snapshot):
                file.write(piece.encode() if isinstance(piece, str) else piece)
        file.seek(0)
        on_failure.pop_all()
    return file
