"""One `:61:` of an MT940 statement, with the `:86:` that explains it.

SWIFT leaves `:86:` free. Two conventions are common: the German one of numbered subfields
(`166?00GUTSCHRIFT?20EREF+...`), and code words between slashes (`/EREF/.../NAME/...`).
"""

import re
from functools import lru_cache

from domain.bank.statements import Charge, Entry, Party, References, Transaction
from reconciliation.readers.bank.values import (
    calendar_day,
    minor_units,
    one_line,
    reference,
    short_day,
    stated_amount,
)
from reconciliation.readers.errors import RowError, quoted

_ENTRY = re.compile(
    r"\s*(?P<value>[0-9]{6})(?P<booked>[0-9]{4}| {4})?(?P<mark>[RE]?[CD])[A-Z]?\s*"
    r"(?P<amount>[0-9]+(?:[,.][0-9]*)?)(?![0-9,.]) ?(?P<type>[A-Z][A-Z0-9 ]{0,3})?"
    r"(?P<references>.*)"
)
_SUBFIELDS = re.compile(r"\s*([0-9]{3})?([?~<>^])[0-9]{2}")
_SEPA_WORDS = re.compile(
    r"(EREF|KREF|MREF|CRED|DEBT|SVWZ|ABWA|ABWE|COAM|OAMT|PURP|IBAN|BIC|MTLG)(?:\+|: ?)"
)
_CODE_WORDS = re.compile(
    r"/(EREF|PREF|KREF|IREF|MARF|CSID|CNTP|BENM|ORDP|NAME|IBAN|BIC|REMI|RTRN|PURP|ULTC|ULTD|ULTB"
    r"|ID|ADDR|ISDT|TRTP|TRCD|SVCL|ACCW|OCMT|CHGS|EXCH|CDTRREF|CDTRREFTP|NRTX)(?=/)"
)
_MONEY = re.compile(r"([A-Z]{3}) ?([0-9]+),([0-9]*)")
_WIDTH = 65

# The German banks' codes for a returned transfer or direct debit, and for why it came back.
_RETURN_CODES = frozenset({"009", "059", "108", "109", "159", "160", "181", "184"})
_RETURN_REASONS = {
    "901": "AC01",
    "902": "AC04",
    "903": "AC06",
    "904": "AG01",
    "905": "AG02",
    "906": "AM04",
    "907": "AM05",
    "908": "BE04",
    "909": "MD01",
    "910": "MD02",
    "911": "FF01",
    "912": "MD06",
    "913": "MD07",
    "914": "MS03",
    "915": "RC01",
    "916": "TM01",
}


def read_entry(line: int, field: list[str], details: list[str], currency: str) -> Entry:
    text = "\n".join(field)
    if not (match := _ENTRY.match(text)):
        raise RowError(f"{quoted(field[0])} is not an entry, such as 240131D12,50NTRFNONREF")
    value_day, day = _days(match["value"], match["booked"])
    mark = match["mark"]
    # RC reverses a credit, so it takes money away.
    sign = 1 if mark in ("C", "RD", "EC") else -1
    amount = sign * minor_units(match["amount"].replace(",", "."), currency)
    code = (match["type"] or "").strip()
    customer, _, bank = match["references"].partition("//")
    supplement = text[match.end() :]
    if customer[15:16] == " ":
        # The reference is padded to its 16 characters, and the other party's name follows it.
        customer, supplement = customer[:16], f"{customer[16:]} {supplement}"

    words = _details(details)
    if "/" in supplement:
        words = _words(_CODE_WORDS, supplement) | words
    get = words.get
    references = References(
        end_to_end=reference(get("EREF")),
        instruction=reference(get("IREF")),
        block=reference(get("PREF") or get("KREF")),
        customer=reference(customer),
        bank=reference(bank),
        creditor=reference(get("CDTRREF")),
        mandate=reference(get("MARF") or get("MREF")),
    )
    name, account = reference(get("NAME")), reference(get("IBAN"))
    is_return = "RTRN" in words or get("code") in _RETURN_CODES or code[1:] == "RTI"
    transaction = Transaction(
        amount=amount,
        references=references,
        counterparty=Party(name, account) if name or account else None,
        text=one_line(f"{words['text']} {supplement}"),
        is_return=is_return,
        return_reason=reference(get("RTRN", "")[:4]),
    )
    if "OCMT" in words or "CHGS" in words:
        transaction = _with_original_amount(transaction, words, amount, currency)
    return Entry(
        line=line,
        amount=amount,
        currency=currency,
        day=day,
        transactions=(transaction,),
        references=references,
        code=code or None,
        bank_code=get("code"),
        value_day=value_day,
        # MT942 marks with E what is only expected.
        booked=mark[0] != "E",
        is_reversal=mark[0] == "R",
    )


