"""Exports to the sandbox's bank, and what its status reports, returns and notices then do."""

import asyncio
from dataclasses import replace

import pytest

from devtools.sandbox.bank.core import Behavior, Trouble
from domain.core.refusals import RefusalError
from domain.payouts.bank_outcomes import BankOutcome, BookBankOutcome, UndoBankOutcome
from domain.payouts.commands import ReportedOutcome
from domain.payouts.files import payout_reference
from finance.payouts.exporting import Signatory
from finance.payouts.lost_payouts import read_bank_files
from finance.payouts.paying_accounts import PayingAccounts
from infra.security.beneficiaries import BankDetails
from reconciliation.own_payouts import OwnPayouts
from tests.finance.bank.support import PAYEES
from tests.finance.support import ANN, BOB, IBAN, OTHER_IBAN

THEIRS = PAYEES["USD"]["account_number"]


def counts(result):
    return result.matched, result.already_seen, [each.opened.kind for each in result.cases]


async def test_racing_exports_write_one_file_which_later_settings_do_not_change(treasury, firm):
    await firm.payout(await treasury.seller("EUR"), 500, "EUR")
    await firm.payout(await treasury.seller("USD"), 700, "USD")

    runs = await asyncio.gather(*(treasury.export() for _ in range(3)))

    results = [each["result"] for run in runs for each in run]
    assert results.count("written") == 2 and set(results) <= {"written", "already_there"}
    files = sorted((treasury.folder / "out").iterdir())
    assert [each.name for each in files] == ["payouts-000001-EUR.xml", "payouts-000002-USD.ach"]
    firm.set_time("2024-04-01T09:00Z")
    firm.payout_service.paying = PayingAccounts()
    for number, path in enumerate(files, 1):
        again, is_first = await firm.payout_service.export(ANN, number)
        assert (again.text, is_first) == (path.read_text(), False)


async def test_details_that_nacha_cannot_pay_are_refused_or_withheld_with_the_cause(treasury, firm):
    service, book = firm.payout_service, await treasury.seller("USD")
    european, paying = BankDetails(name="Shop", iban=IBAN), firm.payout_service.paying
    with pytest.raises(RefusalError, match="as nacha, which needs a routing_number"):
        await service.set_beneficiary(ANN, book, "USD", european)
    service.paying = replace(paying, accounts={})
    await service.set_beneficiary(ANN, book, "USD", european)
    service.paying = paying
    unfit, fit = await firm.payout(book, 500), await firm.payout(await treasury.seller("USD"), 700)

    (batch,) = await treasury.export()

    assert (batch["withheld_for"], batch["total"]) == ({unfit: "unsupported_bank_details"}, 700)
    assert await treasury.stage(unfit) == ("failed", "unsupported_bank_details")
    assert await treasury.stage(fit) == ("batched", None)
    assert await firm.balance(book) == (0, 100_000, 0)


async def test_a_rejected_transaction_fails_alone_and_accepted_is_not_paid(treasury, firm):
    good, bad = await treasury.seller("EUR"), await treasury.seller("EUR", iban=OTHER_IBAN)
    paid, rejected = await firm.payout(good, 500, "EUR"), await firm.payout(bad, 700, "EUR")
    treasury.bank.troubles[OTHER_IBAN] = Trouble(action="reject", code="AC04")
    await treasury.send()
    (report,) = treasury.bank.take_answers()

    preview = await treasury.take_in(report.text, dry_run=True)
    assert await treasury.stage(rejected) == ("batched", None)
    assert await treasury.take_in(report.text) == preview
    assert counts(preview) == (3, 0, [])
    assert counts(await treasury.take_in(report.text)) == (0, 3, [])

    assert await treasury.stage(paid) == ("batched", None)
    assert await treasury.stage(rejected) == ("failed", "account_closed")
    assert await firm.balance(bad, "EUR") == (0, 100_000, 0)
    (block,) = await OwnPayouts([x.reads for x in firm.service.shards]).blocks_of([1])
    assert block.total == 500
    await firm.payout(bad, 700, "EUR")
    assert await firm.payout_service.holds() == {"bank_details_flagged": 1}


@pytest.mark.parametrize("level", ["reject_files", "reject_blocks"])
async def test_a_rejected_file_or_block_fails_its_payouts_and_blames_no_payee(
    treasury, firm, level
):
    book = await treasury.seller("EUR")
    payouts = [await firm.payout(book, amount, "EUR") for amount in (500, 700)]
    treasury.bank.behavior = Behavior(**{level: "AC04"})
    await treasury.send()

    assert not (await treasury.take_in(treasury.bank.take_answers()[0].text)).cases

    assert [await treasury.stage(x) for x in payouts] == [("failed", "refused_by_bank")] * 2
    assert (await firm.payout_service.review(1))["file"]["bank_status"] == "rejected"
    assert (await firm.payout_service.beneficiaries(book))[0]["flag"] is None


