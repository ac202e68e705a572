"""ISO 20022 statements (camt.053), intraday reports (camt.052) and notifications (camt.054)."""

from collections.abc import Iterator

from domain.bank.statements import Balance, Entry, Statement, StatementEnd, StatementKind
from reconciliation.readers.bank.camt_entries import ENTRY, read_entry, signed_amount
from reconciliation.readers.bank.totals import Totals
from reconciliation.readers.bank.values import account_number, iso_day, known_currency, reference
from reconciliation.readers.bank.xml_records import Record, Shape
from reconciliation.readers.errors import RowError

_BALANCE = Shape(
    "balance",
    {
        "Tp/CdOrPrtry?/Cd|Prtry": "type",
        "Amt": "amount",
        "CdtDbtInd": "side",
        "Dt/Dt|DtTm": "day",
    },
    streamed=True,
)
_STATEMENT = Shape(
    "statement",
    {
        "Id": "id",
        "ElctrncSeqNb": "sequence",
        "LglSeqNb": "legal_sequence",
        "StmtPgntn|RptPgntn|NtfctnPgntn/PgNb": "page",
        "CreDtTm": "created",
        "FrToDt/ToDtTm": "until",
        "Acct/Id/IBAN|BBAN": "account",
        "Acct/Id/Othr|PrtryAcct/Id": "account",
        "Acct/Ccy": "currency",
        "Acct/Svcr/FinInstnId/BIC|BICFI": "bic",
        "Acct/Svcr/FinInstnId/ClrSysMmbId/MmbId": "bank",
        "Bal": _BALANCE,
        "Ntry": ENTRY,
    },
    streamed=True,
)
_PATHS: dict[str, str | Shape] = {
    "GrpHdr/CreDtTm": "created",
    "GrpHdr/MsgPgntn/PgNb": "page",
    "Stmt|Rpt|Ntfctn": _STATEMENT,
}
MESSAGES = {
    "BkToCstmrStmt|BkToCstmrStmtV01": Shape("camt.053", _PATHS, streamed=True),
    "BkToCstmrAcctRpt|BkToCstmrAcctRptV01": Shape("camt.052", _PATHS, streamed=True),
    "BkToCstmrDbtCdtNtfctn|BkToCstmrDbtCdtNtfctnV01": Shape("camt.054", _PATHS, streamed=True),
}
_KINDS: dict[str, StatementKind] = {
    "camt.053": "statement",
    "camt.052": "intraday",
    "camt.054": "notification",
}


class CamtReader:
    """Takes a message's records in the order in which they end."""

    def __init__(self) -> None:
        self._statements = 0
        self._begin()

    def _begin(self) -> None:
        self._head: Statement | None = None
        self._totals = Totals()
        self._first: dict[str, Balance] = {}
        self._last: dict[str, Balance] = {}

    def read(self, record: Record) -> Iterator[Statement | Entry | StatementEnd]:
        if record.name == "entry":
            if self._head is None:
                self._head = self._statement(record.parent)
                yield self._head
            entry = read_entry(record, self._head.currency)
            if entry.day is None and entry.booked and self._head.kind == "statement":
                entry = entry._replace(day=self._day(record.parent))
                if entry.day is None:
                    raise RowError("the entry has no booking date")
            yield self._totals.add(entry)
        elif record.name == "balance":
            self._note_balance(record)
        elif record.name == "statement":
            if self._head is None:
                yield self._statement(record)
            yield self._totals.end(*self._balances(), self._day(record))
            self._statements += 1
            self._begin()
        elif not self._statements:
            raise RowError("it holds no statement")

    def _note_balance(self, record: Record) -> None:
        # The other types are available balances, which include what is not booked yet.
        if (kind := record.get("type", "")) in ("OPBD", "PRCD", "ITBD", "CLBD"):
            currency = record.get("amount@") or record.parent.get("currency", "")
            if (day := iso_day(record.get("day"))) is None and "day" in record:
                raise RowError("the balance's date is not a date")
            self._last[kind] = Balance(signed_amount(record, currency), currency, day)
            self._first.setdefault(kind, self._last[kind])

    def _balances(self) -> tuple[Balance | None, Balance | None]:
        """The pages of a long statement begin or end with an interim balance."""
        opening = self._first.get("OPBD") or self._first.get("PRCD")
        closing = self._last.get("CLBD")
        first, last = self._first.get("ITBD"), self._last.get("ITBD")
        if opening is None and closing is None and first is last:
            return None, last
        return opening or first, closing or last

    def _day(self, statement: Record) -> str | None:
        closing = self._balances()[1]
        return (closing.day if closing else None) or iso_day(
            statement.get("until") or statement.get("created") or statement.parent.get("created")
        )

    def _statement(self, record: Record) -> Statement:
        message = record.parent
        version = message.parent.get("version", "")
        balance = next(filter(None, self._balances()), None)
        # XXX marks an account that holds several currencies.
        currency = balance.currency if balance else record.get("currency", "XXX")
        sequence = record.get("sequence") or record.get("legal_sequence")
        page = record.get("page") or message.get("page")
        return Statement(
            format=version if version.startswith(message.name) else message.name,
            kind=_KINDS[message.name],
            id=reference(record.get("id")) or "",
            account=account_number(record.get("account", "")),
            currency=None if currency == "XXX" else known_currency(currency),
            bank=reference(record.get("bic") or record.get("bank")),
            sequence=reference(f"{sequence}/{page}" if sequence and page else sequence),
            line=record.line,
        )
