"""The simulation can fail: break any one of these guards, and the model finds a violation."""

import itertools
from typing import NamedTuple

import pytest

from devtools.simulation.model.judgement import judge
from devtools.simulation.reading import SimulatedReads
from devtools.simulation.stores import closes, marketplace
from devtools.simulation.stores.log import MemoryLog
from domain.bank import chain
from domain.bank.entries import BankEntry
from domain.core.values import DAY
from domain.ledger import journal as ledger
from domain.ledger import payment_rules
from domain.ledger.entries import Posting
from domain.ledger.funds import Funds
from domain.payments import advance, authorizing, disputes, ending, operations
from domain.payments.context import ProviderCall
from domain.payments.operation_commands import RefundPayment
from domain.payments.providers import ProviderResponse
from domain.payments.request import PaymentRequest
from domain.payouts import answers
from domain.recovery import transfers as lost_departures
from domain.recovery.losses import RecoverCharge
from domain.recovery.regions import Exposure, WitnessRecord
from domain.reserves import commands as reserves
from domain.reserves.reserve import Reserve
from domain.reserves.rolling import HeldPart
from domain.transfers import commands as transfers
from domain.transfers import division, share, transfer
from finance import closing
from finance.payouts import status_reports
from finance.payouts.service import PayoutService
from infra.event_store import writer
from infra.event_store.releases import ReleaseQueue
from infra.providers.adyen import adapter as adyen
from infra.providers.transport import NoReplyError
from infra.regions import freeze, promotion
from operations.recovery import confirmation, lost_transfers
from orchestration.recovery import RecoveryWorker
from orchestration.transfers import TransferDispatcher
from reconciliation.bank import importer as bank_importer
from reconciliation.bank import matcher
from reconciliation.bank.spool import Spool
from reconciliation.importing import importer
from tests.devtools.simulation.support import runs

_numbers = itertools.count()


class Break(NamedTuple):
    promise: str
    faults: str
    patches: list
    """Each is an owner, a name, and a function from what stands there to its broken form."""
    plan: dict = {}


def always(value):
    return lambda sound: lambda *_, **__: value


_PAYING = {"payout_runs": 1, "providers": ("alpha",), "seconds": 4, "payments": 6}


def recalls_nothing(sound):
    return lambda payout_service, actor, _: sound(payout_service, actor, [])


def with_a_later_position(sound):
    return lambda shard, why, position, *rest: sound(shard, why, position + 10**6, *rest)


def does_nothing(sound):
    async def nothing(*_):
        return False

    return nothing


def with_a_fresh_key(request):
    def broken(*arguments, **options):
        made = request(*arguments, **options)
        return made._replace(key=f"fresh-{next(_numbers)}")

    return broken


def answering_at_once(decide):
    def broken(self, job, batch):
        decide(self, job, batch)
        for decided, result in batch.results:
            if not decided.future.done():
                decided.future.set_result(result)

    return broken


def releasing_the_others(add):
    def broken(queue, batch, position):
        for earlier in queue.unconfirmed:
            queue._release(earlier)
            earlier.effects = []
        add(queue, batch, position)

    return broken


def calling_at_once(add):
    def broken(queue, batch, position):
        calls = writer._Batch()
        calls.effects = [each for each in batch.effects if isinstance(each, ProviderCall)]
        batch.effects = [each for each in batch.effects if not isinstance(each, ProviderCall)]
        calls.end = queue._released
        queue._release(calls)
        add(queue, batch, position)

    return broken


def with_a_cent_more(capture):
    def broken(provider, currency, **sums):
        entry = capture(provider, currency, **sums)
        return entry._replace(postings=(*entry.postings, Posting("bank", currency, 1)))

    return broken


def keyed_by_file(chunks):
    return lambda file: (
        ([line._replace(key=f"{file.name}:{line.key}") for line in lines], available)
        for lines, available in chunks(file)
    )