async def test_doubtful_reports_fail_nothing_and_open_cases(treasury, firm):
    good, bad = await treasury.seller("EUR"), await treasury.seller("EUR", iban=OTHER_IBAN)
    paid, rejected = await firm.payout(good, 500, "EUR"), await firm.payout(bad, 700, "EUR")
    treasury.bank.troubles[OTHER_IBAN] = Trouble(action="reject")
    (file,) = await treasury.send()
    treasury.bank.submit(file)
    partial, duplicate = (each.text for each in treasury.bank.take_answers())
    message_id = (await firm.payout_service.review(1))["file"]["message_id"]

    assert counts(await treasury.take_in(duplicate)) == (0, 0, ["payout_file_duplicate"])
    of_a_lost_file = partial.replace(message_id, "PB000001BBBBBBB")
    assert counts(await treasury.take_in(of_a_lost_file)) == (0, 0, ["unknown_bank_answer"])
    assert await treasury.stage(rejected) == ("batched", None)

    unlisted = await treasury.take_in(partial.replace("PART", "RJCT"))
    assert [(x.opened.kind, x.opened.subject) for x in unlisted.cases] == [
        ("payout_rejection_unclear", paid)
    ]
    assert await treasury.stage(paid) == ("batched", None)
    await firm.do(BookBankOutcome(payout_id=paid, said=BankOutcome("paid", firm.clock(), "debit")))
    assert await firm.sql("SELECT is_open FROM cases WHERE subject = %s", paid) == [(False,)]


@pytest.mark.parametrize("file_first", [True, False])
async def test_a_return_gives_the_money_back_once_and_stops_payouts(treasury, firm, file_first):
    service, book = firm.payout_service, await treasury.seller("USD")
    payout = await firm.payout(book, 500)
    treasury.bank.troubles[THEIRS] = Trouble(action="return", code="R03")
    await treasury.send()
    (returned,) = treasury.bank.take_answers()
    batched = await firm.payout(book, 600)
    assert len([each async for each in service.gather(ANN)]) == 1

    async def statement():
        said = [BankOutcome(each, firm.clock(), each, "us", "R03") for each in ("paid", "returned")]
        return [await firm.do(BookBankOutcome(payout_id=payout, said=each)) for each in said]

    if not file_first:
        assert await statement() == ["booked", "booked"]
    # Only the trace number is left to go by.
    anonymous = returned.text.replace(payout_reference(payout), " " * 15)
    assert counts(await treasury.take_in(anonymous)) == (file_first, not file_first, [])
    assert await statement() == ["already", "already"]

    assert await treasury.stage(payout) == ("returned", "invalid_account")
    assert await firm.balance(book) == (0, 99_400, 600)
    assert await treasury.send() == await treasury.send() == []
    assert not await treasury.give_details(book, "USD")
    assert await service.holds() == {"bank_details_flagged": 1}
    if file_first:
        await treasury.give_details(book, "USD", account_number="77770000")
    else:
        assert await service.confirm_details(ANN, book, "USD")
    assert counts(await treasury.take_in(returned.text)) == (0, 1, [])
    await treasury.send()
    assert treasury.bank.transfers[-1].reference == payout_reference(batched)


async def test_a_reversed_return_leaves_the_payout_paid_and_its_details_unflagged(treasury, firm):
    book = await treasury.seller("EUR")
    payout = await firm.payout(book, 500, "EUR")
    await treasury.send()
    debit, credit = (
        BookBankOutcome(payout_id=payout, said=BankOutcome(each, firm.clock(), each, "main"))
        for each in ("paid", "returned")
    )
    await firm.do(debit)
    await firm.do(credit)

    assert not await firm.do(UndoBankOutcome(payout_id=payout, source="paid"))
    assert await firm.do(UndoBankOutcome(payout_id=payout, source="returned"))

    assert await firm.balance(book, "EUR") == (0, 99_500, 0)
    assert (await firm.payout_service.beneficiaries(book))[0]["flag"] is None
    assert await firm.do(credit) == "booked"
    assert (await firm.payout_service.beneficiaries(book))[0]["flag"]["cause"] == "returned"