@lru_cache(maxsize=1024)
def _days(value: str, booked: str | None) -> tuple[str | None, str]:
    """The value date and the booking date, which has no year and may lie across New Year."""
    value_day = day = short_day(value)
    if booked and booked.strip(" 0"):
        year, month = int((short_day(value[:2] + "0101") or "")[:4]), int(booked[:2])
        if value_day:
            year += round((int(value[2:4]) - month) / 12)
        day = calendar_day(year, month, int(booked[2:])) or value_day
    if day is None:
        raise RowError(f"{quoted(value)} is not a date")
    return value_day, day


def _details(lines: list[str]) -> dict[str, str]:
    """What `:86:` says, by code word, with all of its `text` and the bank's `code`."""
    joined = "".join(lines)
    if match := _SUBFIELDS.match(joined):
        return _subfields(match[1], match[2], joined)
    if words := _words(_CODE_WORDS, joined):
        if "CNTP" in words:
            account, _, name, *_ = (*words["CNTP"].split("/"), "", "")
            words = {"IBAN": account, "NAME": name} | words
        return words | {"text": joined}
    # A full line was wrapped, perhaps within a word. A shorter one ended there.
    text = "".join(line if len(line) == _WIDTH else f"{line} " for line in lines)
    return _words(_SEPA_WORDS, text) | {"text": text}


def _subfields(code: str | None, separator: str, text: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    purpose, spaced = "", ""
    number = ""
    for part in text.split(separator)[1:]:
        # A separator that no number follows belongs to the text.
        number, part = (part[:2], part[2:]) if part[:2].isdecimal() else (number, separator + part)
        if number.startswith(("2", "6")):
            purpose += part
            spaced += f" {part}" if _SEPA_WORDS.match(part) else part
        else:
            fields[number] = fields.get(number, "") + part
    words = _words(_CODE_WORDS, purpose) if "/CHGS/" in purpose else {}
    words |= _words(_SEPA_WORDS, purpose)
    words["text"] = f"{fields.get('00', '')} {spaced}"
    words["NAME"] = fields.get("32", "") + fields.get("33", "")
    words["IBAN"] = fields.get("38") or fields.get("31") or words.get("IBAN", "")
    if code:
        words["code"] = code
    if code in _RETURN_CODES:
        words["RTRN"] = _RETURN_REASONS.get(fields.get("34", "").strip(), "")
    return words


def _words(pattern: re.Pattern[str], text: str) -> dict[str, str]:
    """The first of each word counts, since a payer's own text comes later and may imitate one."""
    parts = pattern.split(text)
    words: dict[str, str] = {}
    for word, value in zip(parts[1::2], parts[2::2], strict=True):
        words.setdefault(word, value.removeprefix("/").rstrip("/ \n"))
    return words


def _with_original_amount(
    transaction: Transaction, words: dict[str, str], amount: int, currency: str
) -> Transaction:
    """`/OCMT/` is what the payer ordered, and `/CHGS/` is what the banks charged."""
    ordered, ordered_in = _money(words.get("OCMT", ""))
    cost, cost_in = _money(words.get("CHGS", ""))
    ordered = ordered if amount > 0 else -ordered
    included = ordered_in == cost_in == currency and ordered - cost == amount
    if cost:
        charges = (Charge(cost, cost_in, included or None),)
        transaction = transaction._replace(amount=ordered if included else amount, charges=charges)
    if ordered and ordered_in != currency:
        return transaction._replace(instructed_amount=ordered, instructed_currency=ordered_in)
    return transaction


def _money(text: str) -> tuple[int, str]:
    if not (match := _MONEY.match(text)):
        return 0, ""
    return stated_amount(f"{match[2]}.{match[3]}", match[1]) or 0, match[1]
