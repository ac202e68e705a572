"""Operators' accounts and the trail of their actions, for the console and the command line."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from api.service import Service
from domain.actions import Action, ActionBegun, ActionEnded, BeginAction, EndAction
from domain.card_numbers import holds_card_number
from domain.operators import AddOperator, OperatorRole
from domain.refusals import RefusalError, invalid
from infra.credentials import Credentials
from infra.inbox.controls import Operator
from orchestration.books import UnavailableError

_MAX_FACT_LENGTH = 500


class RepeatedError(Exception):
    """An action with this key was begun before, so it is not done again."""

    def __init__(self, first: Action) -> None:
        super().__init__(first.id)
        self.first = first


def credentials_of(service: Service) -> Credentials:
    house = service.shards[0]
    return Credentials(house.database, house.clock, service.installation.key("console"))


def link_to(url: str, token: str) -> str:
    return f"{url.rstrip('/')}/console/welcome?token={token}"


@asynccontextmanager
async def on_record(
    service: Service,
    by: Operator,
    action: str,
    subject: str,
    *,
    detail: str | None = None,
    key: str | None = None,
) -> AsyncIterator[None]:
    """What is done within is in the trail before it begins, and begins once for each `key`."""
    facts = f"{subject} / {detail}"
    if len(facts) > _MAX_FACT_LENGTH or not facts.isprintable() or holds_card_number(facts):
        why = "A field is too long, is not plain text, or holds a card number."
        raise invalid("invalid_request", why)
    ticket = secrets.token_hex(8)
    begun = ActionBegun(action=action, subject=subject, why=by.why, detail=detail, ticket=ticket)
    first = await service.books.submit(BeginAction(actor=by.actor, key=key or ticket, begun=begun))
    if first.begun.ticket != ticket:
        raise RepeatedError(first)

    async def end(ended: ActionEnded) -> None:
        # The caller must still learn what happened. The trail then says that it does not know.
        with suppress(UnavailableError):
            await service.books.submit(EndAction(actor=by.actor, action_id=first.id, ended=ended))

    try:
        yield
    except RefusalError as refusal:
        await end(ActionEnded(outcome="refused", code=refusal.code))
        raise
    await end(ActionEnded(outcome="done"))


async def add_operator(service: Service, actor: str, name: str, role: OperatorRole) -> str:
    """Returns the token of the first sign-in link."""
    credentials = credentials_of(service)
    if await credentials.account(name):
        # Otherwise a slip of the name would hand out a link to somebody else's account.
        raise RefusalError("conflict", "operator_exists", f"{name} has an account already.")
    await service.books.submit(AddOperator(actor=actor, name=name, role=role))
    return await credentials.make_link(name)
