"""ISO 20022 payment status reports (pain.002), from version 03 on."""

from collections.abc import Iterator

from domain.bank.answers import Outcome, PaymentStatus, StatusLevel
from reconciliation.readers.bank.values import iso_day, one_line, reference, stated_amount
from reconciliation.readers.bank.xml_records import Record, Shape
from reconciliation.readers.errors import RowError

_REASON: dict[str, str | Shape] = {
    "StsRsnInf/Rsn/Cd|Prtry": "reasons",
    "StsRsnInf/AddtlInf": "text",
}
_TRANSACTION = Shape(
    "transaction status",
    {
        **_REASON,
        "TxSts": "status",
        "OrgnlEndToEndId": "end_to_end",
        "OrgnlInstrId": "instruction",
        "OrgnlTxRef/Amt/InstdAmt": "amount",
    },
    streamed=True,
)
_BLOCK = Shape(
    "block status",
    {**_REASON, "PmtInfSts": "status", "OrgnlPmtInfId": "block", "TxInfAndSts": _TRANSACTION},
    streamed=True,
)
REPORT = "pain.002"
MESSAGES = {
    "CstmrPmtStsRpt": Shape(
        REPORT,
        {
            "GrpHdr/MsgId": "id",
            "GrpHdr/CreDtTm": "created",
            "OrgnlGrpInfAndSts/OrgnlMsgId": "message",
            "OrgnlGrpInfAndSts/GrpSts": "status",
            **{f"OrgnlGrpInfAndSts/{path}": field for path, field in _REASON.items()},
            "OrgnlPmtInfAndSts": _BLOCK,
        },
        streamed=True,
    )
}
_LEVELS: dict[str, StatusLevel] = {
    REPORT: "file",
    _BLOCK.name: "block",
    _TRANSACTION.name: "transaction",
}
RECORDS = frozenset(_LEVELS)
_OUTCOMES: dict[str, Outcome] = {
    "RJCT": "rejected",
    "CANC": "rejected",
    "PART": "partly_accepted",
    "ACTC": "accepted",
    "ACCP": "accepted",
    "ACFC": "accepted",
    "ACSP": "accepted",
    "ACSC": "accepted",
    "ACCC": "accepted",
    "ACWC": "accepted",
    "ACWP": "accepted",
}


class StatusReader:
    """Records end from the inside out, so a file's and a block's status are sent on ahead."""

    def __init__(self) -> None:
        self._sent: dict[str, Record] = {}

    def read(self, record: Record) -> Iterator[PaymentStatus]:
        path = [record]
        while path[0].name != REPORT:
            path.insert(0, path[0].parent)
        if "status" not in record:
            if record.name == REPORT and self._sent.get(REPORT) is not record:
                raise RowError("the report states no status")
            return
        for depth, each in enumerate(path, start=1):
            if self._sent.get(each.name) is not each:
                self._sent[each.name] = each
                if "status" in each:
                    yield _status(path[:depth], itemized=each is not record)


def _status(path: list[Record], *, itemized: bool) -> PaymentStatus:
    """`path` leads from the report to the level whose status this is."""
    report, record = path[0], path[-1]
    status = one_line(record["status"][:35]).upper()
    outcome = _OUTCOMES.get(status, "pending")
    explained = record
    if outcome == "rejected":
        explained = next((each for each in reversed(path) if "reasons" in each), record)
    amount = stated_amount(record.get("amount"), record.get("amount@"))
    return PaymentStatus(
        level=_LEVELS[record.name],
        outcome=outcome,
        status=status,
        message_id=reference(report.get("message")),
        block_id=reference(path[1].get("block")) if len(path) > 1 else None,
        end_to_end_id=reference(record.get("end_to_end")),
        instruction_id=reference(record.get("instruction")),
        reasons=tuple((reference(explained.get("reasons")) or "").split()),
        text=one_line(record.get("text") or explained.get("text", "")),
        amount=amount,
        currency=None if amount is None else record["amount@"],
        itemized=itemized,
        report_id=reference(report.get("id")) or "",
        day=iso_day(report.get("created")),
        line=record.line,
    )
