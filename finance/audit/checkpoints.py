"""Signed statements of where every book ended, for an auditor to keep and hand back.

Whoever controls the database can rewrite a chain with valid hashes, or cut it short together with
its head. They cannot make the result pass through a head that somebody else already holds.
"""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field, ValidationError

from domain.core.values import Instant, Value, rfc3339
from infra.event_store.routing import for_shard_of
from infra.event_store.rows import GENESIS, Row
from infra.postgres.database import Database
from infra.projector.chains import ChainChecker, DamagedLogError, Problem

SIGNING_KEY = Path("secrets", "audit_signing_key")
# This is enough for a million books.
MAX_HEADS_BYTES = 256 * 1024 * 1024

_KEY = re.compile(r"[0-9a-fA-F]{64}")

# Signed fields contain no space or newline, so two checkpoints never have the same text.
Word = Annotated[str, Field(pattern=r"^[!-~]{1,64}$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class AuditInputError(Exception):
    """A key, checkpoint or export that cannot be read at all."""


class BookHead(Value):
    """The last event of one book's hash chain."""

    sequence: int = Field(ge=1)
    hash: Digest


class Checkpoint(Value):
    """A signed record of every book's head at one time."""

    format: Literal["counterfoil-checkpoint-1"]
    installation: Word
    signed_at: Word
    books: dict[Word, BookHead]
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            text = file.read(MAX_HEADS_BYTES)
        try:
            return cls.model_validate_json(text.decode("utf-8-sig"))
        except ValueError as error:
            raise AuditInputError(f"{path} is not a checkpoint: {first_fault(error)}.") from None

    @property
    def events(self) -> int:
        return sum(head.sequence for head in self.books.values())

    @property
    def statement(self) -> bytes:
        """The bytes that are signed. The file itself is not, because it may get reformatted."""
        heads = (
            f"{book} {self.books[book].sequence} {self.books[book].hash}"
            for book in sorted(self.books)
        )
        return "\n".join([self.format, self.installation, self.signed_at, *heads, ""]).encode()

    def is_signed_by(self, key: Ed25519PublicKey) -> bool:
        try:
            key.verify(bytes.fromhex(self.signature), self.statement)
        except InvalidSignature:
            return False
        return True


def first_fault(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return "it is not UTF-8 text"
    fault = error.errors()[0]
    return ": ".join([*map(str, fault["loc"]), fault["msg"]])


def signing_key(folder: Path) -> Ed25519PrivateKey:
    """Load or create the key. It is not derived, so it survives rotation of the other secrets."""
    path = folder / SIGNING_KEY
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(Ed25519PrivateKey.generate().private_bytes_raw().hex(), file=draft, flush=True)
            os.fsync(draft.fileno())
            # Unlike a rename, this cannot replace a key that another run has just published.
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return Ed25519PrivateKey.from_private_bytes(_key_in(path))


def public_key_text(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def read_public_key(key_or_path: str) -> Ed25519PublicKey:
    given = key_or_path.strip()
    return Ed25519PublicKey.from_public_bytes(
        bytes.fromhex(given) if _KEY.fullmatch(given) else _key_in(Path(key_or_path))
    )


def _key_in(path: Path) -> bytes:
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if _KEY.fullmatch(text := file.read(1024).strip()):
                return bytes.fromhex(text)
    raise AuditInputError(f"{path} is neither a key, 64 hexadecimal digits, nor a file with one.")


async def book_heads(databases: Sequence[Database], only: str | None = None) -> dict[str, BookHead]:
    """Read the house book first, so that the other heads cover every entry in its closes."""
    heads = {}
    for database in databases:
        async with database.own_connection() as connection:
            cursor = await connection.execute(
                "SELECT book, sequence, hash, (SELECT hash FROM event_log"
                " WHERE book_key(stream) = book_key(book) AND sequence = books.sequence LIMIT 1)"
                " FROM books WHERE book = coalesce(%s, book) ORDER BY book",
                [only],
            )
            rows = await cursor.fetchall()
        for book, sequence, recorded, stored in rows:
            if recorded != stored:
                detail = f"Event {sequence} of {book} is missing, or is not the book's head."
                raise DamagedLogError(Problem("wrong_head", detail, book, sequence))
            if for_shard_of(book, databases) is database:
                heads[book] = BookHead(sequence=sequence, hash=recorded.hex())
    return heads


async def sign_checkpoint(
    databases: Sequence[Database], installation: str, key: Ed25519PrivateKey, now: Instant
) -> Checkpoint:
    unsigned = Checkpoint(
        format="counterfoil-checkpoint-1",
        installation=installation,
        signed_at=rfc3339(now),
        books=await book_heads(databases),
        signature="0" * 128,
    )
    return unsigned.model_copy(update={"signature": key.sign(unsigned.statement).hex()})


def authenticate(
    paths: Iterable[Path], key: Ed25519PublicKey
) -> tuple[list[Checkpoint], list[Problem]]:
    """The checkpoints that this key signed, and a problem for each of the others."""
    genuine, problems = [], []
    for path in paths:
        if (checkpoint := Checkpoint.read(path)).is_signed_by(key):
            genuine.append(checkpoint)
        else:
            detail = f"{path} was changed, or was not signed with this key."
            problems.append(Problem("bad_signature", detail))
    return genuine, problems


class CheckpointVerifier:
    """Checks that a verified chain passes through the heads that the checkpoints signed."""

    def __init__(self, checkpoints: Iterable[Checkpoint], holds: Callable[[str], bool]) -> None:
        self.holds = holds
        """Whether a book is expected among the events that are checked."""
        self._due: dict[str, dict[int, list[tuple[str, str]]]] = defaultdict(dict)
        for checkpoint in checkpoints:
            for book, head in checkpoint.books.items():
                if holds(book):
                    claims = self._due[book].setdefault(head.sequence, [])
                    claims.append((head.hash, checkpoint.signed_at))
        self.confirmed: dict[str, int] = {}
        """For each book, how many events a checkpoint has confirmed."""
        self._problems: dict[str, Problem] = {}

    def see(self, row: Row) -> None:
        due = self._due.get(row.book)
        if not due or row.sequence not in due or row.book in self._problems:
            return
        for digest, signed_at in due.pop(row.sequence):
            if digest != row.hash.hex():
                first = self.confirmed.get(row.book, 0) + 1
                detail = (
                    f"{row.book} was rewritten, somewhere from event {first} to {row.sequence}, "
                    f"since it was signed at {signed_at}."
                )
                self._problems[row.book] = Problem("rewritten_book", detail, row.book, first)
                return
        self.confirmed[row.book] = row.sequence

    def problems(self, chains: ChainChecker) -> list[Problem]:
        problems = dict(self._problems)
        for book, due in self._due.items():
            if due and book not in problems and book not in chains.problems:
                end, had = chains.last.get(book, GENESIS).sequence, max(due)
                kind, what = (
                    ("truncated_book", f"ends at event {end}")
                    if end
                    else ("removed_book", "is gone")
                )
                detail = f"{book} {what}, but had {had} events when signed at {due[had][0][1]}."
                problems[book] = Problem(kind, detail, book, end + 1)
        return list(problems.values())
