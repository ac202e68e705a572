import pytest

from reconciliation.readers.bank.files import read_bank_file
from tests.reconciliation.readers.bank.samples import nacha, pain002
from tests.shared import SHARED, needs_shared


def reason(code):
    return f"<StsRsnInf><Rsn><Cd>{code}</Cd></Rsn></StsRsnInf>"


def block(name, inside):
    return f"<OrgnlPmtInfAndSts><OrgnlPmtInfId>{name}</OrgnlPmtInfId>{inside}</OrgnlPmtInfAndSts>"


def test_statuses_come_from_the_file_down_and_say_whether_more_follow(files):
    rejected = "<TxInfAndSts><OrgnlEndToEndId>E1</OrgnlEndToEndId><TxSts>RJCT</TxSts></TxInfAndSts>"
    blocks = block("B1", f"<PmtInfSts>PART</PmtInfSts>{reason('AC01')}{rejected}")
    blocks += block("B2", "<PmtInfSts>XXXX</PmtInfSts>")
    found = files.items(pain002("<GrpSts>ACTC</GrpSts>", blocks))
    assert [(s.level, s.outcome, s.block_id, s.end_to_end_id, s.itemized) for s in found] == [
        ("file", "accepted", None, None, True),
        ("block", "partly_accepted", "B1", None, True),
        ("transaction", "rejected", "B1", "E1", False),
        ("block", "pending", "B2", None, False),
    ]
    assert found[2].reasons == ("AC01",)
    assert {status.message_id for status in found} == {"M1"}


def test_a_rejection_as_a_duplicate_is_told_from_any_other(files):
    for code, is_duplicate in (("DU01", True), ("FF01", False)):
        [status] = files.items(pain002(f"<GrpSts>RJCT</GrpSts>{reason(code)}"))
        assert (status.is_duplicate, status.itemized) == (is_duplicate, False)


def test_a_report_without_a_status_is_refused(files):
    assert files.refusal(pain002("")) == (1, "the report states no status")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text + "9" * 94,
        lambda text: text.replace("\n", ""),
        lambda text: "\r\n".join(map(str.rstrip, text.splitlines())),
    ],
)
def test_a_return_names_the_entry_that_was_sent(files, save):
    [found] = files.items(save(nacha()))
    assert found[:5] == ("R03", "021000020000007", "REF000000000001", 1250, True)
    assert (found.company_id, found.day) == ("1234567890", "2025-03-04")


@pytest.mark.parametrize(
    ("code", "corrected", "expected"),
    [
        ("C01", "4712", (None, "4712", None)),
        ("C03", "091000019   4712", ("091000019", "4712", None)),
        ("C06", f"{'4712':20}32", (None, "4712", "savings")),
        ("C07", f"091000019{'4712':17}22", ("091000019", "4712", "checking")),
        ("C09", "OTHER", (None, None, None)),
    ],
)
def test_a_notification_of_change_gives_the_right_details(files, code, corrected, expected):
    [notice] = files.items(nacha(code, 0, corrected))
    assert (notice.routing_number, notice.account_number, notice.account_type) == expected


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (nacha().replace("0000001250REF", "0000001251REF"), 5, "total of credits is 1250"),
        (nacha().replace("799R03", "705R03"), 3, "no addenda record says why"),
        (nacha().replace("Ada", "Adam"), 3, "has 95 characters"),
        (nacha(transaction_code="22").replace("799R03", "705R03"), None, "holds payments"),
    ],
)
def test_damage_is_refused_with_its_line_and_cause(files, text, line, cause):
    found = files.refusal(text)
    assert found[0] == line
    assert cause in found[1]


@needs_shared
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pain002_file_rejected.xml", ["file"]),
        ("pain002_block_rejected.xml", ["block"]),
        ("pain002_transactions_rejected.xml", ["block", "transaction", "transaction"]),
        ("pain002_accepted_then_rejected.xml", ["file", "block", *["transaction"] * 3]),
        ("pain002_accepted.xml", ["transaction"]),
        ("nacha_returns.ach", ["R01", "R03"]),
        ("nacha_change_notice.ach", ["C01"]),
    ],
)
def test_real_answers_are_read(name, expected):
    assert [each[0] for each in read_bank_file(SHARED / "bank" / "answers" / name)] == expected
