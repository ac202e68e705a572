"""One `Ntry` of a camt message, with its transactions and charges."""

from domain.bank.statements import Charge, Entry, Party, References, Transaction
from reconciliation.readers.bank.values import (
    iso_day,
    minor_units,
    one_line,
    reference,
    stated_amount,
)
from reconciliation.readers.bank.xml_records import Record, Shape
from reconciliation.readers.errors import RowError, quoted

_CHARGE: dict[str, str | Shape] = {"Amt": "amount", "CdtDbtInd": "side", "ChrgInclInd": "included"}
# Version 02 repeats `Chrgs`, and later versions have one with a `Rcrd` for each charge.
_CHARGES = Shape(
    "charges", {**_CHARGE, "TtlChrgsAndTaxAmt": "total", "Rcrd": Shape("charge", _CHARGE)}
)
_COMMON: dict[str, str | Shape] = {
    "Amt": "amount",
    "CdtDbtInd": "side",
    "AmtDtls/TxAmt/Amt": "transacted",
    "AmtDtls/CntrValAmt/Amt": "converted",
    "AmtDtls/InstdAmt/Amt": "instructed",
    "BkTxCd/Domn/Fmly/SubFmlyCd": "subfamily",
    "Chrgs": _CHARGES,
}
_TRANSACTION = Shape(
    "transaction",
    {
        **_COMMON,
        "Refs/EndToEndId": "end_to_end",
        "Refs/InstrId": "instruction",
        "Refs/PmtInfId": "block",
        "Refs/MsgId": "message",
        "Refs/AcctSvcrRef": "bank",
        "Refs/ClrSysRef": "trace",
        "Refs/MndtId": "mandate",
        "RmtInf/Strd/CdtrRefInf/Ref|CdtrRef": "creditor",
        "RltdPties/Dbtr/Pty?/Nm": "payer",
        "RltdPties/Dbtr/Agt/FinInstnId/Nm": "payer",
        "RltdPties/DbtrAcct/Id/IBAN": "payer_account",
        "RltdPties/DbtrAcct/Id/Othr/Id": "payer_account",
        "RltdPties/Cdtr/Pty?/Nm": "payee",
        "RltdPties/Cdtr/Agt/FinInstnId/Nm": "payee",
        "RltdPties/CdtrAcct/Id/IBAN": "payee_account",
        "RltdPties/CdtrAcct/Id/Othr/Id": "payee_account",
        "RmtInf/Ustrd": "text",
        "RmtInf/Strd/RfrdDocInf/Nb": "text",
        "RmtInf/Strd/AddtlRmtInf": "text",
        "AddtlTxInf": "text",
        "RtrInf/Rsn|RtrRsn/Cd|Prtry": "return_reason",
        "RtrInf/AddtlInf|AddtlRtrRsnInf": "return_text",
    },
)
ENTRY = Shape(
    "entry",
    {
        **_COMMON,
        "RvslInd": "reversal",
        "Sts": "status",
        "Sts/Cd|Prtry": "status",
        "BookgDt/Dt|DtTm": "day",
        "ValDt/Dt|DtTm": "value_day",
        "AcctSvcrRef": "bank",
        "NtryRef": "entry_reference",
        "BkTxCd/Domn/Cd": "domain",
        "BkTxCd/Domn/Fmly/Cd": "family",
        "BkTxCd/Prtry/Cd": "bank_code",
        "AddtlNtryInf": "text",
        "NtryDtls?/Btch": Shape(
            "batch", {"MsgId": "message", "PmtInfId": "block", "NbOfTxs": "size"}
        ),
        "NtryDtls?/TxDtls": _TRANSACTION,
    },
    streamed=True,
)

_SIGNS = {"CRDT": 1, "DBIT": -1}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
# A returned transfer, a returned ACH entry, and an unpaid direct debit.
_RETURNS = frozenset({"RRTN", "ARET", "UPDD"})
_AMOUNTS = ("amount", "transacted", "converted", "instructed")


def signed_amount(record: Record, currency: str) -> int:
    amount = minor_units(record.get("amount", ""), currency)
    if (side := record.get("side", "")) not in _SIGNS:
        raise RowError(f"CdtDbtInd is {quoted(side)}, and must be CRDT or DBIT")
    return _SIGNS[side] * amount


