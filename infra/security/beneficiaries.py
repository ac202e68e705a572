"""Merchants' bank details: checked, sealed, and kept outside the log."""

import hmac
import re
from collections.abc import Collection
from typing import Annotated, Literal, Self

import orjson
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from domain.core.refusals import conflict
from infra import bank_numbers
from infra.event_store.shard import Shard
from infra.postgres.database import Database
from infra.security.keyring import KeyringSealer
from infra.settings.installation import Installation


def _holder(name: str) -> str:
    # The bank reads the file as it is, so a name cannot be escaped to keep it from being a formula.
    tidy = " ".join(name.split())
    if not tidy[:1].isalnum() or not tidy.isprintable() or re.search(r"[;,]\W*[=+@-]", tidy):
        raise ValueError(
            "must be printable, begin with a letter or digit, "
            "and have none of = + - @ after a comma or semicolon"
        )
    return tidy


class BankDetails(BaseModel):
    """An `iban`, or an `account_number` with a `routing_number`, `sort_code` or `bic`."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", hide_input_in_errors=True)

    name: Annotated[str, Field(max_length=70), AfterValidator(_holder)]
    iban: bank_numbers.Iban | None = None
    bic: bank_numbers.Bic | None = None
    account_number: bank_numbers.AccountNumber | None = None
    routing_number: bank_numbers.RoutingNumber | None = None
    sort_code: bank_numbers.SortCode | None = None
    account_type: Literal["checking", "savings"] | None = None
    holder_type: Literal["company", "individual"] | None = None
    street: bank_numbers.Line | None = None
    postcode: bank_numbers.Postcode | None = None
    town: bank_numbers.Town | None = None
    country: bank_numbers.Country | None = None

    @model_validator(mode="after")
    def _names_one_account(self) -> Self:
        domestic = [code for code in (self.routing_number, self.sort_code) if code]
        if self.iban:
            if self.account_number or domestic:
                raise ValueError("an iban goes with a bic at most")
        elif not self.account_number or len(domestic) > 1 or not (domestic or self.bic):
            raise ValueError(
                "give an iban, or an account_number with a routing_number, sort_code or bic"
            )
        rest = self.street or self.postcode
        bank_numbers.check_address(town=self.town, country=self.country, rest=rest)
        return self

    @property
    def only_currency(self) -> str | None:
        """A routing number or a sort code belongs to a clearing system with one currency."""
        return "USD" if self.routing_number else "GBP" if self.sort_code else None

    @property
    def ends_in(self) -> str:
        return (self.iban or self.account_number or "")[-4:]

    def __repr__(self) -> str:
        return "BankDetails(...)"

    __str__ = __repr__


class BeneficiaryStore:
    """One shard's sealed bank details. The log refers to them only by digest."""

    def __init__(self, database: Database, shard: Shard, installation: Installation) -> None:
        self._database = database
        self._shard = shard
        self._sealer = KeyringSealer(installation.keyring, "beneficiaries")
        self._hashing_key = installation.key("beneficiary hashes")

    def digest(self, text: str) -> str:
        """The hash is keyed, because a plain hash of an account number could be brute-forced."""
        return hmac.digest(self._hashing_key, text.encode(), "sha256").hex()

    async def keep(self, book: str, details: BankDetails) -> str:
        """Returns the digest. The row means nothing until an event names it."""
        text = details.model_dump_json(exclude_none=True)
        digest = self.digest(book + text)
        await self._database.run(
            "INSERT INTO beneficiaries VALUES (%s, %s, %s)"
            " ON CONFLICT (book, digest) DO UPDATE SET sealed = excluded.sealed",
            [book, digest, self._sealer.seal(text)],
        )
        # Otherwise the event could survive the loss of this region while the row did not.
        await self._shard.replicate_tables()
        return digest

    async def find(self, wanted: Collection[tuple[str, str]]) -> dict[tuple[str, str], BankDetails]:
        """By book and digest. A row that was erased, altered or swapped is not found."""
        rows = await self._database.fetch_all(
            "SELECT book, digest, sealed FROM beneficiaries"
            " WHERE (book, digest) IN (SELECT * FROM unnest(%s::text[], %s::text[]))",
            [[book for book, _ in wanted], [digest for _, digest in wanted]],
        )
        found = {}
        for book, digest, sealed in rows:
            try:
                text = self._sealer.unseal(sealed)
            except ValueError:
                continue
            if hmac.compare_digest(self.digest(book + text), digest):
                # It is not validated again, so that a stricter rule cannot change an old payout
                # file.
                found[book, digest] = BankDetails.model_construct(**orjson.loads(text))
        return found

    async def all_of(
        self, wanted: Collection[tuple[str, str]]
    ) -> dict[tuple[str, str], BankDetails]:
        found = await self.find(wanted)
        if missing := sorted({book for book, digest in wanted if (book, digest) not in found}):
            raise conflict(
                "beneficiary_unreadable",
                f"The bank details of {', '.join(missing[:10])} are erased or altered. Give the "
                "same details again, or mark those payouts failed.",
            )
        return found