def without_the_last_line(chunks):
    return lambda *source: ((lines[:-1] or lines, rest) for lines, rest in chunks(*source))


def whatever_the_debts(limit):
    return lambda funds, from_payment=0: max(0, from_payment) + max(0, funds.available)


def without_pending_money(limit):
    return lambda funds, from_payment=0: limit(funds)


def except_for(exempt):
    return lambda require: lambda funds, what, *rest: what == exempt or require(funds, what, *rest)


def booked_each_time(arrive):
    def broken(self, decision):
        if decision.find(self.streams()[0], transfer.Transfer):
            transfer._book(decision, self.transfer_id, self.terms, self.effective_at, arrival=True)
        arrive(self, decision)

    return broken


def whatever_is_left(within):
    return lambda decision, terms, is_rest: (
        within(decision, terms, is_rest=True) if is_rest else terms
    )


def a_day_early(due):
    return lambda database, now, *rest: due(database, now + DAY, *rest)


def whatever_the_date(decide):
    def broken(self, decision):
        reserve = decision.get(self.reserve_id, Reserve)
        return bool(reserve.held and reserves.release(decision, reserve, reserve.held))

    return broken


def first_come_first(apportion):
    def broken(amount, weights):
        if not amount:
            return dict.fromkeys(weights, 0)
        first, *others = weights
        part = min(weights[first], amount)
        return {first: part, **apportion(amount - part, {each: weights[each] for each in others})}

    return broken


def duplicate_as_rejected(meaning):
    return lambda status: meaning(status).replace("duplicate", "rejected")


def only_debits(matched):
    return lambda facts, *rest: matched(facts, *rest) if facts.amount < 0 else ()


def with_a_fresh_id(entry_id):
    return lambda account, *rest: entry_id(f"{account}{next(_numbers)}", *rest)


def answering(value):
    async def answer(*_):
        return value

    return lambda sound: answer


_MARKET = {"marketplace": True, "shards": 2, "providers": ("alpha",), "payments": 3, "seconds": 2}
_LOSING = _MARKET | {"payout_runs": 1}
_BANKING = _PAYING | {"bank_accounts": True, "payments": 3, "seconds": 1, "payout_runs": 2}
_NO_NEWS = answers.Applied("already")
_NOT_SENT = ProviderResponse(outcome="not_processed", code="timeout", outage=True)
_DISPUTED = {"merchants": 1, "blows": 14, "providers": ("gamma",)}
_PAIR = {"paired": True, "payments": 12, "seconds": 3, "blows": 2}