def read_entry(record: Record, account_currency: str | None) -> Entry:
    get = record.get
    currency = get("amount@") or account_currency or ""
    # A reversal's indicator already says which way the money goes now.
    amount = signed_amount(record, currency)
    if (day := iso_day(get("day"))) is None and "day" in record:
        raise RowError(f"the booking date {quoted(record['day'])} is not a date")
    value_day = iso_day(get("value_day"))
    charges = _charges(record)
    is_reversal = _BOOLEANS.get(get("reversal", "").lower(), False)
    batches = [part for part in record.parts if part.name == "batch"]
    batch: dict[str, str] = batches[0] if len(batches) == 1 else {}
    references = References(
        block=reference(batch.get("block")),
        message=reference(batch.get("message")),
        bank=reference(get("bank") or get("entry_reference")),
    )
    details = [part for part in record.parts if part.name == "transaction"]
    size = batch.get("size", "")
    batch_size = int(size) if size.isdecimal() and len(size) < 16 else None
    # Where a batch lists only one of its payments, the entry's amount is not that payment's.
    whole = amount if len(details) == 1 and (batch_size or 1) == 1 else None
    transactions = tuple(
        _transaction(each, record, currency, whole, charges, is_reversal) for each in details
    ) or (
        Transaction(
            _before_charges(
                [amount, *_amounts(record, currency, record["side"])], charges, currency
            ),
            references,
            is_return=get("subfamily") in _RETURNS,
        ),
    )
    code = "/".join(filter(None, (get("domain"), get("family"), get("subfamily"))))
    return Entry(
        line=record.line,
        amount=amount,
        currency=currency,
        day=day or value_day,
        transactions=transactions,
        references=references,
        text=one_line(get("text", "")),
        code=reference(code),
        bank_code=reference(get("bank_code")),
        value_day=value_day,
        booked=get("status", "BOOK").upper() == "BOOK",
        is_reversal=is_reversal,
        charges=charges,
        batch_size=batch_size,
    )


def _transaction(
    record: Record,
    entry: Record,
    currency: str,
    whole: int | None,
    entry_charges: tuple[Charge, ...],
    is_reversal: bool,
) -> Transaction:
    """`whole` is the entry's amount, if this is its only payment."""
    get = record.get
    side = record["side"] if get("side") in _SIGNS else entry["side"]
    charges = _charges(record)
    amounts = _amounts(record, currency, side)
    if whole is None:
        amount = _before_charges(amounts, charges, currency, booked=False) if amounts else None
    else:
        amounts += [whole, *_amounts(entry, currency, side)]
        amount = _before_charges(amounts, charges or entry_charges, currency, amounts[0] == whole)
    is_return = (
        "return_reason" in record
        or "return_text" in record
        or (get("subfamily") or entry.get("subfamily")) in _RETURNS
    )
    other, own = ("payer", "payee") if side == "CRDT" else ("payee", "payer")
    if (is_return or is_reversal) and (own in record or f"{own}_account" in record):
        # The parties of a return keep the roles that they had in the payment.
        other = own
    name, account = reference(get(other)), reference(get(f"{other}_account"))
    foreign = get("instructed@", currency) != currency
    instructed = stated_amount(get("instructed"), get("instructed@")) if foreign else None
    return Transaction(
        amount=amount,
        references=References(
            end_to_end=reference(get("end_to_end")),
            instruction=reference(get("instruction")),
            block=reference(get("block")),
            message=reference(get("message")),
            bank=reference(get("bank")),
            creditor=reference(get("creditor")),
            trace=reference(get("trace")),
            mandate=reference(get("mandate")),
        ),
        counterparty=Party(name, account) if name or account else None,
        text=one_line(f"{get('text', '')} {get('return_text', '')}"),
        charges=charges,
        is_return=is_return,
        return_reason=reference(get("return_reason")),
        instructed_amount=None if instructed is None else _SIGNS[side] * instructed,
        instructed_currency=None if instructed is None else get("instructed@"),
    )


def _amounts(record: Record, currency: str, side: str) -> list[int]:
    """Every amount that it states in the entry's currency, the most direct one first."""
    stated = (
        stated_amount(record[field], currency)
        for field in _AMOUNTS
        if field in record and record.get(f"{field}@", currency) == currency
    )
    return [_SIGNS[side] * amount for amount in stated if amount is not None]


def _before_charges(
    amounts: list[int], charges: tuple[Charge, ...], currency: str, booked: bool = True
) -> int:
    """Banks disagree on which amount includes the charges, so look for two that differ by them.

    `booked` says that the first amount is what the balance moved by.
    """
    if not charges:
        return amounts[0]
    own = [charge for charge in charges if charge.currency == currency]
    if cost := sum(charge.amount for charge in own if charge.included is not False):
        for amount in amounts:
            if amount - cost in amounts:
                return amount
    return amounts[0] + sum(charge.amount for charge in own if charge.included and booked)


def _charges(record: Record) -> tuple[Charge, ...]:
    found = []
    for group in record.parts:
        if group.name == "charges":
            for each in group.parts or [group]:
                field = "amount" if "amount" in each else "total"
                currency = each.get(f"{field}@", "")
                if amount := stated_amount(each.get(field), currency):
                    included = _BOOLEANS.get(each.get("included", "").lower())
                    sign = -1 if each.get("side") == "CRDT" else 1
                    found.append(Charge(sign * amount, currency, included))
    return tuple(found)
