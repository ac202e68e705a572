"""docs/ledger.md against what the rules really post."""

import re
from pathlib import Path

from domain.core.money import format_money
from domain.merchants.pricing import Pricing
from domain.payouts.beneficiaries import ChangeBeneficiary
from domain.payouts.commands import AssignToBatch, MarkPayout, RequestPayout
from domain.payouts.payout import PAYOUT
from tests.memory import SHOP
from tests.reconciliation.memory import SettlingBooks, line

PAGE = (Path(__file__).parents[2] / "docs" / "ledger.md").read_text()


def rows_of(entry):
    for index, (account, currency, amount) in enumerate(entry.postings):
        money = format_money(abs(amount), currency)
        sides = (money, "") if amount > 0 else ("", money)
        yield ("" if index else f"`{entry.kind}`", f"`{account}`", *sides)


def test_the_worked_postings_are_what_is_posted():
    books = SettlingBooks(pricing=Pricing(rate_ppm=29_000, fixed={"USD": 30}))
    payment = books.charge(10_000)
    books.refunded(payment, 4_000)
    books.settle(payment, line("capture", 10_000, 230), line("refund", -4_000, provider_ref="re_1"))
    books.settle(None, line("payout", -5_770))
    payout = {"payout_id": books.new_id(PAYOUT)}
    books.do(ChangeBeneficiary(book=SHOP, currency="USD", digest="its", by="Ada"))
    books.do(RequestPayout(**payout, amount=5_000, currency="USD"))
    books.do(AssignToBatch(**payout, batch=1, beneficiary="its"))
    books.do(MarkPayout(**payout, outcome="paid", by="Ada", batch=1, exported=True))
    books.settle(payment, line("chargeback", -2_000, 1_500))
    assert books.balance()[1] < 0
    books.settle(books.charge(10_000), line("capture", 9_200, 200, "EUR"))
    books.settle(books.charge(10_000), line("capture", 9_900, 230))
    books.remedy("write_off")

    table = re.findall(r"^\|(.*)\|( `.*` )\|(.*)\|(.*)\|$", PAGE.partition("## Worked")[2], re.M)
    shown = [tuple(cell.strip() for cell in row) for row in table]
    assert shown == [row for entry in books.entries() for row in rows_of(entry)]
