"""A day closes by itself once its files have come and nothing blocks it. It begins on a Friday."""

from datetime import date

import pytest

from domain.core.values import DAY, HOUR
from domain.settlement.cases import NoteCase
from infra.regions.freeze import freeze
from reconciliation.fetching.queue import FetchQueue
from reconciliation.importing.importer import check_file, import_files
from reconciliation.readers.options import ReadOptions
from service.workers.back_office import close_due_days
from service.workers.bank import bank_importer
from service.workers.settlement import line_poster_for
from tests.finance.bank.support import ACCOUNTS, OUR_IBAN, bank_at
from tests.finance.support import at
from tests.finance.test_closing import OpenAnyCase


async def work(firm, now=None):
    """Returns the last day that is closed, and what the next one waits for."""
    if now:
        firm.set_time(now)
    waiting = await close_due_days(firm.service)
    closed = [day for (day,) in await firm.sql("SELECT last_day::text FROM closes")]
    return max(closed, default=None), waiting.reasons if waiting else []


async def import_fee(firm, tmp_path, day):
    path = tmp_path / f"{day}.csv"
    path.write_text(
        "balance_transaction_id,created_utc,reporting_category,currency,gross,fee,net\n"
        f"txn_{day},{day} 09:00:00,fee,usd,-1.00,0.00,-1.00\n"
    )
    file = check_file(path, "stripe", ReadOptions())
    await import_files(line_poster_for(firm.service, "a"), [file])


async def test_days_close_one_by_one_an_hour_after_they_end_until_a_case_blocks_one(firm):
    assert await work(firm) == (None, [])
    await firm.fund(await firm.merchant(), 100)

    assert await work(firm, "2024-03-02T00:59Z") == (None, [])
    assert await work(firm, "2024-03-04T01:00Z") == ("2024-03-03", [])
    assert len(await firm.sql("SELECT 1 FROM closes")) == 3

    await firm.do(OpenAnyCase(subject="odd"))
    closed, (reason,) = await work(firm, "2024-03-05T01:00Z")
    assert closed == "2024-03-03" and reason.endswith(": Odd.")
    await firm.do(OpenAnyCase(subject="odd", note="It is known."))
    assert await work(firm) == ("2024-03-04", [])


async def test_a_day_waits_only_for_a_provider_that_has_something_to_settle(firm, tmp_path):
    await firm.charge(await firm.merchant(), 1_000, via="a")
    await import_fee(firm, tmp_path, "2024-03-01")
    awaited = "a has items to settle, and none of its files reaches the end of {}."

    # That file came before the day was over.
    assert await work(firm, "2024-03-04T06:00Z") == (None, [awaited.format("2024-03-01")])
    await import_fee(firm, tmp_path, "2024-03-02")
    assert await work(firm) == ("2024-03-02", [awaited.format("2024-03-03")])


async def test_a_day_waits_until_stripe_has_been_read_for_all_of_it(firm):
    installation = firm.service.installation
    with installation.edit() as settings:
        settings["providers"]["a"]["fetch"] = True
    await firm.fund(await firm.merchant(), 100)
    queue, midnight = FetchQueue(firm.service.database, "a"), at("2024-03-02T00:00Z")
    unfinished = (None, ["Fetching last from a is not finished."])

    assert await work(firm, "2024-03-02T02:00Z") == (
        None,
        ["a has not been read up to the end of 2024-03-01."],
    )
    await queue.add("hour", {"last": midnight - HOUR}, midnight)
    (fetch,) = await queue.due(midnight)
    try:
        await queue.succeeded(fetch, midnight, None, midnight + HOUR)
        assert await work(firm) == unfinished
        # What is still pending is booked on a later day.
        await queue.succeeded(fetch, midnight + HOUR, None, midnight + 2 * DAY)
        assert await work(firm) == ("2024-03-01", [])
    finally:
        await firm.service.database.run("DELETE FROM fetches")


async def test_no_day_closes_while_a_loss_of_data_is_unchecked(firm):
    await firm.fund(await firm.merchant(), 100)
    database = firm.service.shards[1].database
    await freeze(database, 0, firm.clock.now, "test")
    try:
        closed, (reason,) = await work(firm, "2024-03-03T00:00Z")
    finally:
        await database.run("DELETE FROM losses")

    assert closed is None and "loss of data" in reason


def with_account(**more):
    account = ACCOUNTS["main"] | {"cut_over": date(2024, 3, 28), "opening_balance": 10**12} | more
    return pytest.mark.parametrize("settings", [{"bank_accounts": {"main": account}}])


async def import_statement(firm, bank, tmp_path):
    bank.post(OUR_IBAN, -100, "fee", "Account fee")
    name, text = bank.statement(OUR_IBAN)
    (tmp_path / name).write_text(text)
    await bank_importer(firm.service, "test").take([(tmp_path / name, name)])
    for (case,) in await firm.sql("SELECT id FROM cases WHERE is_open AND NOT explained"):
        await firm.do(NoteCase(case_id=case, by="Ann", text="A fee."))


@with_account()
async def test_easter_needs_only_thursdays_statement(firm, tmp_path):
    firm.set_time("2024-03-27T12:00Z")
    await firm.fund(await firm.merchant(), 100)
    awaited = "The bank account main has no statement up to the end of {}."

    assert await work(firm, "2024-03-28T20:00Z") == ("2024-03-27", [])
    bank = bank_at(lambda: at("2024-03-28T20:00Z") / 1e6)
    assert await work(firm, "2024-03-29T06:00Z") == ("2024-03-27", [awaited.format("2024-03-28")])
    await import_statement(firm, bank, tmp_path)

    assert await work(firm, "2024-04-03T06:00Z") == ("2024-04-01", [awaited.format("2024-04-02")])


@with_account()
@pytest.mark.parametrize(("statements", "closed"), [(1, "2024-03-28"), (2, None)])
async def test_an_evenings_statement_is_enough_unless_the_bank_sends_several_a_day(
    firm, tmp_path, statements, closed
):
    firm.set_time("2024-03-28T20:00Z")
    bank = bank_at(lambda: firm.clock() / 1e6)
    for _ in range(statements):
        await import_statement(firm, bank, tmp_path)

    assert (await work(firm, "2024-03-29T06:00Z"))[0] == closed


@with_account(daily_statements=False)
async def test_an_account_without_daily_statements_is_not_awaited(firm):
    firm.set_time("2024-03-28T12:00Z")
    await firm.fund(await firm.merchant(), 100)

    assert await work(firm, "2024-03-29T06:00Z") == ("2024-03-28", [])
