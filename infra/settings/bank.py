"""`[bank]`: how statements are matched, and the rules that book what recurs."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from infra.settings.base import Section

Words = Annotated[str, Field(pattern=r"\w", max_length=200)]


class BankRule(Section):
    """It books an entry that matches nothing in the cash book, and meets all of its conditions."""

    account: str
    direction: Literal["debit", "credit"] | None = None
    code: Words | None = None
    """The beginning of the entry's transaction code, or of the bank's own."""
    text: Words | None = None
    counterparty: Words | None = None
    """A part of its name or account."""
    bank_account: str | None = None
    max_amount: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _is_selective(self) -> Self:
        if not (self.code or self.text or self.counterparty):
            raise ValueError("give a code, text or counterparty, or it would book every entry")
        return self


class BankSettings(Section):
    rules: dict[str, BankRule] = {}
    senders: dict[str, tuple[Words, ...]] = {}
    """By provider: what else its payouts are called on a statement."""
    match_within_days: int = Field(default=10, ge=0, le=366)
    arrives_within_days: int = Field(default=5, ge=0, le=366)