async def test_a_return_of_a_duplicate_or_of_another_amount_is_a_case(treasury, firm):
    payout = await firm.payout(await treasury.seller("USD"), 500)
    treasury.bank.troubles[THEIRS] = Trouble(action="return", code="R24")
    await treasury.send()
    (returned,) = treasury.bank.take_answers()
    other = returned.text.replace("R24", "R03").replace("0000000500", "0000000501")

    assert counts(await treasury.take_in(returned.text)) == (0, 0, ["payout_return_unclear"])
    assert counts(await treasury.take_in(other)) == (0, 0, ["unknown_bank_answer"])
    assert await treasury.stage(payout) == ("batched", None)


async def test_one_key_cannot_free_a_large_payout_by_uploading_a_return(treasury, firm):
    book = await treasury.seller("USD")
    payout = await firm.payout(book, 50_000)
    await treasury.export()
    await firm.payout_service.approve(BOB, 1)
    treasury.bank.troubles[THEIRS] = Trouble(action="return")
    await treasury.send()
    (returned,) = treasury.bank.take_answers()

    for _ in range(2):
        result = await treasury.take_in(returned.text, actor=f"key_{'0' * 32}")

    (proposal,) = await firm.outcomes.open_proposals()
    assert proposal.id in result.notes[0]
    assert await firm.balance(book) == (0, 50_000, 0)
    await firm.outcomes.approve(BOB, proposal.id)
    assert await treasury.stage(payout) == ("returned", "account_closed")


async def test_a_notice_of_change_holds_payouts_until_a_person_accepts_it(treasury, firm):
    service, book = firm.payout_service, await treasury.seller("USD")
    await firm.payout(book, 500)
    treasury.bank.troubles[THEIRS] = Trouble(action="change", corrected="99990001")
    await treasury.send()
    (notice,) = treasury.bank.take_answers()

    assert counts(await treasury.take_in(notice.text)) == (1, 0, ["bank_details_change_notice"])

    await firm.payout(book, 9_900)
    assert await treasury.send() == []
    (details,) = await service.beneficiaries(book)
    correction = {"account_ends_in": "0001", "changed_fields": ["account_number"]}
    assert (details["account_ends_in"], details["flag"]["correction"]) == ("1234", correction)
    assert not await firm.sql("SELECT 1 FROM events WHERE position('99990001' in state) > 0")

    key = Signatory(f"key_{'0' * 32}", "Ann")
    await service.accept_correction(key, book, "USD")
    assert counts(await treasury.take_in(notice.text)) == (0, 1, [])
    (batch,) = [each async for each in service.gather(key)]
    assert batch.stage == "awaiting_approval"
    await service.approve(BOB, batch.number)
    await treasury.send()
    assert treasury.bank.transfers[-1].account == "99990001"


@pytest.mark.parametrize("currency", ["EUR", "USD"])
async def test_a_file_whose_export_was_lost_is_not_paid_again_and_is_answered(
    treasury, firm, currency
):
    service, book = firm.payout_service, await treasury.seller(currency)
    payout = await firm.payout(book, 500, currency)
    (batch,) = [each async for each in service.gather(ANN)]
    sent = await service._prepare(batch, "the ticket of an export that the log has lost")
    treasury.bank.troubles = dict.fromkeys((IBAN, THEIRS), Trouble(action="reject"))
    treasury.bank.submit(sent.text.encode())
    (kept := treasury.folder / "sent").mkdir()
    (kept / sent.name).write_text(sent.text)
    (answer,) = treasury.bank.take_answers()
    assert counts(await treasury.take_in(answer.text)) == (0, 0, ["unknown_bank_answer"])

    assert await service.recover("test", read_bank_files(kept)) == ([1], [])

    assert await treasury.send() == []
    assert (await service.batch(1)).bank_account == sent.batch.bank_account
    await treasury.take_in(answer.text)
    assert await firm.sql("SELECT is_open FROM cases") == [(False,)]
    assert (await treasury.stage(payout))[0] == {"EUR": "failed", "USD": "returned"}[currency]
    assert await firm.balance(book, currency) == (0, 100_000, 0)


async def test_a_return_that_is_marked_by_hand_flags_the_details_until_it_is_corrected(
    treasury, firm
):
    book = await treasury.seller("EUR")
    payout = await firm.payout(book, 500, "EUR")
    await treasury.send()

    flagged = []
    for marking in (("paid",), ("returned",), ("paid", None, None, "returned")):
        await firm.outcomes.mark(ANN, [payout], ReportedOutcome(*marking))
        flagged.append(bool((await firm.payout_service.beneficiaries(book))[0]["flag"]))

    assert flagged == [False, True, False]
