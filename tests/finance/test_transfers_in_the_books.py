"""A transfer between two shards, as a close, the self-check and a paused pay run see it."""

from dataclasses import dataclass

import pytest

from domain.core.decision import Command, Decision
from domain.core.ids import book_of
from domain.core.refusals import RefusalError
from domain.ledger import transfer_rules
from domain.ledger.journal import balance_id, post
from domain.merchants.merchant import UpdateMerchant
from domain.transfers.commands import MakeTransfer
from domain.transfers.transfer import TransferDelivery, TransferTerms, transfer_id
from finance import closing
from finance.audit.records import open_findings
from finance.audit.shard import verify_shards
from finance.reports.calendar import parse_period
from finance.self_check.worker import Steps
from infra.regions.freeze import freeze
from infra.regions.tables import replicated_tables
from orchestration.transfers import deliver_from
from service import finance
from service.operations import read_health
from tests.finance.support import net

DAY = parse_period("2024-03-01", "period")


@dataclass(frozen=True, kw_only=True)
class BookArrivalAlone(Command[None]):
    book: str
    source: str

    def streams(self):
        return (balance_id(self.book),)

    def decide(self, decision: Decision) -> None:
        post(decision, self.book, self.source, transfer_rules.transfer_received("USD", amount=5))


async def departed(firm):
    """As if its process had been killed, it stays under way until something delivers it."""
    for each in firm.service.shards:
        each.shard.handle(TransferDelivery, lambda _: None)
    sender, recipient = await firm.merchant(), await firm.merchant()
    await firm.fund(sender, 1_000)
    terms = TransferTerms(sender=sender, recipient=recipient, amount=700, currency="USD")
    made = transfer_id(sender, "key")
    await firm.do(MakeTransfer(transfer_id=made, terms=terms))
    return made, recipient


async def frozen(firm):
    return net(await firm.report(closing.frozen_trial_balance, period=DAY))


async def test_a_close_names_a_transfer_that_is_under_way_and_then_delivers_it(firm):
    made, recipient = await departed(firm)
    firm.set_time("2024-03-02T12:00Z")
    async with finance.snapshot_of(firm.service) as snapshot:
        (blocker,) = (await closing.blocking(snapshot, DAY)).blockers
    assert (blocker.kind, blocker.id) == ("transfer_under_way", made)
    health = await read_health(firm.service)
    assert max(each.in_transit.age_seconds(health.now) for each in health.work) == 86_400
    assert (await verify_shards([each.database for each in firm.service.shards])).problems == []

    assert (await firm.close(DAY.name)).closed

    assert await firm.balance(recipient) == (0, 700, 0)
    assert ("in_transit", "USD") not in await frozen(firm)


async def test_a_close_takes_its_cuts_again_if_they_hold_only_one_half(firm, monkeypatch):
    sender, recipient = await firm.merchant(), await firm.merchant()
    await firm.fund(sender, 1_000)
    terms = TransferTerms(sender=sender, recipient=recipient, amount=700, currency="USD")
    plan, made, plans = closing.plan_close, transfer_id(sender, "key"), []

    async def plan_while_a_transfer_passes(snapshot, *args):
        # Only the house's shard has been read so far, and that is the recipient's.
        firm.set_time("2024-03-01T23:59Z")
        await firm.do(MakeTransfer(transfer_id=made, terms=terms))
        await deliver_from(firm.service.bus, [made])
        firm.set_time("2024-03-02T12:00Z")
        plans.append(await plan(snapshot, *args))
        return plans[-1]

    monkeypatch.setattr(closing, "plan_close", plan_while_a_transfer_passes)
    firm.set_time("2024-03-02T12:00Z")
    assert (await firm.close(DAY.name)).closed
    assert [each.kind for each in plans[0].blockers] == ["in_transit_not_zero"]
    assert ("in_transit", "USD") not in await frozen(firm)


async def test_the_self_check_finds_an_arrival_that_never_departed_from_another_shard(firm):
    made, recipient = await departed(firm)
    databases = [each.database for each in firm.service.shards]

    async def findings(book):
        own = firm.service.at(book)
        await own.reads.catch_up()
        async with own.database.own_connection() as live, own.database.own_connection() as copy:
            await live.execute("DELETE FROM self_check_progress")
            steps = await Steps.resume(own.database, live, copy, firm.clock, databases)
            while await steps.take_one():
                pass
            return [each.problem.kind for each in await open_findings(live)]

    assert await findings(book_of(made)) == []
    await firm.do(BookArrivalAlone(book=recipient, source=transfer_id(book_of(made), "other")))
    assert await findings(recipient) == ["departure_missing"]


async def test_a_standby_gets_the_keys_to_the_descriptions_of_transfers(firm):
    for each in firm.service.shards:
        assert "text_keys" in await each.database.query(replicated_tables, each.database.schema)


async def test_a_schedule_pays_nothing_while_payouts_are_frozen(firm):
    book, runs = await firm.payee(), finance.pay_run_service_of(firm.service)
    patch = {"payout_schedule": {"interval": "daily"}}
    await firm.do(UpdateMerchant(merchant_id=book, patch=patch))
    await freeze(firm.service.database, 0, firm.clock(), "test")
    try:
        with pytest.raises(RefusalError, match="frozen"):
            await runs.pay_what_is_due()
        assert await firm.balance(book) == (0, 100_000, 0)
    finally:
        await firm.service.database.run("DELETE FROM losses")
    await runs.pay_what_is_due()
    assert await firm.balance(book) == (0, 0, 100_000)
