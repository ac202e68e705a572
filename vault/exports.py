"""Reading Stripe's card export, as JSON or CSV, one card at a time."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TextIO

import ijson
from pydantic import ValidationError

from vault.cards import Card
from vault.errors import VaultError, faults

MAX_RECORD_CHARS = 4 * 1024 * 1024

_CHUNK_CHARS = 64 * 1024
_COLUMNS = ("card.id", "card.number", "card.exp_month", "card.exp_year")
# Strict, since these are printed: in a shifted row, any cell could hold the card's number.
_is_id = re.compile(r"[a-z]{2,10}_(?!.*[0-9]{13})[A-Za-z0-9_]{1,250}").fullmatch
_TRANSACTION_ID = re.compile(r"[A-Za-z0-9]{9,22}")


class Exported(NamedTuple):
    place: str
    customer: str
    old_token: str
    card: Card | None = None
    network_transaction_id: str = ""
    problem: str = ""


def read_export(file: "io.BufferedReader[Any]") -> Iterator[Exported]:
    """Raises VaultError, after the cards that came before, where the file stops making sense."""
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")
    found = False
    try:
        start = text.read(1)
        while start.isspace():
            start = text.read(1)
        for each in _from_json(start, text) if start in ("{", "[") else _from_csv(start, text):
            found = True
            yield each
    except UnicodeError:
        raise VaultError("The export is not UTF-8 text. If it is encrypted, decrypt it.") from None
    if not found:
        raise VaultError("The export holds no cards.")


def _from_json(start: str, text: TextIO) -> Iterator[Exported]:
    customers = ijson.sendable_list()
    parser = ijson.items_coro(customers, "customers.item" if start == "{" else "item")
    chunk, count, unfinished, broken = start, 0, 0, False
    while chunk:
        try:
            parser.send(chunk.encode())
            if not (chunk := text.read(_CHUNK_CHARS)):
                parser.close()
        except ijson.JSONError:
            # The parser's own message quotes the text around the fault.
            chunk, broken = "", True
        unfinished = 0 if customers else unfinished + len(chunk)
        for customer in customers:
            count += 1
            yield from _cards_of(customer, f"customer {count}")
        customers.clear()
        if unfinished > MAX_RECORD_CHARS:
            raise VaultError(f"No customer ends within {MAX_RECORD_CHARS:,} characters.")
    if broken:
        raise VaultError(f"The export is cut short, or is not JSON, after {count:,} customers.")


def _cards_of(customer: Any, place: str) -> Iterator[Exported]:
    cards = customer.get("cards") or [] if isinstance(customer, dict) else None
    if not isinstance(cards, list) or not all(isinstance(card, dict) for card in cards):
        yield Exported(place, "", "", problem="expected an object with a list of cards")
        return
    for card in cards:
        yield _exported(place, customer.get("id"), card)


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_RECORD_CHARS):
        yield line


def _from_csv(start: str, text: TextIO) -> Iterator[Exported]:
    lines = _lines(text)
    header = start + next(lines, "")
    delimiter = max(",;\t", key=header.count)
    rows = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=True)
    try:
        names = [name.strip().lower() for name in next(rows, [])]
        if not all(names.count(column) == 1 for column in _COLUMNS):
            raise VaultError(
                "The export is neither JSON nor a CSV file whose first line names, once each, "
                f"{', '.join(_COLUMNS)}."
            )
        for row in rows:
            place, cells = f"line {rows.line_num}", dict(zip(names, row, strict=False))
            card = {n.removeprefix("card."): v for n, v in cells.items() if n.startswith("card.")}
            if any(cell.strip() for cell in row[len(names) :]):
                yield Exported(place, "", "", problem="has more cells than the header")
            elif any(cell.strip() for cell in card.values()) or (
                len(row) < len(names) and "".join(row).strip()
            ):
                yield _exported(place, cells.get("id"), card)
    except csv.Error:
        raise VaultError(f"The export is not valid CSV at line {rows.line_num}.") from None


def _exported(place: str, customer: Any, fields: Mapping[str, Any]) -> Exported:
    ids = (str(each or "").strip() for each in (customer, fields.get("id")))
    customer, old_token = (each if _is_id(each) else "" for each in ids)
    if not old_token:
        return Exported(place, customer, "", problem="id: must be like card_123 or pm_123")
    try:
        card = Card.model_validate(
            {
                "number": str(fields.get("number") or ""),
                "exp_month": fields.get("exp_month"),
                "exp_year": fields.get("exp_year"),
                "holder": fields.get("name"),
            }
        )
    except ValidationError as error:
        return Exported(place, customer, old_token, problem=faults(error))
    transactions = _TRANSACTION_ID.findall(str(fields.get("transaction_ids") or ""))
    first = next((each for each in transactions if card.number not in each), "")
    return Exported(place, customer, old_token, card, first)
