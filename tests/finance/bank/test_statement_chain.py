"""Each entry counts once, however the statements repeat, overlap or arrive."""

from dataclasses import replace

import pytest

from domain.bank.allocation import ClaimEntries
from infra.settings.bank_accounts import BankAccountSettings
from reconciliation.bank import importer, spool
from reconciliation.readers.bank.summary import inspect_bank_file
from reconciliation.readers.errors import SettlementFileError
from service.workers.bank import bank_importer
from tests.finance.bank.statements import (
    DAY_1,
    DAY_2,
    DAY_3,
    SETTINGS,
    Accountant,
    Entry,
    camt,
    counts,
)
from tests.finance.bank.support import OUR_IBAN
from tests.shared import SHARED, needs_shared

FEE = Entry(-100, "Account fee")
INTEREST = Entry(100, "Interest")


@pytest.fixture
def settings():
    return SETTINGS


@pytest.fixture
def ann(treasury):
    return Accountant(treasury)


async def test_a_reused_id_and_a_day_of_overlap_count_every_entry_once(ann):
    second_day = FEE._replace(day=DAY_2), FEE._replace(day=DAY_2)
    first = camt(DAY_2, 10_000, FEE._replace(day=DAY_1), *second_day, since=DAY_1)
    overlapping = camt(DAY_3, 9_900, *second_day, FEE, since=DAY_2)
    assert counts(await ann.take(first)) == (3, 3, 0)
    assert counts(await ann.take(overlapping)) == (3, 1, 2)
    assert counts(await ann.take(camt("2025-03-02", 9_600, FEE))) == (1, 1, 0)
    assert counts(await ann.take(first, overlapping, first)) == (9, 0, 9)
    assert await ann.totals("bank:main", "bank_fees") == (9_500, 500)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
async def test_equal_entries_count_even_if_the_balance_comes_back_within_a_day(ann, order):
    parts = [(500, FEE), (400, INTEREST), (500, FEE)]
    statements = [camt(DAY_1, *each, name=str(number)) for number, each in enumerate(parts)]
    for number in order:
        assert counts(await ann.take(statements[number])) == (1, 1, 0)
    whole_day = camt(DAY_1, 500, FEE, INTEREST, FEE, name="day")
    assert counts(await ann.take(whole_day, *statements)) == (6, 0, 6)
    assert await ann.totals("bank:main", "bank_fees") == (400, 200)


@pytest.mark.parametrize("order", [1, -1])
async def test_an_overlap_that_adds_up_to_zero_counts_once(ann, order):
    kinds = (FEE, FEE, INTEREST, FEE._replace(amount=-300))
    entries = [each._replace(bank_reference=f"B{n}") for n, each in enumerate(kinds)]
    statements = [camt(DAY_1, 900, *entries[:3]), camt(DAY_1, 800, *entries[1:], name="2")]
    seen = [counts(await ann.take(each)) for each in statements[::order]]
    assert seen == [(3, 3, 0), (3, 1, 2)]
    assert await ann.totals("bank:main", "bank_fees") == (500, 500)


@pytest.mark.parametrize(
    ("amounts", "parts"),
    [
        ((88, -33, -63, 8), [(0, 1), (0, 2), (1, 4)]),
        ((100, -100), [(0, 2), (0, 1), (1, 2)]),
        ((100, -100, 300, -300, 100), [(0, 2), (2, 3), (2, 5)]),
    ],
)
async def test_references_show_an_overlap_wherever_the_balance_comes_back_to(ann, amounts, parts):
    entries = [
        (FEE if amount < 0 else INTEREST)._replace(amount=amount, bank_reference=f"B{number}")
        for number, amount in enumerate(amounts)
    ]
    statements = [
        camt(DAY_1, 900 + sum(amounts[:start]), *entries[start:stop], name=f"{start}-{stop}")
        for start, stop in parts
    ]
    assert sum([(await ann.take(each))["matched"] for each in statements]) == len(amounts)
    assert (await ann.take(*statements))["matched"] == 0
    assert await ann.totals("bank:main") == (900 + sum(amounts),)


