"""ISO 20022: checks pain.001 as a bank does, and writes pain.002 and camt.053."""

import re
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from stdnum import iban

from devtools.sandbox.bank.records import (
    Block,
    Booking,
    PaymentFile,
    RejectedError,
    Statement,
    Transfer,
    decimal,
    stamp,
)
from devtools.sandbox.money import ISO_EXPONENTS

_NAMESPACE = "urn:iso:std:iso:20022:tech:xsd:"
_TIME = "%Y-%m-%dT%H:%M:%SZ"
_LATIN = re.compile(r"[A-Za-z0-9/?:().,'+ -]+")
_LONGEST = {"Nm": 70, "Ustrd": 140, "StrtNm": 70, "PstCd": 16}
_CODES = {
    "payout": "PMNT/ICDT/ESCT",
    "return": "PMNT/ICDT/RRTN",
    "credit": "PMNT/RCDT/ESCT",
    "debit": "PMNT/RDDT/ESDD",
    "fee": "ACMT/MDOP/CHRG",
    "interest": "ACMT/MCOP/INTR",
}


def read_pain_001(data: bytes) -> PaymentFile:
    if not data.startswith(b'<?xml version="1.0" encoding="UTF-8"?>') or b"<!" in data:
        raise RejectedError("FF01", "it must declare XML 1.0 in UTF-8, and have no DOCTYPE")
    try:
        root = ElementTree.fromstring(data)
    except ElementTree.ParseError as error:
        raise RejectedError("FF01", f"it is not well formed: {error}") from None
    version = root.tag.removeprefix("{" + _NAMESPACE).removesuffix("}Document")
    if version not in ("pain.001.001.03", "pain.001.001.09"):
        raise RejectedError("FF01", "it is neither pain.001.001.03 nor pain.001.001.09")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    message_id = _text(root, "CstmrCdtTrfInitn/GrpHdr/MsgId")
    try:
        _check_text(root, version)
        blocks = [_block(each, version) for each in root.iterfind("CstmrCdtTrfInitn/PmtInf")]
        _check_totals(root[0].find("GrpHdr"), [x for each in blocks for x in each.transfers])
    except RejectedError as error:
        raise RejectedError(error.code, str(error), message_id) from None
    return PaymentFile(version, message_id, blocks)


def _text(element: Element | None, *paths: str) -> str:
    for path in paths:
        if element is not None and (text := element.findtext(path)):
            return text
    raise RejectedError("CH21", f"{paths[0]} is missing")


def _check_text(root: Element, version: str) -> None:
    for element in root.iter():
        text = element.text or ""
        if not len(element) and not _LATIN.fullmatch(text):
            raise RejectedError("RR10", f"{element.tag} is empty, or not in the Latin set")
        if not len(element) and len(text) > _LONGEST.get(element.tag, 35):
            raise RejectedError("CH15", f"{element.tag} is too long")
        is_partial = element.find("TwnNm") is None or element.find("Ctry") is None
        if element.tag == "PstlAdr" and version.endswith("09") and is_partial:
            raise RejectedError("BE04", "an address lacks its town or its country")


def _check_totals(header: Element | None, transfers: list[Transfer]) -> None:
    if not transfers or _text(header, "NbOfTxs") != str(len(transfers)):
        raise RejectedError("AM18", "the number of transactions is wrong")
    total = sum(Decimal(decimal(each.amount, each.currency)) for each in transfers)
    stated = _text(header, "CtrlSum")
    if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,5})?", stated) or Decimal(stated) != total:
        raise RejectedError("AM10", "a control sum is wrong")


def _block(block: Element, version: str) -> Block:
    try:
        date.fromisoformat(_text(block, "ReqdExctnDt" + "/Dt" * version.endswith("09")))
    except ValueError:
        raise RejectedError("DT01", "the execution date is no date") from None
    is_sepa = block.findtext("PmtTpInf/SvcLvl/Cd") == "SEPA"
    transfers = [_transfer(each, is_sepa=is_sepa) for each in block.iterfind("CdtTrfTxInf")]
    _check_totals(block, transfers)
    as_one = {"true": True, "false": False}.get(block.findtext("BtchBookg") or "")
    debtor = _text(block, "DbtrAcct/Id/IBAN", "DbtrAcct/Id/Othr/Id")
    return Block(_text(block, "PmtInfId"), debtor, transfers, as_one)


def _transfer(order: Element, *, is_sepa: bool) -> Transfer:
    stated = _text(order, "Amt/InstdAmt")
    currency = next(order.iterfind("Amt/InstdAmt")).get("Ccy", "")
    if currency not in ISO_EXPONENTS or (is_sepa and currency != "EUR"):
        raise RejectedError("AM03", "a currency is not allowed")
    amount = Decimal(stated if re.fullmatch(r"[0-9]{1,13}(\.[0-9]{1,5})?", stated) else 0)
    minor, parts = amount.scaleb(ISO_EXPONENTS[currency]).as_integer_ratio()
    if parts != 1 or minor < 1 or (is_sepa and minor >= 10**11):
        raise RejectedError("AM12", "an amount is not valid")
    number = order.findtext("CdtrAcct/Id/IBAN")
    transfer = Transfer(
        _text(order, "PmtId/EndToEndId"),
        minor,
        currency,
        _text(order, "Cdtr/Nm"),
        number or _text(order, "CdtrAcct/Id/Othr/Id"),
        order.findtext("RmtInf/Ustrd") or "",
        order.findtext("PmtId/InstrId"),
    )
    if not (iban.is_valid(number) if number else not is_sepa and order.find("CdtrAgt") is not None):
        transfer.status, transfer.reason = "rejected", "AC01"
    return transfer


