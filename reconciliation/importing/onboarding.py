"""Importing a platform's earlier payments and opening balances from CSV files."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from domain.core.card_numbers import holds_card_number
from domain.core.ids import HOUSE, is_merchant_id
from domain.core.money import MAX_AMOUNT, format_money, known_currency
from domain.core.refusals import RefusalError
from domain.core.values import Instant
from domain.ledger.chart import AVAILABLE, Account
from domain.operations.approvals import Thresholds, second_approver, signer
from domain.settlement.external_payments import EarlierPayment, ImportPayments
from domain.settlement.opening_balances import OpeningBalance, SetOpeningBalance
from infra.security.payment_text import with_sealed_text
from infra.security.sealed_text import TextSealer
from orchestration.ports import CommandBus
from projections import settlement_queries as queries
from reconciliation.importing.line_poster import LINES_PER_COMMAND, LinePoster, end_of_day
from reconciliation.readers import dates
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.layouts import MAX_HEADER_LINE
from reconciliation.readers.options import DateOrder, Progress
from reconciliation.readers.sources import Cursor, bounded_lines

Parsed = TypeVar("Parsed")
Row = Mapping[str, str]

_PAYMENT_COLUMNS = ("merchant_id", "provider_ref", "amount_minor", "currency", "date", "settled")
_OTHER_IDS = ("charge_id", "balance_transaction_id")
_PAYMENT_DETAILS = ("refunded_minor", "fee_minor", "reference", *_OTHER_IDS)
_BALANCE_COLUMNS = ("account", "currency", "amount_minor")
_MAX_BALANCE = 10**15
_ANSWERS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}


def _column_names(cells: Sequence[str]) -> list[str]:
    """`Refunded Minor` is `refunded_minor`, unless another column has exactly that name."""
    names = [cell.strip().lower() for cell in cells]
    exact, joined = set(names), (re.sub(r"[\s-]+", "_", name) for name in names)
    return [name if other in exact else other for name, other in zip(names, joined, strict=True)]


def _header_line(lines: Iterator[str], needed: Sequence[str]) -> tuple[int, str]:
    """The first line that names two of the needed columns. Titles may stand above it."""
    for number, line in enumerate(islice(lines, MAX_HEADER_LINE), start=1):
        if len({*_column_names(re.split('[,;\t"]', line))} & {*needed}) > 1:
            return number, line
    return 1, ""


def _rows(
    path: Path, needed: Sequence[str], optional: Sequence[str], parse: Callable[[Row], Parsed]
) -> Iterator[tuple[int, Parsed]]:
    number = 1
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            cursor = Cursor()
            lines = bounded_lines(path, file, cursor)
            number, first = _header_line(lines, needed)
            above, delimiter = number - 1, max(",;\t", key=first.count)
            reader = csv.reader(chain([first], lines), delimiter=delimiter, strict=True)
            header = _column_names(next(reader))
            named = [*needed, *(name for name in optional if name in header)]
            if wrong := [name for name in named if header.count(name) != 1]:
                raise ValueError(f"the header must name each of these once: {', '.join(wrong)}")
            for cells in reader:
                number, cursor.row_length = above + reader.line_num, 0
                if not "".join(cells).strip():
                    continue
                if len(cells) != len(header):
                    raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
                yield (
                    number,
                    parse(defaultdict(str, zip(header, map(str.strip, cells), strict=True))),
                )
    except OSError as error:
        raise SettlementFileError(path, None, f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettlementFileError(path, None, "it is not UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise SettlementFileError(path, number, str(error)) from None


def _integer(row: Row, column: str, least: int, most: int) -> int:
    text = row[column] or ("" if column == "amount_minor" else "0")
    if not re.fullmatch(r"-?[0-9]{1,18}", text) or not least <= int(text) <= most:
        raise ValueError(f"{column} must be a whole number of minor units from {least} to {most}")
    return int(text)


def _cell(row: Row, column: str, read: Callable[[str], Parsed], wanted: str) -> Parsed:
    try:
        return read(row[column])
    except (ValueError, KeyError):
        raise ValueError(f"{column} must be {wanted}") from None


def _merchant_id(row: Row) -> str:
    if not is_merchant_id(row["merchant_id"]):
        raise ValueError("merchant_id must be a merchant's id, which begins with mer_")
    return row["merchant_id"]


def _provider_id(row: Row, column: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", row[column]):
        raise ValueError(f"{column} must be the provider's id, unrounded")
    return row[column]


def _date_orders(path: Path) -> set[DateOrder]:
    """The orders under which every date in the file can be read."""
    orders = set(DateOrder)
    for _, found in _rows(path, _PAYMENT_COLUMNS, (), lambda row: dates.readings(row["date"])):
        orders.intersection_update(found or orders)
    return orders


def _day(row: Row, orders: Callable[[], set[DateOrder]]) -> date:
    """Spreadsheets reformat dates. An ambiguous one, such as 01/02/2027, follows the others."""
    found = dates.readings(row["date"])
    days = set(found.values())
    if len(days) > 1:
        days = {found[order] for order in found.keys() & orders()} or days
    if len(days) > 1:
        raise ValueError(f"date may be {' or '.join(sorted(days))}; give it as YYYY-MM-DD")
    if days:
        return date.fromisoformat(days.pop())
    return _cell(row, "date", date.fromisoformat, "a day as YYYY-MM-DD")


def _payment(zone: str, orders: Callable[[], set[DateOrder]], row: Row) -> EarlierPayment:
    amount, reference = _integer(row, "amount_minor", 1, MAX_AMOUNT), row["reference"]
    if len(reference) > 255 or not reference.isprintable() or holds_card_number(reference):
        raise ValueError("reference must be at most 255 printable characters, and no card number")
    day = _day(row, orders)
    if day.year < 2000:
        raise ValueError("date must be in 2000 or later")
    return EarlierPayment(
        merchant_id=_merchant_id(row),
        provider_ref=_provider_id(row, "provider_ref"),
        amount=amount,
        currency=_cell(row, "currency", known_currency, "an ISO 4217 currency"),
        captured_at=end_of_day(day.isoformat(), zone),
        settled=_cell(row, "settled", lambda text: _ANSWERS[text.lower()], "yes or no"),
        refunded=_integer(row, "refunded_minor", 0, amount),
        fee=_integer(row, "fee_minor", 0, amount),
        reference=reference or None,
        aliases=tuple(_provider_id(row, column) for column in _OTHER_IDS if row[column]),
    )


def _in_chunks(path: Path, zone: str) -> Iterator[list[tuple[int, EarlierPayment]]]:
    orders = cache(partial(_date_orders, path))
    rows = _rows(path, _PAYMENT_COLUMNS, _PAYMENT_DETAILS, partial(_payment, zone, orders))
    while chunk := list(islice(rows, LINES_PER_COMMAND)):
        yield chunk


async def _check_payments(poster: LinePoster, path: Path) -> int:
    provider, lines, merchants = poster.provider, dict[str, int](), set[str]()
    for chunk in _in_chunks(path, poster.settings.finance.time_zone):
        unseen = {payment.merchant_id for _, payment in chunk} - merchants
        merchants.update(await poster.shards.rows(partial(queries.known_merchants, ids=unseen)))
        refs = [ref for _, each in chunk for ref in (each.provider_ref, *each.aliases)]
        known = await poster.look_up(refs, thorough=False)
        for number, payment in chunk:
            owners = {
                known[r].payment_id for r in (payment.provider_ref, *payment.aliases) if r in known
            }
            if payment.merchant_id not in merchants:
                cause = f"there is no merchant {payment.merchant_id}"
            elif (first := lines.setdefault(payment.provider_ref, number)) != number:
                cause = f"{payment.provider_ref} is on line {first} too"
            elif others := owners - {payment.payment_id(provider)}:
                cause = f"{payment.provider_ref} is already on record, as {min(others)}"
            else:
                continue
            raise SettlementFileError(path, number, cause)
    return len(lines)


async def import_payments(
    poster: LinePoster, texts: TextSealer, path: Path, progress: Progress
) -> tuple[int, int]:
    """Returns how many payments the file has and how many were new. One bad line stops them all."""
    total, done, new = await _check_payments(poster, path), 0, 0
    for chunk in _in_chunks(path, poster.settings.finance.time_zone):
        by_merchant = defaultdict(list)
        for _, payment in chunk:
            payment_id = payment.payment_id(poster.provider)
            sealed = (await with_sealed_text(texts, payment_id, payment.request())).sealed
            by_merchant[payment.merchant_id].append(payment._replace(sealed=sealed))
        for own in by_merchant.values():
            command = ImportPayments(
                actor=poster.actor, provider=poster.provider, payments=tuple(own)
            )
            new += await poster.bus.submit(command)
        await poster.shards.catch_up()
        progress(done := done + len(chunk), total)
    await poster.retry_cases()
    return total, new


def read_balances(path: Path, accounts: Sequence[Account]) -> list[OpeningBalance]:
    def parse(row: Row) -> OpeningBalance:
        account = Account(row["account"].lower())
        if account not in accounts:
            raise ValueError(f"account must be one of {', '.join(accounts)}")
        if account != AVAILABLE and row["merchant_id"]:
            raise ValueError(f"{account} is the platform's own, so merchant_id must be empty")
        return OpeningBalance(
            _merchant_id(row) if account == AVAILABLE else HOUSE,
            account,
            _cell(row, "currency", known_currency, "an ISO 4217 currency"),
            _integer(row, "amount_minor", -_MAX_BALANCE, _MAX_BALANCE),
        )

    balances: dict[str, OpeningBalance] = {}
    for number, balance in _rows(path, _BALANCE_COLUMNS, ["merchant_id"], parse):
        if balances.setdefault(balance.id, balance) is not balance:
            raise SettlementFileError(path, number, "an earlier line has this account and currency")
    return list(balances.values())


async def open_balances(
    bus: CommandBus,
    balances: Sequence[OpeningBalance],
    effective_at: Instant,
    thresholds: Thresholds,
    *,
    actor: str,
    by: str,
    approved_by: str | None,
    replace: bool = False,
    allows: Callable[[list[str]], bool] = lambda _: True,
) -> int:
    """Returns how many were new or corrected. `allows` sees the changes before they are booked.

    Opening balances make money payable, so the approval thresholds apply.
    """
    by, sizes, changes = signer(by, actor), Counter[str](), []
    if approved_by is not None:
        approved_by = signer(second_approver(by, approved_by, "approved_by"), actor)
    command = partial(
        SetOpeningBalance,
        actor=actor,
        effective_at=effective_at,
        by=by,
        approved_by=approved_by,
        replace=replace,
    )
    for balance in balances:
        book, account, currency, amount = balance
        known = await bus.submit(command(balance=balance, dry_run=True))
        sizes[currency] += max(abs(amount), abs(amount - known.amount) if known else 0)
        if known != balance:
            was = f", instead of {format_money(known.amount, currency)}" if known else ""
            changes.append(f"{account} of {book} opens with {format_money(amount, currency)}{was}.")
    if approved_by is None and thresholds.need_second(sizes):
        detail = "These balances are above the threshold. Name a second person who approves them."
        raise RefusalError("forbidden", "second_approver_needed", detail, "approved_by")
    if not changes or not allows(changes):
        return len(changes)
    return sum([await bus.submit(command(balance=each)) != each for each in balances])