BREAKS = {
    "fail over on a time-out": Break(
        "P1", "provider_hang", [(NoReplyError, "answer", always(_NOT_SENT))]
    ),
    "a fresh key on resend": Break(
        "P1",
        "provider_drop_response webhook_delayed",
        [(adyen, "request", with_a_fresh_key)],
        {"providers": ("gamma",)},
    ),
    "leave an unwanted approval standing": Break(
        "P1", "provider_late", [(ending, "_undo", always(False))]
    ),
    "take any request under a used key for its repeat": Break(
        "P1", "", [(PaymentRequest, "repeats", always(True))]
    ),
    "answer before the commit": Break(
        "P2", "commit_unclear_lost", [(writer.Writer, "_decide", answering_at_once)]
    ),
    "release what the stream does not have": Break(
        "P2", "region_cut_off promotion", [(Exposure, "may_release", always(True))], _PAIR
    ),
    "release a batch once the next is committed": Break(
        "P2", "region_cut_off promotion", [(ReleaseQueue, "add", releasing_the_others)], _PAIR
    ),
    "call a provider before its batch is confirmed": Break(
        "P1", "region_cut_off promotion", [(ReleaseQueue, "add", calling_at_once)], _PAIR
    ),
    "promote an exposed home's standby": Break(
        "P2", "regions_split promotion", [(promotion, "loss_reasons", always([]))], _PAIR
    ),
    "read without waiting for the read models": Break(
        "P2", "", [(SimulatedReads, "catch_up", does_nothing)]
    ),
    # The lack of funds would refuse most refunds past the capture too.
    "drop the refund limit": Break(
        "P3",
        "",
        [(RefundPayment, "limit", always(10**6)), (Funds, "require", always(None))],
    ),
    "pay out more than is available": Break("P3", "", [(Funds, "limit", always(10**9))]),
    "refund although the merchant is in debt": Break(
        "P3", "dispute", [(Funds, "limit", whatever_the_debts)], _DISPUTED
    ),
    "post an entry that does not balance": Break(
        "P3", "", [(ledger, "imbalance", always({})), (payment_rules, "capture", with_a_cent_more)]
    ),
    "skip the epoch check": Break(
        "P4",
        "pause commit_unclear_late",
        [(MemoryLog, "check_fence", always(None))],
        {"processes": 2},
    ),
    "renew a home's lease whatever its epoch": Break(
        "P4",
        "regions_split promotion",
        [(WitnessRecord, check, always(True)) for check in ("is_of", "has_recorded")],
        _PAIR,
    ),
    "promote without waiting out the lease": Break(
        "P4",
        "region_cut_off promotion",
        [(promotion, "fencing_wait", always(0))],
        _PAIR | {"payments": 3, "blows": 4},
    ),
    "leave the previous hash out of the next": Break(
        "P5", "", [(writer, "chain_hash", lambda sound: lambda _, *rest: sound(bytes(32), *rest))]
    ),
    "know a line by its file": Break("P6", "files_overlap", [(importer, "_chunks", keyed_by_file)]),
    "drop the last line of a file": Break("P6", "", [(importer, "_chunks", without_the_last_line)]),
    "keep the fee on a refund": Break("answers", "", [(operations, "fee_share_of", always(0))]),
    "refuse a refund that fits": Break("answers", "", [(RefundPayment, "limit", always(0))]),
    "refuse a payout that is covered": Break("answers", "", [(Funds, "limit", always(0))]),
    "refuse a refund that pending money covers": Break(
        "answers", "", [(Funds, "limit", without_pending_money)]
    ),
    "forget the bank's files after a restore": Break(
        "P8",
        "restore",
        [
            (PayoutService, "recover", recalls_nothing),
            (confirmation, "_require_every_file", does_nothing),
        ],
        _PAYING,
    ),
    "export before a promotion's loss is confirmed": Break(
        "P8", "lossy_promotion", [(freeze, "FOR_PAYOUTS", lambda _: ())], _PAYING | _PAIR
    ),
    "leave lost charges where they are": Break(
        "P1", "restore", [(RecoverCharge, "decide", always(False))], _PAYING
    ),
    "lose more than a promotion said": Break(
        "P2", "lossy_promotion", [(promotion, "Loss", with_a_later_position)], _PAIR
    ),
    "never look at what is due": Break(
        "settles", "provider_drop_request", [(RecoveryWorker, "_advance", does_nothing)]
    ),
    "transfer more than is available": Break(
        "P3", "", [(Funds, "require", except_for("transfer"))], _MARKET
    ),
    "hold more than is available": Break(
        "P3", "", [(Funds, "require", except_for("reserve"))], _MARKET
    ),
    "overdraw a seller for its part of a refund": Break(
        "P3", "", [(share, "funds_of", always(Funds(available=10**9)))], _MARKET
    ),
    "refuse a seller's part that is covered": Break(
        "answers", "", [(share, "funds_of", always(Funds()))], _MARKET
    ),
    "reverse more than was transferred": Break(
        "P3", "", [(transfers, "_within_original", whatever_is_left)], _MARKET
    ),
    "let two books use one transfer's key": Break(
        "P1", "", [(transfers.UseTransferKey, "decide", always(None))], _MARKET | {"payments": 1}
    ),
    "book a transfer each time that it is delivered": Break(
        "P8",
        "",
        [
            (transfer.TransferDelivery, "arrive", booked_each_time),
            (ledger.EntryPosted, "claim", always(None)),
        ],
        _MARKET,
    ),
    "note a share's delivery without booking it": Break(
        "P8", "", [(share.ShareDelivery, "arrive", always(()))], _MARKET
    ),
    "never deliver what is due": Break(
        "P8",
        "",
        [(marketplace, "due_sources", answering([])), (TransferDispatcher, "start", always(None))],
        _MARKET,
    ),
    "close while money is in transit": Break(
        "P8",
        "",
        [
            # Deliveries wait for the sweep, so that midnight finds one under way.
            (TransferDispatcher, "start", always(None)),
            (closes, "blockers", answering(([], 0))),
            (closing, "_left_in_transit", always(closing.Closing(None))),
        ],
        _MARKET,
    ),
    "take a refund from the first seller first": Break(
        "P8", "", [(division, "apportion", first_come_first)], _MARKET
    ),
    "leave a chargeback with the payment's merchant": Break(
        "P3", "dispute", [(disputes, "follow_chargebacks", always(None))], _MARKET
    ),
    "free a reserve a day early": Break(
        "P3",
        "",
        [
            (marketplace, "due", a_day_early),
            (reserves.ReleaseDueReserve, "decide", whatever_the_date),
        ],
        _MARKET,
    ),
    "leave an arrival whose departure was lost": Break(
        "P8", "restore", [(lost_departures, "_restore_departure", always(False))], _LOSING
    ),
    "do not deliver again after a loss": Break(
        "P8", "restore", [(lost_transfers, "deliver", does_nothing)], _LOSING
    ),
    "keep a share that its payment has lost": Break(
        "P8", "restore", [(lost_departures, "_lost_steps", always(None))], _LOSING
    ),
    "release a debit at once": Break(
        "P3", "", [(authorizing, "release_delay", always(None))], {"bank_methods": True}
    ),
    "keep a second payment at the bank": Break(
        "P1", "", [(advance, "undo_unwanted", always(None))], {"bank_methods": True}
    ),
    "fail the payouts of a file that was sent twice": Break(
        "P8", "bank_repeats", [(status_reports, "_meaning", duplicate_as_rejected)], _BANKING
    ),
    "pass over a rejection": Break(
        "P8", "bank_rejects", [(answers.ApplyAnswer, "apply", always(_NO_NEWS))], _BANKING
    ),
    "pass over a return on a statement": Break(
        "P8", "bank_returns", [(matcher, "payouts_matched", only_debits)], _BANKING
    ),
    "take the entries of overlapping statements for new ones": Break(
        "P6",
        "bank_repeats",
        [
            (chain, "first_entry_id", with_a_fresh_id),
            (bank_importer, "place", does_nothing),
        ],
        _BANKING,
    ),
    "drop a statement's last entry": Break(
        "P6", "", [(Spool, "chunks", without_the_last_line)], _BANKING
    ),
    "leave the bank's charges out": Break(
        "P6", "", [(BankEntry, "charges", lambda _: 0)], _BANKING
    ),
    "never match an entry that came before its item": Break(
        "P8",
        "bank_rejects bank_delays",
        [(matcher.BankMatcher, "retry_cases", does_nothing)],
        _BANKING,
    ),
    "withhold nothing": Break("P3", "", [(HeldPart, "withhold", always(None))], _MARKET),
}


@pytest.mark.parametrize("name", BREAKS)
def test_the_model_finds_the_broken_promise(name, monkeypatch):
    promise, faults, patches, plan = BREAKS[name]
    for owner, attribute, broken in patches:
        monkeypatch.setattr(owner, attribute, broken(getattr(owner, attribute)))
    # Only the model's verdict counts here, and not what the run itself noticed.
    verdicts = (judge(run.evidence) for run, _ in runs(faults, **plan))
    assert any(found.promise == promise for verdict in verdicts for found in verdict)