async def test_a_reference_that_the_bank_uses_again_shows_no_overlap(ann):
    for number, (opening, entry) in enumerate([(500, FEE), (400, INTEREST), (500, FEE)]):
        statement = camt(DAY_1, opening, entry._replace(bank_reference="1"), name=str(number))
        assert counts(await ann.take(statement)) == (1, 1, 0)


EQUAL_FEES = [
    camt(DAY_1, 500, FEE._replace(bank_reference="B1"), INTEREST),
    camt(DAY_1, 500, FEE._replace(bank_reference="B3"), name="2"),
]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("step", ["explain", "_pair"])
async def test_equal_entries_count_if_their_statements_are_imported_at_once(
    ann, monkeypatch, order, step
):
    slow, fast = EQUAL_FEES[::order]
    original = getattr(importer._Import, step)

    async def overtaken(*arguments):
        monkeypatch.setattr(importer._Import, step, original)
        await ann.take(fast)
        return await original(*arguments)

    monkeypatch.setattr(importer._Import, step, overtaken)
    assert (await ann.take(slow))["already_seen"] == 0
    assert counts(await ann.take(slow, fast)) == (3, 0, 3)
    assert await ann.totals("bank:main", "bank_fees") == (400, 200)


async def test_an_equal_entry_counts_if_it_came_while_an_import_was_interrupted(ann, monkeypatch):
    first, second = EQUAL_FEES
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ClaimEntries, "decide", lambda *_: 1 / 0)
        await ann.take(first)
    await ann.take(second)
    assert counts(await ann.take(first)) == (2, 2, 0)
    assert await ann.totals("bank:main", "bank_fees") == (400, 200)


async def test_a_statement_may_end_at_the_balance_of_one_that_another_has_repeated(ann):
    large = FEE._replace(amount=-300)
    await ann.take(camt(DAY_1, 900, large))
    await ann.take(camt(DAY_1, 900, large, FEE, name="2"))
    assert counts(await ann.take(camt(DAY_1, 500, INTEREST, name="3"))) == (1, 1, 0)


async def test_a_day_in_another_order_is_seen_and_one_with_other_entries_is_refused(ann):
    large = FEE._replace(amount=-300)
    await ann.take(camt(DAY_1, 1_000, FEE, large))
    assert counts(await ann.take(camt(DAY_1, 1_000, large, FEE, name="again"))) == (2, 0, 2)
    before = await ann.totals()
    with pytest.raises(SettlementFileError, match=f"other entries for {DAY_1}"):
        await ann.take(camt(DAY_2, 600, FEE), camt(DAY_1, 1_000, FEE, INTEREST, name="corrected"))
    for bad, cause in (
        (camt(DAY_2, 600, FEE, iban="GB82WEST12345698765432"), r"not in \[bank_accounts\]"),
        (camt(DAY_3, 500, FEE, closing=1), "line 2"),
        (camt(DAY_3, 500, FEE)[:-40], "line"),
    ):
        with pytest.raises(SettlementFileError, match=cause):
            await ann.take(camt(DAY_2, 600, FEE), bad)
    assert await ann.totals() == before


async def test_a_hole_is_a_case_until_its_statement_comes_even_if_it_was_booked(ann):
    assert counts(await ann.take(camt(DAY_3, 800, FEE))) == (1, 1, 0)
    outcome = await ann.take(camt(DAY_1, 1_000, FEE))
    assert counts(outcome) == (1, 1, 0, "statement_gap")
    assert outcome["cases"][0]["amount"] == -100
    await ann.resolve(outcome["cases"][0], "write_off")
    assert await ann.totals("bank:main", "write_offs") == (700, 100)
    assert await ann.audit() == []
    assert counts(await ann.take(camt(DAY_2, 900, FEE))) == (1, 1, 0)
    assert await ann.totals() == {"bank:main": 700, "bank_fees": 300, "opening_balances": -1_000}


