"""A statement's entry is matched to what the cash book has, and only what is left is booked."""

from collections import Counter
from functools import partial
from unittest.mock import AsyncMock

import pytest

from domain.core.ids import book_of
from domain.core.refusals import RefusalError
from domain.ledger.entries import move
from domain.payouts.commands import ReportedOutcome
from finance.audit.models import compare_statements_with_cash_book
from finance.manual_entries import EntryRequest
from finance.reports.funds import bank_reconciliation
from operations.recovery import lost_entries
from reconciliation.bank.matcher import in_merchants_books
from reconciliation.readers.errors import SettlementFileError
from service.finance import manual_entries_of
from tests.finance.bank.statements import (
    DAY_1,
    DAY_2,
    DAY_3,
    SAVINGS_IBAN,
    SETTINGS,
    Accountant,
    Entry,
    camt,
    counts,
)
from tests.finance.bank.support import OUR_IBAN
from tests.finance.support import ANN

UNMATCHED = "unmatched_bank_entry"
ENTRY_IDS = "SELECT id FROM bank_entries"
STRIPE = Entry(5_000, party="Stripe Payments Europe")
LONG_ID = "po_1NqXaB2eZvKYlo2CMsdu7Hk3"


@pytest.fixture
def settings():
    return SETTINGS


@pytest.fixture
def ann(treasury):
    return Accountant(treasury)


async def test_a_provider_payout_is_found_by_its_reference_or_by_amount_sender_and_day(ann):
    for amount, reference in ((700, "TX123456789XT"), (700, LONG_ID), (5_000, "po_1"), (90, None)):
        await ann.reported(amount, reference)
    assert await ann.on_its_way() == [90, 700, 700, 5_000]
    wrapped = Entry(700, f"{LONG_ID[:9]} {LONG_ID[9:]}"), Entry(700, "TX1234 56789XT Account, bat")
    stranger = Entry(90, party="Erika Mustermann", text="Her rent")
    outcome = await ann.take(camt(DAY_2, 0, *wrapped, STRIPE, stranger))
    assert counts(outcome) == (4, 3, 0, UNMATCHED)
    assert await ann.totals("bank:main", "unmatched:bank") == (6_490 + 90, -90)

    case = await ann.cases.show(outcome["cases"][0]["id"])
    assert case["bank_entry"]["counterparty"] == "Erika Mustermann"
    stored = await ann.firm.sql("SELECT convert_from(state, 'UTF8') FROM events")
    assert not [text for (text,) in stored if "MUSTERMANN" in text.upper() or "rent" in text]
    (suggestion,) = case["suggestions"]
    await ann.cases.match(case["id"], [suggestion["item"]], by="Ann", why="It is Stripe's")
    assert await ann.totals() == {"bank:main": 6_490, "provider_settled:a": -6_490}
    assert await ann.on_its_way() == []


async def test_a_credit_waits_for_its_settlement_file_and_a_person_chooses_between_two(ann):
    assert counts(await ann.take(camt(DAY_2, 0, STRIPE))) == (1, 0, 0, UNMATCHED)
    await ann.reported(5_000, "po_first")
    assert await ann.open_cases() == []
    twins = [await ann.reported(5_000, reference) for reference in ("po_second", "po_third")]
    (case,) = (await ann.take(camt(DAY_3, 5_000, STRIPE)))["cases"]
    assert {x["item"] for x in (await ann.cases.show(case["id"]))["suggestions"]} == set(twins)
    await ann.cases.match(case["id"], ["po_third"], by="Ann", why="Stripe says so")

    (missing,) = (await ann.take(camt("2024-03-10", 10_000)))["cases"]
    assert (missing["kind"], "po_second" in missing["summary"]) == ("missing_from_bank", True)
    assert counts(await ann.take(camt("2024-03-19", 10_000, Entry(5_000, "po_second")))) == (
        1,
        1,
        0,
    )
    assert await ann.open_cases() == []
    assert await ann.totals("bank:main", "unmatched:bank") == (15_000, 0)


async def test_a_payout_that_its_report_only_names_is_booked_once_even_if_its_line_follows(ann):
    await ann.reported(5_000, kind="adjustment", batch="po_named", payout_date=DAY_2)
    assert counts(await ann.take(camt(DAY_2, 0, STRIPE))) == (1, 1, 0)
    assert await ann.totals() == {"bank:main": 5_000, "adjustments": -5_000}
    await ann.reported(5_000, "po_named")
    assert await ann.totals() == {"bank:main": 5_000, "adjustments": -5_000}
    assert await ann.open_cases() == await ann.on_its_way() == await ann.audit() == []


