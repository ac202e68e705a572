"""One request to the console, as a page or an action sees it."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeVar
from urllib.parse import urlencode

from fastapi import Request
from psycopg import AsyncConnection
from starlette.datastructures import FormData, UploadFile

from domain.core.events import Event
from domain.core.ids import book_of
from domain.core.money import EXPONENTS, MAX_AMOUNT, major_units
from domain.core.refusals import RefusalError, invalid
from domain.operations.operators import Account
from infra.inbox.controls import Operator
from infra.security.approvals import check_approver
from projections import console_queries
from projections.paging import PageRequest
from service.parts import Service

Item = TypeVar("Item")
Word = TypeVar("Word", bound=str)

PAGE_SIZE = 25
HOME = "/console"
SIGN_OUT = f"{HOME}/sign-out"

_OWN_PAGE = re.compile(r"/console(/[\w:-][\w.:-]*)*(\?[\w.~%&=+-]*)?", re.ASCII)
_DECIMAL = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,6})?")


@dataclass
class ConsoleRequest:
    """A request with its session, the signed-in account, and checked access to its fields."""

    http: Request
    service: Service
    secret: str
    """The cookie's value: a session's token or, before signing in, just a random one."""
    account: Account | None = None
    params: dict[str, str] = field(default_factory=dict)
    form: FormData = field(default_factory=FormData)
    is_preview: bool = False
    """The form asks only what its action would do."""
    is_accounted_for: bool = False
    """Whether the audit trail has this action already. A preview needs no record."""

    @property
    def me(self) -> Account:
        if self.account is None:
            raise RefusalError("forbidden", "signed_out", "Your session has ended. Sign in again.")
        return self.account

    @property
    def by(self) -> Operator:
        # A dialog shows its preview before the reason has been typed.
        return Operator(self.me.actor, self.line("why") or "Preview" * self.is_preview)

    @property
    def address(self) -> str:
        return self.http.client.host if self.http.client else ""

    def raw(self, name: str) -> str:
        """Return a form field, or a query parameter for a GET. For a file, return its name."""
        fields = self.form if self.http.method == "POST" else self.http.query_params
        value = fields.get(name, "")
        return (value.filename or "") if isinstance(value, UploadFile) else value

    def line(self, name: str) -> str:
        return " ".join(self._plain(name).split())

    def text(self, name: str) -> str:
        return self._plain(name).strip()

    def _plain(self, name: str) -> str:
        if "\0" in (value := self.raw(name)):
            raise invalid("invalid_request", f"{name}: must be plain text", name)
        return value

    def choice(self, name: str, words: Collection[Word], default: Word | None = None) -> Word:
        given = self.line(name) or default
        for word in words:
            if word == given:
                return word
        raise invalid("invalid_request", f"{name}: must be one of {', '.join(words)}", name)

    def amount(self, name: str, currency: str, part: str = "") -> int | None:
        """Convert a field's "12.50", or that `part` of it, to minor units.

        Commas are refused, because their meaning varies.
        """
        if not (text := part or self.line(name)):
            return None
        if _DECIMAL.fullmatch(text) and currency in EXPONENTS:
            minor = Decimal(text).scaleb(EXPONENTS[currency])
            if minor == int(minor) and abs(minor) <= MAX_AMOUNT:
                return int(minor)
        example = f", such as {major_units(1250, currency)}" if currency in EXPONENTS else ""
        detail = f"{name}: must be an amount of {currency} with no commas{example}"
        raise invalid("invalid_request", detail, name)

    def page(self, name: str = "cursor", size: int = PAGE_SIZE) -> PageRequest:
        return PageRequest(size, self.line(name) or None)

    def back(self) -> str:
        """Return the page that the form asks to go back to, if it is a console page."""
        wanted = self.raw("back")
        return wanted if _OWN_PAGE.fullmatch(wanted) else HOME

    def here(self, **changes: str | None) -> str:
        """This page's address, with its query changed."""
        query = {k: v for k, v in (dict(self.http.query_params) | changes).items() if v}
        return "?".join(filter(None, (self.http.scope["path"], urlencode(query))))

    async def everywhere(
        self, query: Callable[[AsyncConnection], Awaitable[Iterable[Item]]]
    ) -> list[Item]:
        found: list[Item] = []
        for shard in self.service.shards:
            async with shard.reads.fresh() as connection:
                found += await query(connection)
        return found

    async def require_second_approver(self, stream: str, proposal: type[Event]) -> None:
        """Refuse in a preview whom the approval itself would refuse."""
        shards = [shard.reads for shard in self.service.shards]
        (await check_approver(shards, self.me.actor, stream, proposal.topic)).require_independent()

    async def merchant_names(self, ids: Iterable[str]) -> dict[str, Any]:
        """Map the book of each id to its merchant's name."""
        books = set(map(book_of, ids))
        names = {book: book for book in books}
        for number in {self.service.at(book).number for book in books}:
            async with self.service.shards[number].database.pooled() as connection:
                rows = await console_queries.merchant_names(connection, books)
            rows = await self.service.texts.reveal(rows)
            names |= {row["id"]: row["name"] or row["id"] for row in rows}
        return names
