"""The named people who may use the console. Their passwords and sessions are beside the log."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.approvals import ACCOUNT
from domain.decision import Command, Decision
from domain.events import Change, Opening
from domain.ids import HOUSE, derive_id
from domain.refusals import conflict, invalid, not_found

OperatorRole = Literal["viewer", "operator", "finance", "admin"]

_NAME = re.compile(r"[a-z][a-z0-9._-]{1,39}")


class Account(NamedTuple):
    name: str
    role: OperatorRole
    enabled: bool = True
    generation: int = 0
    """How often it was disabled. A password, link or session holds for one generation only."""

    @property
    def actor(self) -> str:
        return ACCOUNT + self.name


class OperatorAdded(Opening[Account]):
    topic = "operator.added.v1"

    name: str
    role: OperatorRole

    def open(self, stream: str) -> Account:
        return Account(self.name, self.role)


class OperatorChanged(Change[Account]):
    topic = "operator.changed.v1"

    role: OperatorRole
    enabled: bool

    def apply(self, account: Account) -> Account:
        generation = account.generation + (account.enabled and not self.enabled)
        return Account(account.name, self.role, self.enabled, generation)


def account_id(name: str) -> str:
    return derive_id("opr", HOUSE, name)


@dataclass(frozen=True, kw_only=True)
class AddOperator(Command[Account]):
    name: str
    role: OperatorRole

    def streams(self) -> tuple[str]:
        return (account_id(self.name),)

    def decide(self, decision: Decision) -> Account:
        if not _NAME.fullmatch(self.name):
            detail = "A name is 2 to 40 of a-z, 0-9, `.`, `_` and `-`, and begins with a letter."
            raise invalid("invalid_request", detail, "name")
        account = decision.find(account_id(self.name), Account)
        if account is None:
            added = OperatorAdded(name=self.name, role=self.role)
            return decision.open(account_id(self.name), added)
        if account != Account(self.name, self.role):
            raise conflict("operator_exists", f"There is an operator named {self.name} already.")
        return account


@dataclass(frozen=True, kw_only=True)
class ChangeOperator(Command[Account]):
    """What is left out stays as it is."""

    name: str
    role: OperatorRole | None = None
    enabled: bool | None = None

    def streams(self) -> tuple[str]:
        return (account_id(self.name),)

    def decide(self, decision: Decision) -> Account:
        account = decision.find(account_id(self.name), Account)
        if account is None:
            raise not_found("operator")
        if self.actor == account.actor:
            raise conflict("own_account", "Somebody else must change your own account.")
        change = OperatorChanged(
            role=self.role or account.role,
            enabled=account.enabled if self.enabled is None else self.enabled,
        )
        if change.apply(account) == account:
            return account
        return decision.record(account_id(self.name), change)