async def test_an_entry_pays_the_payouts_that_it_lists_and_its_charges_are_a_fee(ann):
    one, two, large = await ann.payouts(1_000, 2_000, 150_000)
    both = Entry(-3_000, payouts=((one, -1_000), (two, -2_000)), bank_reference="shared")
    charged = Entry(-152_600, payouts=((large, -150_000),), charges=2_600)
    assert counts(await ann.take(camt(DAY_2, 600_000, both, charged))) == (2, 2, 0)
    assert await ann.stages(one, two, large) == ["paid"] * 3
    assert await ann.totals("bank:main", "bank", "bank_fees") == (444_400, 0, 2_600)
    twice = Entry(-1_000, payouts=((one, -1_000),))
    assert counts(await ann.take(camt(DAY_3, 444_400, twice))) == (1, 0, 0, UNMATCHED)
    assert await ann.on_its_way() == await ann.audit() == []


async def test_a_debit_that_names_only_the_block_pays_all_that_were_not_rejected(ann):
    ids = await ann.payouts(1_000, 2_000, 4_000)
    debit = camt(DAY_2, 600_000, Entry(-5_000, block=await ann.block_id()))
    assert counts(await ann.take(debit)) == (1, 0, 0, UNMATCHED)
    assert await ann.stages(*ids) == ["batched"] * 3
    await ann.firm.outcomes.mark(ANN, [ids[1]], ReportedOutcome("failed", "account_closed"))
    await ann.matcher.follow_up()
    assert await ann.stages(*ids) == ["paid", "failed", "paid"]
    assert await ann.open_cases() == []


async def test_a_report_books_nothing_and_a_notification_explains_a_batch(ann):
    one, two, three, four = await ann.payouts(1_000, 2_000, 400, 500)
    intraday = camt(DAY_2, 0, Entry(-3_000, block=await ann.block_id()), kind="052")
    batch = Entry(-900, payouts=((three, -400), (four, -500)), bank_reference="B7")
    before = await ann.totals()
    assert counts(await ann.take(intraday, camt(DAY_2, 0, batch, kind="054"))) == (0, 0, 0)
    assert await ann.totals() == before
    parts = Entry(-1_000, payouts=((one, -1_000),)), Entry(-2_000, payouts=((two, -2_000),))
    statement = camt(DAY_2, 800_000, *parts, Entry(-900, bank_reference="B7"))
    assert counts(await ann.take(statement)) == (3, 3, 0)
    assert await ann.stages(one, two, three, four) == ["paid"] * 4
    assert await ann.totals("bank:main") == (796_100,)


async def test_an_outcome_given_by_hand_is_confirmed_and_overturning_it_is_a_case(ann):
    (payout,) = await ann.payouts(1_000)
    await ann.firm.outcomes.mark(ANN, [payout], ReportedOutcome("paid"))
    debit = camt(DAY_1, 200_000, Entry(-1_000, payouts=((payout, -1_000),)))
    assert counts(await ann.take(debit)) == (1, 1, 0)
    assert await ann.totals("bank:main") == (199_000,)
    await ann.firm.outcomes.mark(ANN, [payout], ReportedOutcome("failed", "other", None, "paid"))
    await ann.matcher.follow_up()
    assert [case["kind"] for case in await ann.open_cases()] == [UNMATCHED]
    assert await ann.totals("bank:main", "unmatched:bank") == (199_000, 1_000)


async def test_a_payout_that_its_shard_has_lost_is_paid_again_from_the_first_shards_record(
    ann, monkeypatch
):
    (payout,) = await ann.payouts(1_000)
    await ann.take(camt(DAY_2, 200_000, Entry(-1_000, payouts=((payout, -1_000),))))
    (entry,) = await ann.matcher.read(key for (key,) in await ann.firm.sql(ENTRY_IDS))
    await ann.matcher.release(in_merchants_books(entry, entry.matches))
    assert await ann.stages(payout) == ["batched"]
    rows = await ann.firm.report(bank_reconciliation, day=None)
    assert [each["unexplained"] for each in rows if each["account"] == "bank:main"] == [-1_000]
    monkeypatch.setattr(lost_entries, "start_of_loss", AsyncMock(return_value=0))
    await lost_entries.recover_entries(ann.service.bus, [x.database for x in ann.service.shards])
    assert await ann.stages(payout) == ["paid"]
    assert await ann.totals("bank:main") == (199_000,)

    await ann.firm.sql("UPDATE bank_entries SET in_house = amount")
    (problem,) = await ann.service.reads.query(compare_statements_with_cash_book)
    assert problem.kind == "cash_book_differs"


