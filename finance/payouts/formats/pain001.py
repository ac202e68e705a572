"""ISO 20022 credit transfers: pain.001.001.03 and pain.001.001.09."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from domain.core.money import major_units
from domain.core.values import to_instant
from domain.payouts import files
from domain.payouts.batches import PayoutBatch
from domain.payouts.files import Block, Debtor, PayoutFile, PayoutFormat, Scheme
from finance.payouts.formats.rows import FileRow
from finance.payouts.formats.text import latin
from infra.security.beneficiaries import BankDetails

_NAMESPACE = "urn:iso:std:iso:20022:tech:xsd:"
_VERSIONS: tuple[PayoutFormat, ...] = ("pain.001.001.03", "pain.001.001.09")
_MOST_BY_SEPA = 99_999_999_999
_SEPA = re.compile(
    "AD|AL|AT|BE|BG|CH|CY|CZ|DE|DK|EE|ES|FI|FR|GB|GI|GR|HR|HU|IE|IS|IT|LI|LT|LU|LV|MC|MD|ME|MK|MT"
    "|NL|NO|PL|PT|RO|RS|SE|SI|SK|SM|VA"
)


def scheme_of(debtor: Debtor, details: BankDetails, amount: int, currency: str) -> Scheme:
    is_inside = all(_SEPA.match(iban or "") for iban in (debtor.iban, details.iban))
    return "sepa" if is_inside and currency == "EUR" and amount <= _MOST_BY_SEPA else "other"


def write(batch: PayoutBatch, file: PayoutFile, payees: Mapping[str, BankDetails]) -> str:
    amounts = {line.payout_id: line.amount for line in batch.lines}
    debtor, currency, is_old = file.debtor, batch.currency, file.format == "pain.001.001.03"

    def add_totals(parent: Element, payout_ids: Iterable[str]) -> None:
        own = [amounts[each] for each in payout_ids]
        _add(parent, "NbOfTxs", str(len(own)))
        _add(parent, "CtrlSum", f"{major_units(sum(own), currency):f}")

    root = Element("Document", xmlns=_NAMESPACE + file.format)
    message = _add(root, "CstmrCdtTrfInitn")
    header = _add(message, "GrpHdr")
    _add(header, "MsgId", file.message_id)
    _add(header, "CreDtTm", file.local_time)
    add_totals(header, amounts)
    sender = _add(header, "InitgPty")
    _add(sender, "Nm", latin(debtor.name, 70))
    if debtor.company_id:
        _add(sender, "Id/OrgId/Othr/Id", debtor.company_id)
    for block in file.blocks:
        part = _add(message, "PmtInf")
        _add(part, "PmtInfId", block.id)
        _add(part, "PmtMtd", "TRF")
        if debtor.batch_booking is not None:
            _add(part, "BtchBookg", str(debtor.batch_booking).lower())
        add_totals(part, block.payout_ids)
        if block.scheme == "sepa":
            _add(part, "PmtTpInf/SvcLvl/Cd", "SEPA")
        _add(part, "ReqdExctnDt" if is_old else "ReqdExctnDt/Dt", file.execution_date)
        _add_holder(part, "Dbtr", debtor)
        _add(_add_account(part, "DbtrAcct", debtor), "Ccy", currency)
        if not _add_bank(part, "DbtrAgt", debtor, block.scheme, is_old=is_old):
            _add(part, "DbtrAgt/FinInstnId/Othr/Id", "NOTPROVIDED")
        _add(part, "ChrgBr", "SLEV" if block.scheme == "sepa" else "SHAR")
        for payout_id in block.payout_ids:
            order, payee = _add(part, "CdtTrfTxInf"), payees[payout_id]
            ids = _add(order, "PmtId")
            _add(ids, "InstrId", files.full_reference(payout_id))
            _add(ids, "EndToEndId", files.payout_reference(payout_id))
            amount = f"{major_units(amounts[payout_id], currency):f}"
            _add(order, "Amt/InstdAmt", amount).set("Ccy", currency)
            _add_bank(order, "CdtrAgt", payee, block.scheme, is_old=is_old)
            _add_holder(order, "Cdtr", payee)
            _add_account(order, "CdtrAcct", payee)
            _add(order, "RmtInf/Ustrd", f"Payout {files.full_reference(payout_id)}")
    ElementTree.indent(root)
    # Some banks refuse the single quotes of the library's own declaration.
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _add(parent: Element, path: str, text: str | None = None) -> Element:
    for name in path.split("/"):
        parent = SubElement(parent, name)
    parent.text = text
    return parent


def _add_holder(parent: Element, name: str, holder: Debtor | BankDetails) -> None:
    party = _add(parent, name)
    _add(party, "Nm", latin(holder.name, 70))
    if town := latin(holder.town or "", 35):
        address = _add(party, "PstlAdr")
        street, postcode = latin(holder.street or "", 70), latin(holder.postcode or "", 16)
        parts = {"StrtNm": street, "PstCd": postcode, "TwnNm": town, "Ctry": holder.country}
        for tag, text in parts.items():
            if text:
                _add(address, tag, text)


def _add_account(parent: Element, name: str, holder: Debtor | BankDetails) -> Element:
    account = _add(parent, name)
    _add(account, "Id/IBAN" if holder.iban else "Id/Othr/Id", holder.iban or holder.account_number)
    return account


def _add_bank(
    parent: Element, name: str, holder: Debtor | BankDetails, scheme: Scheme, *, is_old: bool
) -> bool:
    """Return whether the bank is known. An IBAN needs none, and SEPA takes only a BIC."""
    member = None if scheme == "sepa" else holder.routing_number or holder.sort_code
    if not (holder.bic or member):
        return False
    bank = _add(parent, f"{name}/FinInstnId")
    if holder.bic:
        _add(bank, "BIC" if is_old else "BICFI", holder.bic)
    if member:
        clearing = _add(bank, "ClrSysMmbId")
        _add(clearing, "ClrSysId/Cd", "USABA" if holder.routing_number else "GBDSC")
        _add(clearing, "MmbId", member)
    return True


def read(data: bytes) -> tuple[PayoutFile, list[FileRow]]:
    """Read a file that `write` made. Raises `ValueError` for any other, or a damaged one."""
    if b"<!DOCTYPE" in data or b"\0" in data:
        raise ValueError("it is not as an export writes it")
    try:
        root = ElementTree.fromstring(data)
    except ElementTree.ParseError as error:
        raise ValueError(f"it is not complete XML: {error}") from None
    version = next((x for x in _VERSIONS if root.tag == f"{{{_NAMESPACE}{x}}}Document"), None)
    if version is None:
        raise ValueError("it is no pain.001 file of version 03 or 09")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]

    def text(path: str, parent: Element = root) -> str:
        return (parent.findtext(f".//{path}") or "").strip()

    number = files.batch_number_in(message_id := text("MsgId"))
    if number is None:
        raise ValueError("its message id names no batch")
    rows, blocks = [], []
    for part in root.iter("PmtInf"):
        own = [
            FileRow.checked(number, text("InstrId", order), amount.text, amount.get("Ccy"))
            for order in part.iter("CdtTrfTxInf")
            for amount in order.iter("InstdAmt")
        ]
        scheme: Scheme = "sepa" if text("SvcLvl/Cd", part) == "SEPA" else "other"
        blocks.append(Block(text("PmtInfId", part), scheme, tuple(x.payout_id for x in own)))
        rows += own
    total = rows and f"{major_units(sum(each.amount for each in rows), rows[0].currency):f}"
    if (text("GrpHdr/NbOfTxs"), text("GrpHdr/CtrlSum")) != (str(len(rows)), total):
        raise ValueError("its payouts do not add up to its control sum")
    file = PayoutFile(
        format=version,
        debtor=Debtor(
            name=text("Dbtr/Nm"),
            iban=text("DbtrAcct/Id/IBAN") or None,
            account_number=text("DbtrAcct/Id/Othr/Id") or None,
        ),
        created_at=to_instant(datetime.fromisoformat(text("CreDtTm")).astimezone()),
        local_time=text("CreDtTm"),
        execution_date=text("ReqdExctnDt/Dt") or text("ReqdExctnDt"),
        message_id=message_id,
        blocks=tuple(blocks),
    )
    return file, rows
