import re

import pytest

from domain.bank.statements import Charge, Party
from tests.reconciliation.readers.bank.samples import balance, camt, camt_of, details, entry, signed


def amount_of(kind, text, currency="EUR"):
    return f'<{kind}><Amt Ccy="{currency}">{text}</Amt></{kind}>'


def test_a_batch_is_one_entry_that_names_its_block_and_lists_its_payments(files):
    parts = [
        f"<Refs><EndToEndId>{name}</EndToEndId></Refs><AmtDtls>{amount_of('TxAmt', text)}</AmtDtls>"
        for name, text in (("A", "10"), ("NOTPROVIDED", "20.000"))
    ]
    batch = "<Btch><PmtInfId>B1</PmtInfId><NbOfTxs>2</NbOfTxs></Btch>"
    [found] = files.entries(camt(entry(-3000, details(*parts, batch=batch))))
    assert (found.amount, found.references.block, found.batch_size) == (-3000, "B1", 2)
    assert [(each.amount, each.references.end_to_end) for each in found.transactions] == [
        (-1000, "A"),
        (-2000, None),
    ]


CHARGE = '<Chrgs><Amt Ccy="EUR">26</Amt></Chrgs>'
RECORD = '<Chrgs><Rcrd><Amt Ccy="EUR">26</Amt><ChrgInclInd>{}</ChrgInclInd></Rcrd></Chrgs>'


@pytest.mark.parametrize(
    ("inside", "amount"),
    [
        (details(f"<AmtDtls>{amount_of('TxAmt', 1500)}</AmtDtls>{CHARGE}"), -150000),
        (CHARGE + details(signed(-150000)), -150000),
        (
            details(f"{signed(-152600)}<AmtDtls>{amount_of('InstdAmt', 1500)}</AmtDtls>{CHARGE}"),
            -150000,
        ),
        (details(signed(-152600) + RECORD.format("true")), -150000),
        (RECORD.format("true"), -150000),
        (details(signed(-152600) + RECORD.format("false")), -152600),
    ],
)
def test_a_payments_amount_leaves_out_the_charges_that_the_entry_includes(files, inside, amount):
    [found] = files.entries(camt(entry(-152600, inside)))
    [transaction] = found.transactions
    assert (found.amount, transaction.amount) == (-152600, amount)
    assert [each[:2] for each in found.charges + transaction.charges] == [Charge(2600, "EUR")[:2]]


def test_a_payment_in_another_currency_has_the_entrys_amount(files):
    inside = details(f"<AmtDtls>{amount_of('InstdAmt', 1600, 'JPY')}</AmtDtls>")
    [transaction] = files.entries(camt(entry(1000, inside)))[0].transactions
    assert (transaction.amount, *transaction[-2:]) == (1000, 1600, "JPY")


def test_a_return_names_its_reason_and_whom_the_payment_was_for(files):
    parties = "<Dbtr><Pty><Nm>Us</Nm></Pty></Dbtr><Cdtr><Pty><Nm>Ada</Nm></Pty></Cdtr>"
    inside = details(f"<RltdPties>{parties}</RltdPties><RtrInf><Rsn><Cd>AC04</Cd></Rsn></RtrInf>")
    [found] = files.entries(camt(entry(500, f"<RvslInd>true</RvslInd>{inside}")))
    [returned] = found.transactions
    assert (found.amount, found.is_reversal, returned.is_return) == (500, True, True)
    assert (returned.return_reason, returned.counterparty) == ("AC04", Party("Ada"))


def test_only_booked_entries_count(files):
    entries = entry(5, status="<Cd>BOOK</Cd>") + entry(7, status="<Cd>PDNG</Cd>")
    summary = files.summary(
        camt(balance("PRCD", -2) + balance("CLBD", 3) + entries, "camt.053.001.13")
    )
    assert (summary.entries, summary.net, summary.adds_up) == (1, {"EUR": 5}, True)
    assert summary.format == "camt.053.001.13"


@pytest.mark.parametrize("kinds", [("OPBD", "ITBD"), ("ITBD", "ITBD"), ("ITBD", "CLBD")])
def test_a_page_adds_up_between_its_interim_balances(files, kinds):
    page = balance(kinds[0], 1) + balance("CLAV", 99) + balance(kinds[1], 3) + entry(2)
    assert files.summary(camt(page)).adds_up


@pytest.mark.parametrize(("number", "kind"), [("052", "intraday"), ("054", "notification")])
def test_reports_and_notifications_are_told_from_statements(files, number, kind):
    head, _, end = files.items(camt(entry(1), f"camt.{number}.001.08"))
    assert (head.kind, head.account, end.adds_up) == (kind, "DE02120300000000202051", None)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: re.sub(r"<(/?)(?=[A-Z])", r"<\1ns2:", text).replace("xmlns", "xmlns:ns2"),
        lambda text: text.replace("<Document", "<Envelope><Hdr/><Document") + "</Envelope>",
        lambda text: text.replace("UTF-8", "UTF-16").encode("utf-16"),
        lambda text: text.replace("UTF-8", "ISO-8859-1").encode("latin-1"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("Zoë ", "Zoë\x1a").encode("utf-8-sig"),
        lambda text: "  " + text.replace("\n", "\r\n"),
    ],
)
def test_a_statement_reads_the_same_however_it_is_written(files, save):
    text = camt(entry(1, "<AddtlNtryInf>Zoë &amp; Co</AddtlNtryInf>"))
    assert files.items(save(text)) == files.items(text)
    assert files.entries(text)[0].text == "Zoë & Co"


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        (">0.07<", ">0.075<", 6, "more decimals than EUR"),
        (">0.07<", ">-0.07<", 6, "not an amount"),
        (">0.07<", ">7e-2<", 6, "not an amount"),
        ('"EUR">0.07', '"EUX">0.07', 6, "not a currency"),
        ("DBIT", "DEBIT", 6, "must be CRDT or DBIT"),
        ("<BookgDt><Dt>2025-03", "<BookgDt><Dt>2025-13", 6, "not a date"),
        ("DE02120300000000202051", "", 6, "names no account"),
        ("</Sts>", "</Status>", 6, "not well-formed"),
        ("BOOK", "&unknown;", 6, "undefined entity"),
        ("<Document", '<!DOCTYPE d [<!ENTITY e "e">]><Document', 2, "has a DTD"),
    ],
)
def test_damage_is_refused_with_its_line_and_cause(files, old, new, line, cause):
    found = files.refusal(camt_of(100, [-7]).replace(old, new))
    assert found[0] == line
    assert cause in found[1]