async def test_a_debit_that_names_nothing_pays_the_one_batch_of_its_sum_unless_a_rule_has_it(ann):
    ids = await ann.payouts(1_000, 2_000)
    assert counts(await ann.take(camt(DAY_2, 400_000, Entry(-3_000, "Account fee")))) == (1, 1, 0)
    assert await ann.stages(*ids) == ["batched"] * 2
    assert counts(await ann.take(camt(DAY_3, 397_000, Entry(-3_000, "Transfers")))) == (1, 1, 0)
    assert await ann.stages(*ids) == ["paid"] * 2


async def test_a_large_return_that_was_uploaded_needs_a_second_approver(ann):
    (payout,) = await ann.payouts(50_000)
    debit, credit = (Entry(n, payouts=((payout, n),), reason="AC04") for n in (-50_000, 50_000))
    (case,) = (await ann.take(camt(DAY_2, 200_000, debit, credit), actor="key_1"))["cases"]
    proposed = await ann.cases.match(case["id"], [payout], by="Ann", why="The bank confirms it")
    assert await ann.stages(payout) == ["paid"]
    await ann.approved(proposed)
    assert await ann.firm.balance(book_of(payout), "EUR") == (0, 200_000, 0)
    assert await ann.open_cases() == []


async def test_a_transfer_between_our_accounts_is_on_its_way_until_both_show_it(ann):
    out, back = Entry(-700, iban=SAVINGS_IBAN), Entry(700, iban=OUR_IBAN)
    assert counts(await ann.take(camt(DAY_1, 2_000, out, out))) == (2, 2, 0)
    assert await ann.on_its_way() == [700, 700]
    assert counts(await ann.take(camt(DAY_2, 0, back, Entry(700), iban=SAVINGS_IBAN))) == (2, 2, 0)
    assert await ann.totals() == {
        "bank:main": 600,
        "bank:savings": 1_400,
        "opening_balances": -2_000,
    }
    assert await ann.on_its_way() == []


async def test_a_manual_entry_comes_before_a_rule_and_what_is_left_is_resolved(ann):
    postings = move(250, "EUR", debit="adjustments", credit="bank")
    await manual_entries_of(ann.service).post(EntryRequest(ANN, "key", "A fee"), postings)
    fees = [Entry(amount, "Account fee") for amount in (-250, -100, -20_000)]
    outcome = await ann.take(camt(DAY_1, 30_000, *fees))
    assert counts(outcome) == (3, 2, 0, UNMATCHED)
    assert await ann.totals("bank", "bank:main", "bank_fees") == (0, 9_650, 100)
    with pytest.raises(RefusalError, match="Write it off, or adjust it"):
        await ann.resolve(outcome["cases"][0], "dismiss")
    case = await ann.resolve(outcome["cases"][0], "adjust", account="bank_fees")
    assert case["ending"]["approved_by"] == "Bob"
    assert await ann.totals("unmatched:bank", "bank_fees") == (0, 20_100)


async def test_a_dry_run_says_what_an_import_books_and_a_reversal_takes_all_of_it_back(ann):
    paid, returned = await ann.payouts(1_000, 2_000)
    await ann.reported(5_000, "po_1")
    first = camt(
        DAY_2,
        400_000,
        STRIPE,
        Entry(-3_050, payouts=((paid, -1_000), (returned, -2_000)), charges=25),
        Entry(-100, "Account fee"),
        Entry(-700, iban=SAVINGS_IBAN),
        Entry(77),
    )
    second = camt(DAY_3, 401_227, Entry(2_000, payouts=((returned, 2_000),), reason="AC04"))
    before = await ann.totals()
    tried = await ann.take(first, second, dry_run=True)
    assert await ann.totals() == before
    outcome = await ann.take(first, second)
    assert counts(outcome) == counts(tried) == (6, 5, 0, UNMATCHED)
    change = Counter(await ann.totals())
    change.subtract(before)
    assert {x["account"]: x["amount"] for x in tried["postings"]} == {
        account: amount for account, amount in change.items() if amount
    }
    assert await ann.stages(paid, returned) == ["paid", "returned"]
    assert await ann.firm.balance(book_of(returned), "EUR") == (0, 200_000, 0)
    assert await ann.firm.sql("SELECT code FROM flagged_details") == [("AC04",)]
    booked = await ann.totals()

    await ann.resolve(outcome["cases"][0], "write_off")
    for file in reversed(outcome["files"]):
        await ann.reverse({"files": [file]})
    assert await ann.totals() == before
    assert await ann.stages(paid, returned) == ["batched"] * 2
    assert await ann.open_cases() == await ann.firm.sql("SELECT * FROM flagged_details") == []
    assert counts(await ann.take(second, first)) == counts(outcome)
    assert await ann.totals() == booked
    assert await ann.audit() == []