async def test_an_import_that_is_killed_blocks_the_close_and_is_finished_by_the_next(
    ann, monkeypatch
):
    monkeypatch.setattr(spool, "ENTRIES_PER_COMMAND", 2)
    statement, decide, calls = camt(DAY_1, 1_000, *[FEE] * 5), ClaimEntries.decide, []

    def killed_at_the_second(command, decision):
        calls.append(command)
        if command is not calls[0]:
            raise RuntimeError("killed")
        return decide(command, decision)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr(ClaimEntries, "decide", killed_at_the_second)
        await ann.take(statement)
    await ann.matcher.follow_up()
    assert [each.kind for each in (await ann.firm.close(DAY_1)).blockers] == ["unfinished_import"]
    assert counts(await ann.take(statement)) == (5, 3, 2)
    assert await ann.totals("bank:main", "bank_fees") == (500, 500)


@needs_shared
async def test_real_statements_of_every_format_are_counted_once(ann):
    names = ("camt/two_statements_v2.xml", "camt/swiss_batch_entry", "camt/no_entries")
    names += ("mt940/german_sepa.sta", "mt940/citi.txt", "mt940/rabobank.sta", "mt940/mbank.sta")
    names += ("bai2/canadian.txt", "bai2/specification.txt")
    for path in (SHARED / "bank" / name for name in names):
        summary = inspect_bank_file(path)
        used = {(x.account, x.currency or end.closing.currency) for x, end in summary.statements}
        accounts = {
            f"{path.stem}-{number}": BankAccountSettings(
                currency=currency, name="Ours", account_number="1234", statement_ids=(name,)
            )
            for number, (name, currency) in enumerate(sorted(used))
        }
        settings = ann.service.settings.model_copy(update={"bank_accounts": accounts})
        importer = bank_importer(ann.service, "test")
        importer = replace(importer, matcher=replace(importer.matcher, settings=settings))
        outcome = await importer.take([(path, "one"), (path, "again")])
        assert (outcome["entries"] / 2, outcome["already_seen"]) == (summary.entries,) * 2, (
            path.name
        )
        assert {case["kind"] for case in outcome["cases"]} <= {"unmatched_bank_entry"}


CUT_OVER = {"main": SETTINGS["bank_accounts"]["main"] | {"cut_over": DAY_2, "opening_balance": 900}}


@pytest.mark.parametrize("settings", [SETTINGS | {"bank_accounts": CUT_OVER}])
async def test_the_opening_balance_replaces_earlier_cash_but_not_what_was_on_its_way(ann):
    await ann.firm.fund(await ann.firm.merchant(), 850, "EUR")
    ann.firm.set_time(f"{DAY_2}T08:00Z")
    await ann.reported(300, "po_arrives_later")
    assert await ann.totals("bank", "bank:main", "opening_balances") == (0, 900, 250)
    arrival = Entry(300, "po_arrives_later", day=DAY_2)
    outcome = await ann.take(camt(DAY_2, 1_000, FEE._replace(day=DAY_1), arrival, since=DAY_1))
    assert counts(outcome) == (2, 2, 0)
    assert await ann.totals("bank", "bank:main", "opening_balances") == (0, 1_200, -50)
    assert await ann.on_its_way() == []
    assert await ann.audit() == []


async def test_a_statement_that_adds_up_to_zero_is_followed_by_one_in_another_format(ann):
    await ann.take(camt(DAY_2, 900, FEE, INTEREST))
    head = f":20:2\n:25:{OUR_IBAN}\n:28C:2\n:60F:C240302EUR9,\n"
    later = f"{head}:61:240302D2,NCHGNONREF\n:86:Account fee\n:62F:C240302EUR7,\n-\n"
    assert counts(await ann.take(later)) == (1, 1, 0)
    assert await ann.totals("bank:main", "bank_fees") == (700, 300)