def _add(parent: Element, path: str, text: object = None, **attributes: str) -> Element:
    for name in path.split("/"):
        parent = SubElement(parent, name)
    parent.text = None if text is None else str(text)
    parent.attrib = attributes
    return parent


def _begin(kind: str, body: str, message_id: str, now: float) -> tuple[Element, Element]:
    root = Element("Document", xmlns=_NAMESPACE + kind)
    header = _add(root, f"{body}/GrpHdr")
    _add(header, "MsgId", message_id)
    _add(header, "CreDtTm", stamp(now, _TIME))
    return root, root[0]


def _serialized(root: Element) -> str:
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def status_report(
    report_id: str,
    now: float,
    file: PaymentFile,
    file_reason: str | None,
    block_reasons: Mapping[str, str],
) -> str:
    """A transaction is listed only if it is rejected for a reason of its own."""

    def state(parent: Element, name: str, transfers: list[Transfer], reason: str | None) -> None:
        rejected = [each.status == "rejected" for each in transfers]
        _add(parent, name, "RJCT" if all(rejected) else "PART" if any(rejected) else "ACCP")
        if reason:
            _add(parent, "StsRsnInf/Rsn/Cd", reason)

    root, report = _begin("pain.002.001.03", "CstmrPmtStsRpt", report_id, now)
    group = _add(report, "OrgnlGrpInfAndSts")
    _add(group, "OrgnlMsgId", file.message_id)
    _add(group, "OrgnlMsgNmId", file.format)
    blocks = [] if file_reason else file.blocks
    state(group, "GrpSts", [each for block in blocks for each in block.transfers], file_reason)
    for block in blocks:
        about = _add(report, "OrgnlPmtInfAndSts")
        _add(about, "OrgnlPmtInfId", block.id)
        state(about, "PmtInfSts", block.transfers, block_reasons.get(block.id))
        for each in block.transfers:
            if each.status == "rejected" and block.id not in block_reasons:
                transaction = _add(about, "TxInfAndSts")
                if each.instruction_id:
                    _add(transaction, "OrgnlInstrId", each.instruction_id)
                _add(transaction, "OrgnlEndToEndId", each.reference)
                state(transaction, "TxSts", [each], each.reason)
    return _serialized(root)


def _money(parent: Element, amount: int, currency: str) -> None:
    _add(parent, "Amt", decimal(amount, currency), Ccy=currency)
    _add(parent, "CdtDbtInd", "DBIT" if amount < 0 else "CRDT")


def camt_053(statement: Statement) -> str:
    account, name = statement.account, f"{statement.account.number[-10:]}-{statement.number}"
    root, message = _begin("camt.053.001.02", "BkToCstmrStmt", name, statement.until)
    body = _add(message, "Stmt")
    _add(body, "Id", name)
    _add(body, "ElctrncSeqNb", statement.number)
    _add(body, "CreDtTm", stamp(statement.until, _TIME))
    about = _add(body, "Acct")
    _add(about, "Id/Othr/Id" if account.routing_number else "Id/IBAN", account.number)
    _add(about, "Ccy", account.currency)
    for code, amount, at in (
        ("OPBD", statement.opening, statement.since),
        ("CLBD", statement.closing, statement.until),
    ):
        balance = _add(body, "Bal")
        _add(balance, "Tp/CdOrPrtry/Cd", code)
        _money(balance, amount, account.currency)
        _add(balance, "Dt/Dt", stamp(at))
    for entry in statement.entries:
        _entry(_add(body, "Ntry"), entry, account.currency)
    return _serialized(root)


def _entry(element: Element, entry: Booking, currency: str) -> None:
    _money(element, entry.amount, currency)
    _add(element, "Sts", "BOOK")
    _add(element, "BookgDt/Dt", stamp(entry.at))
    _add(element, "ValDt/Dt", stamp(entry.at))
    _add(element, "AcctSvcrRef", entry.id)
    domain, family, sub_family = _CODES[entry.kind].split("/")
    code = _add(element, "BkTxCd/Domn")
    _add(code, "Cd", domain)
    _add(_add(code, "Fmly"), "Cd", family)
    _add(code[-1], "SubFmlyCd", sub_family)
    if entry.charge:
        charges = _add(element, "Chrgs")
        _money(charges, -entry.charge, currency)
    details = _add(element, "NtryDtls")
    if entry.block_id:
        _add(details, "Btch/PmtInfId", entry.block_id)
    for transfer in entry.transfers:
        transaction = _add(details, "TxDtls")
        _add(transaction, "Refs/EndToEndId", transfer.reference)
        _add(transaction, "AmtDtls/TxAmt/Amt", decimal(transfer.amount, currency), Ccy=currency)
        _add(transaction, "RltdPties/Cdtr/Nm", transfer.name)
        if entry.kind == "return":
            _add(transaction, "RtrInf/Rsn/Cd", transfer.reason)
    if entry.kind not in ("payout", "return"):
        transaction = _add(details, "TxDtls")
        if entry.party:
            _add(transaction, f"RltdPties/{'Dbtr' if entry.amount > 0 else 'Cdtr'}/Nm", entry.party)
        if entry.text:
            _add(transaction, "RmtInf/Ustrd", entry.text)