async def test_a_payout_awaits_the_bank_again_though_its_debit_is_reversed_before_its_return(ann):
    (payout,) = await ann.payouts(1_000)
    before = await ann.totals()
    debit = await ann.take(camt(DAY_2, 200_000, Entry(-1_000, payouts=((payout, -1_000),))))
    credit = await ann.take(camt(DAY_3, 199_000, Entry(1_000, payouts=((payout, 1_000),))))
    await ann.reverse(debit)
    assert await ann.stages(payout) == ["returned"]
    await ann.reverse(credit)
    assert (await ann.stages(payout), await ann.totals()) == (["batched"], before)


async def test_a_debit_for_something_else_pays_no_payout_of_the_same_amount(ann):
    rejected, *others = await ann.payouts(3_000, 1_000, 2_000)
    await ann.firm.outcomes.mark(ANN, [rejected], ReportedOutcome("failed", "account_closed"))
    debits = (
        Entry(-3_000, payouts=((rejected, -3_000),), block=await ann.block_id()),
        Entry(-3_000, party="Our landlord"),
        Entry(-3_000, block="PAYROLL-3"),
    )
    for number, debit in enumerate(debits):
        statement = camt(f"2024-03-0{number + 2}", 600_000 - 3_000 * number, debit)
        assert counts(await ann.take(statement)) == (1, 0, 0, UNMATCHED)
    assert await ann.stages(*others) == ["batched"] * 2


async def test_a_debit_whose_payouts_a_person_has_corrected_is_not_matched_to_them_again(ann):
    ids = await ann.payouts(1_000, 2_000)
    await ann.take(camt(DAY_2, 400_000, -3_000))
    with pytest.raises(RefusalError, match="Correct the payout's outcome"):
        await ann.cases.bank.unmatch(ids[0], by="Ann", why="It was the rent")
    await ann.firm.outcomes.mark(ANN, ids, ReportedOutcome("pending", instead_of="paid"))
    await ann.matcher.follow_up()
    events = await ann.firm.sql("SELECT count(*) FROM events")
    await ann.matcher.follow_up()
    assert await ann.firm.sql("SELECT count(*) FROM events") == events
    assert await ann.totals("bank:main", "unmatched:bank") == (397_000, 3_000)


async def test_a_wrong_match_rule_or_transfer_is_undone_and_stays_so(ann):
    await ann.reported(5_000, "po_1")
    statement = camt(DAY_2, 900, STRIPE, Entry(-100, "Account fee"), Entry(-700, iban=SAVINGS_IBAN))
    await ann.take(statement, camt(DAY_2, 0, 700, iban=SAVINGS_IBAN))
    booked, unmatch = await ann.totals(), partial(ann.cases.bank.unmatch, by="Ann", why="Wrong")
    await unmatch("po_1", dry_run=True)
    assert await ann.totals() == booked
    debits = [key for (key,) in await ann.firm.sql(f"{ENTRY_IDS} WHERE amount < 0")]
    credit, *_ = [await unmatch(name) for name in ("po_1", *debits)]
    await ann.take(statement)
    assert sorted(x["amount"] for x in await ann.open_cases()) == [-700, -100, 700, 5_000]
    assert (await ann.totals("bank_fees"), await ann.on_its_way()) == ((0,), [5_000])

    await ann.resolve({"id": credit.case_id}, "write_off")
    await unmatch(credit.case_id)
    with pytest.raises(RefusalError, match="neither matched nor booked"):
        await unmatch(credit.case_id)
    await ann.cases.match(credit.case_id, ["po_1"], by="Ann", why="It was right after all")
    assert await ann.totals("bank:main", "write_offs") == (booked["bank:main"], 0)
    assert await ann.audit() == []


async def test_an_mt940_may_name_the_account_by_the_bank_code_and_number_in_its_iban(ann):
    text = ":20:1\n:25:{}/202051\n:28C:1\n:60F:C240302EUR9,\n:62F:C240302EUR9,\n-\n"
    with pytest.raises(SettlementFileError, match="is not in"):
        await ann.take(text.format("37040044"))
    await ann.take(text.format("12030000"))
    assert await ann.totals("bank:main") == (900,)
