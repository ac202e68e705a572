"""What a batch's bank file says besides its payouts, and the references that banks send back.

All of it is recorded at the export, so the file can be written again whatever the settings are.
"""

import re
from hashlib import sha256
from typing import Literal, NamedTuple

from domain.core.values import Instant, Value

PayoutFormat = Literal["pain.001.001.03", "pain.001.001.09", "nacha", "csv"]
AchClass = Literal["CCD", "PPD"]
Scheme = Literal["sepa", "other", AchClass]

# No vowels, so that no reference spells a word.
_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"
_SYMBOLS = "0123456789" + _LETTERS

_FULL = re.compile(r"PO([0-9A-F]{32})")
_REFERENCE = re.compile(rf"(?=(PO[{_SYMBOLS}]{{13}}))")
_FILE_ID = re.compile(rf"PB([0-9]{{6,9}})[{_LETTERS}]{{7}}")

_TRACES_PER_BATCH = 1_000
TRACE_CYCLE = 9_999
"""A trace number has seven digits of ours, so batches this far apart have the same ones."""


def _spelled(seed: str, alphabet: str, length: int) -> str:
    number = int.from_bytes(sha256(seed.encode()).digest())
    base = len(alphabet)
    return "".join(alphabet[number // base**place % base] for place in range(length))


def payout_reference(payout_id: str) -> str:
    """A payout's end-to-end id. It has 15 characters, which is all that NACHA allows."""
    return "PO" + _spelled(payout_id, _SYMBOLS, 13)


def full_reference(payout_id: str) -> str:
    """A payout's whole id without its underscore. A restore reads the payout back from it."""
    return f"PO{payout_id[4:].upper()}"


def payout_id_in(text: str) -> str | None:
    found = _FULL.search(text)
    return f"pyo_{found[1].lower()}" if found else None


def message_id(number: int, ticket: str) -> str:
    """A restored log can use a batch number again, so each export adds its own random letters.

    A block's id is one digit longer, which still fits the 16 characters of an MT940 reference.
    """
    return f"PB{number:06}{_spelled(ticket, _LETTERS, 7)}"


def batch_number_in(text: str) -> int | None:
    found = _FILE_ID.search(text)
    return int(found[1]) if found else None


def squeezed(text: str) -> str:
    """Banks wrap a text anywhere, and may change its case."""
    return "".join(text.split()).upper()


def references_in(text: str) -> set[str]:
    """Whatever in a bank's text may be a payout's reference. A full one gives its short form."""
    text = squeezed(text)
    full = {payout_reference(f"pyo_{digits.lower()}") for digits in _FULL.findall(text)}
    return full | set(_REFERENCE.findall(text))


def batch_numbers_in(text: str) -> set[int]:
    return set(map(int, _FILE_ID.findall(squeezed(text))))


def first_batch_with_trace(trace: str) -> int | None:
    is_ours = re.fullmatch(r"[0-9]{15}", trace) and int(trace[8:])
    return (int(trace[8:]) - 1) // _TRACES_PER_BATCH + 1 if is_ours else None


class Debtor(Value):
    """Our own account, as a file names it."""

    name: str
    iban: str | None = None
    bic: str | None = None
    account_number: str | None = None
    routing_number: str | None = None
    sort_code: str | None = None
    street: str | None = None
    postcode: str | None = None
    town: str | None = None
    country: str | None = None
    company_id: str | None = None
    immediate_origin: str | None = None
    bank_name: str | None = None
    batch_booking: bool | None = None


class Block(NamedTuple):
    """Payouts that a bank may debit or reject as one: a `PmtInf`, or a NACHA batch."""

    id: str
    scheme: Scheme
    payout_ids: tuple[str, ...]


class PayoutFile(Value):
    """A CSV file has no message id and no blocks."""

    format: PayoutFormat
    account: str | None = None
    """The bank account's name in the settings. A recovered file's account may have none."""
    debtor: Debtor
    created_at: Instant
    local_time: str
    """The file's own time of creation, in ISO 8601 and the account's time zone."""
    execution_date: str
    message_id: str | None = None
    blocks: tuple[Block, ...] = ()
    modifier: str | None = None
    """What tells NACHA files of the same day apart."""

    def traces(self, number: int) -> dict[str, str]:
        """The NACHA trace number of each payout, if this is the file of batch `number`."""
        if self.format != "nacha":
            return {}
        bank = (self.debtor.routing_number or "")[:8]
        first = (number - 1) % TRACE_CYCLE * _TRACES_PER_BATCH + 1
        in_order = (payout_id for block in self.blocks for payout_id in block.payout_ids)
        return {each: f"{bank}{place:07}" for place, each in enumerate(in_order, first)}
