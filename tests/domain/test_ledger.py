"""The chart of accounts and the entry kinds are closed, and docs/ledger.md agrees with them."""

import json
import re
import subprocess
import sys
from inspect import getmembers, isfunction
from pathlib import Path
from typing import get_args

import pytest

from domain.core.decision import Decision
from domain.core.events import BrokenInvariantError
from domain.ledger import (
    bank_rules,
    case_rules,
    manual_rules,
    payment_rules,
    payout_rules,
    reserve_rules,
    settlement_rules,
    transfer_rules,
)
from domain.ledger.chart import AVAILABLE, BANK, CHART, WRITE_OFFS, receivable
from domain.ledger.entries import REVERSALS, Entry, EntryKind, imbalance, move
from domain.ledger.journal import BookBalance, EntryPosted, balance_id, post
from domain.ledger.settlement_rules import SettledItem
from tests.memory import SHOP
from tests.reconciliation.memory import SettlingBooks, line

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "ledger.md").read_text()
RULES = (payment_rules, payout_rules, settlement_rules, case_rules, reserve_rules, manual_rules)
RULES += (transfer_rules, bank_rules)


def table(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [
        [cell.strip() for cell in row.split("|")[1:-1]]
        for row in re.findall(r"^\| `.*", section, re.M)
    ]


def quoted(cell):
    return re.findall(r"`(.*?)`", cell)


def payment_entries():
    rules, amount = payment_rules, {"currency": "USD", "amount": 100}
    yield rules.capture("P", **amount, fee=3, balance="BALANCE")
    yield rules.imported_capture("P", **amount, pending=97)
    yield rules.refund_requested(**amount, fee_share=3, balance="BALANCE", from_available=10)
    yield rules.refund("P", **amount, fee_share=3)
    yield rules.refund_released(
        **amount, fee_share=3, fee_kept=3, balance="BALANCE", to_available=10
    )
    yield rules.refund_fee_reversed(**amount, balance="BALANCE")
    yield rules.refund_covered(**amount, balance="BALANCE")
    yield rules.chargeback("P", **amount, balance="BALANCE")
    yield rules.chargeback("P", "USD", amount=-100, balance="BALANCE")
    yield rules.dispute_fee(**amount)
    yield rules.surplus_charge("P", **amount)
    yield rules.surplus_refund("P", **amount)
    yield rules.uncaptured_credited("P", **amount)
    yield rules.debit_credited("P", **amount)


def payout_entries():
    yield payout_rules.requested("USD", amount=100)
    for outcome in get_args(payout_rules.Outcome):
        yield from payout_rules.for_outcome(outcome, "USD", amount=100)


def reserve_and_manual_entries():
    for kind in get_args(reserve_rules.Movement):
        yield reserve_rules.moved(kind, "USD", amount=100)
    yield manual_rules.journal_entry(move(100, "USD", debit="DEBITED", credit="CREDITED"))
    yield manual_rules.debt_written_off("USD", amount=100)


def transfer_entries():
    rules, amount = transfer_rules, {"currency": "USD", "amount": 100}
    for sign in (1, -1):
        for account in ("BALANCE", "merchant_reserved"):
            yield rules.shares_moved("USD", amount=sign * 100, account=account)
    for kind, (gain, fee, drawn) in {
        "share": (100, 3, 0),
        "share_reversed": (-100, -3, 0),
        "share_refund": (-100, -3, 10),
        "share_refund_released": (100, 3, -10),
        "share_chargeback": (-100, 0, 0),
        "share_chargeback_reversed": (100, 0, 0),
    }.items():
        yield rules.share_changed(
            kind, "USD", amount=gain, fee=fee, balance="BALANCE", from_available=drawn
        )
    yield rules.share_voided(move(100, "USD", debit="DEBITED", credit="CREDITED"))
    for sign in (1, -1):
        yield rules.held_for_sellers("USD", amount=sign * 100, balance="BALANCE")
    yield rules.refund_divided(**amount, balance="BALANCE")
    yield rules.fee_corrected(**amount, balance="BALANCE")
    yield rules.transfer_sent(**amount)
    yield rules.transfer_received(**amount)
    yield rules.platform_credit(**amount)
    yield rules.platform_debit(**amount)


def settlement_entries():
    rules, items = settlement_rules, [SettledItem("USD", 100)]
    yield rules.settlement("P", line("capture", 100, 2), items)[0]
    yield rules.settlement("P", line("capture", 90, 2, "EUR"), items)[0]
    yield rules.settlement("P", line("capture", 99, 2), items, difference_to="ACCOUNT")[0]
    yield rules.settlement("P", line("capture", 99, 2), items, difference_to=AVAILABLE)[1]
    yield rules.release("USD", amount=100)
    costs = [line(kind, -100) for kind in ("payout", "fee", "reserve", "transfer", "adjustment")]
    for each in (*costs, line("payout_reversal", 100)):
        yield rules.booked_line("P", each, rules.usual_booking("P", each)[1])
    yield rules.booked_line("P", line("capture", 100), "other_system:NAME")
    yield rules.misbooked_line("P", line("capture", 100), "ACCOUNT")
    yield rules.unmatched_line("P", line("capture", 100))
    yield rules.import_reversal(move(100, "USD", debit="DEBITED", credit="CREDITED"))
    yield rules.opening_balance(BANK, "USD", amount=100)
    yield rules.opening_balance(AVAILABLE, "USD", amount=100)


def bank_entries():
    yield bank_rules.statement_entry("bank:NAME", "USD", amount=100, account="ACCOUNT", charges=2)
    yield bank_rules.transfer("USD", amount=100, source="CREDITED", target="DEBITED")
    for amount in (100, -100):
        yield bank_rules.provider_payout(
            "USD", amount=amount, settled="provider_settled:P", cash=BANK
        )


def case_entries(account):
    rules, facts = case_rules, {"currency": "USD", "amount": 100, "account": account}
    yield rules.unmatched_line("P", line("unknown", 100), account)
    yield rules.missing_item("P", **facts)
    yield rules.batch_remainder("P", **facts)
    yield rules.fee_overcharge("P", **facts)
    yield rules.suspense_cleared(**facts)
    yield rules.compensation(**facts)
    yield rules.compensation_returned(**facts)


def row_of(entry):
    assert not imbalance(entry.postings)
    sides = ([posting.account for posting in side] for side in (entry.debits, entry.credits))
    return entry.kind, *map(tuple, sides), REVERSALS.get(entry.kind)


def test_the_manual_lists_every_entry_as_its_rule_makes_it():
    made = [*payment_entries(), *payout_entries(), *settlement_entries(), *case_entries("ACCOUNT")]
    made += [*transfer_entries(), *bank_entries()]
    made += reserve_and_manual_entries()
    listed = {
        (
            quoted(kind)[0],
            tuple(quoted(debit)),
            tuple(quoted(credit)),
            *(quoted(reversal) or [None]),
        )
        for kind, _, debit, credit, reversal in table("Entries")
    }
    assert listed == set(map(row_of, made))
    assert {entry.kind for entry in case_entries(WRITE_OFFS)} == {"write_off"}
    assert {row[0] for row in listed} | {*REVERSALS.values(), "write_off"} == {*get_args(EntryKind)}


def test_no_rule_is_left_out_of_that_comparison():
    names = {
        name
        for module in RULES
        for name, rule in getmembers(module, isfunction)
        if rule.__module__ == module.__name__ and not name.startswith("_")
    }
    assert names <= set(re.findall(r"rules\.(\w+)\(", Path(__file__).read_text()))


def test_a_payouts_correction_cancels_its_entry():
    (paid,) = payout_rules.for_outcome("paid", "USD", amount=100)
    back = move(100, "USD", debit=BANK, credit="merchant_reserved")
    assert payout_rules.correction(paid) == ("payout_paid_reversed", back)


def test_the_manual_lists_the_chart_of_accounts():
    listed = {quoted(name)[0]: tuple(facts) for name, *facts, _ in table("Accounts")}
    chart = {}
    for name, account in CHART.items():
        member = "NAME" if name in ("other_system:", "bank:") else "P" * name.endswith(":")
        kind = f"{account.type.title()}, {account.normal_side}"
        chart[name + member] = account.title.format(member), kind
    assert listed == chart


def test_only_the_ledger_package_makes_entries():
    makes_one = re.compile(
        r"^from domain\.ledger\.entries import .*\b(move|reverse)\b|\bEntry\(\"", re.M
    )
    files = [path for init in ROOT.glob("*/__init__.py") for path in init.parent.rglob("*.py")]
    makers = {path.parent.relative_to(ROOT) for path in files if makes_one.search(path.read_text())}
    assert {each for each in makers if each.parts[0] != "tests"} == {Path("domain/ledger")}


@pytest.mark.parametrize(
    ("kind", "account", "currency", "error"),
    [
        ("typo", BANK, "USD", "typo is not a kind of entry"),
        ("adjustment", "typo", "USD", "typo is not in the chart"),
        ("adjustment", "fx:main", "USD", "fx:main is not in the chart"),
        ("adjustment", "provider_fees", "USD", "provider_fees is not in the chart"),
        ("adjustment", receivable(""), "USD", "provider_receivable: is not in the chart"),
        ("adjustment", BANK, "XYZ", "XYZ is not an ISO 4217 currency"),
    ],
)
def test_posting_outside_the_chart_fails_when_it_is_run(kind, account, currency, error):
    books = SettlingBooks()
    decision = Decision(books.aggregates.get, books.now, books.policy, books.traffic)
    entry = Entry(kind, move(1, currency, debit=account, credit=AVAILABLE))
    with pytest.raises(BrokenInvariantError, match=error):
        post(decision, SHOP, "source", entry)
    assert decision.version(balance_id(SHOP)) == 1


def test_posting_outside_the_chart_fails_in_mypy(tmp_path):
    program = (
        "from domain.ledger.chart import BANK, FX\n"
        "from domain.ledger.entries import Entry, move\n"
        "Entry('adjustment', move(1, 'USD', debit=BANK, credit=FX))\n"
        "Entry('adjustment', move(1, 'USD', debit='typo', credit=FX))\n"
        "Entry('typo', move(1, 'USD', debit=BANK, credit=FX))\n"
    )
    mypy = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file=",
        f"--cache-dir={tmp_path}",
        "-c",
        program,
    ]
    report = subprocess.run(mypy, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    assert re.findall(r"<string>:(\d): error", report) == ["4", "5"]


def test_a_stored_entry_loads_whatever_its_kind_accounts_and_currency():
    postings = [["retired", "XYZ", 5], ["bank", "XYZ", -5]]
    stored = json.dumps({"kind": "old", "source": "s", "effective_at": 1, "postings": postings})
    balance = EntryPosted.model_validate_json(stored).apply(BookBalance({}))
    assert balance.accounts == {("retired", "XYZ"): 5, ("bank", "XYZ"): -5}
