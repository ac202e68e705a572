"""Enforces dual control: uses the log to check that an approver is independent of the proposer.

Two credentials are not independent if one created the other, or if they share a creator. The
command line does not count as a creator, so the credentials that it makes are independent.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from psycopg import AsyncConnection

from domain.core.decision import Command
from domain.core.refusals import RefusalError
from domain.core.values import Duration, Instant
from domain.operations.approvals import ACCOUNT, STALE_CHECK, Approval, ApproverCheck, is_credential
from domain.operations.operators import LinkUsed, account_id
from domain.payments.commands import PaymentCommand
from infra.event_store.mapper import decode
from infra.event_store.routing import for_shard_of
from infra.projector.reads import Reads
from orchestration.ports import CommandBus

_FOREVER: Instant = 2**62
_RETRIES = 3


class _Grant(NamedTuple):
    """A period during which a credential's creator could act as that credential."""

    maker: str
    made_at: Instant
    since: Instant
    until: Instant = _FOREVER


async def origins(
    house: AsyncConnection, actor: str, since: Instant = _FOREVER, until: Instant = _FOREVER
) -> set[str]:
    """The credential and all its creators, direct or not, in this period. By default, now."""
    seen: set[tuple[str, Instant, Instant]] = set()
    waiting = [(actor, since, until)]
    while waiting:
        actor, since, until = span = waiting.pop()
        if is_credential(actor) and span not in seen:
            seen.add(span)
            waiting += [
                (grant.maker, grant.made_at, grant.made_at)
                for grant in await _grants(house, actor)
                if grant.since <= until and since <= grant.until
            ]
    return {credential for credential, _, _ in seen}


async def _grants(house: AsyncConnection, actor: str) -> list[_Grant]:
    name = actor.removeprefix(ACCOUNT)
    cursor = await house.execute(
        "SELECT actor, recorded_at, topic, state FROM stream_events(ARRAY[%s]) ORDER BY version",
        [actor if name == actor else account_id(name)],
    )
    events = await cursor.fetchall()
    grants = [_Grant(maker, at, at) for maker, at, _, _ in events[:1]]
    uses = [] if name == actor else await _uses_in_trail(house, name)
    uses += [
        (used, at)
        for _, at, topic, state in events
        if type(used := decode(topic, state)) is LinkUsed
    ]
    for used, at in uses:
        if used.resets:
            grants = [grant._replace(until=min(grant.until, at)) for grant in grants]
        grants.append(_Grant(used.made_by, used.made_at, at))
    return grants


async def _uses_in_trail(house: AsyncConnection, name: str) -> list[tuple[LinkUsed, Instant]]:
    """Earlier releases recorded a link's use only as an action, which has no detail.

    The link was the latest that had been made. Setting a password with it ended all other access.
    """
    cursor = await house.execute(
        "SELECT action, actor, at, coalesce(outcome = 'done' AND why = 'To set a password.', false)"
        " FROM operator_actions WHERE subject = %s AND outcome IS DISTINCT FROM 'refused'"
        " AND (action IN ('operator.add', 'operator.link')"
        "      OR action = 'operator.use_link' AND detail IS NULL) ORDER BY sequence",
        [name],
    )
    uses, maker, made_at = [], "", 0
    for action, actor, at, set_password in await cursor.fetchall():
        if action == "operator.use_link":
            resets = set_password and not is_credential(maker)
            uses.append((LinkUsed(made_by=maker, made_at=made_at, resets=resets), at))
        else:
            maker, made_at = actor, at
    return uses


async def check_approver(
    shards: Sequence[Reads], actor: str, stream: str, topic: str
) -> ApproverCheck:
    """Compares an actor with whoever caused the stream's latest event of this topic."""
    async with for_shard_of(stream, shards).fresh() as connection:
        cursor = await connection.execute(
            "SELECT topic, actor, recorded_at FROM stream_events(ARRAY[%s]) ORDER BY version",
            [stream],
        )
        events = await cursor.fetchall()
    proposals = [(by, at) for kind, by, at in events if kind == topic]
    if not proposals:
        return ApproverCheck(len(events), None)
    proposer, proposed_at = proposals[-1]
    async with shards[0].fresh() as house:
        # From the proposal until now, since two shards' clocks need not agree on one instant.
        shared = await origins(house, proposer, proposed_at) & await origins(house, actor)
    return ApproverCheck(len(events), min(shared, default=None))


async def refuse_own_bank_details(house: Reads, actor: str, stream: str, givers: set[str]) -> None:
    """Refuse an approver who gave a batch's new bank details, unless a credential made the batch.

    A schedule or a script reviews nothing, so that approver alone would have redirected the money.
    """
    async with house.fresh() as connection:
        cursor = await connection.execute(
            "SELECT actor FROM stream_events(ARRAY[%s]) WHERE version = 1", [stream]
        )
        if any(is_credential(maker) for (maker,) in await cursor.fetchall()):
            return
        own = await origins(connection, actor)
        for giver in sorted(givers):
            if shared := own & await origins(connection, giver):
                detail = (
                    f"You gave new bank details that this batch pays to, through {min(shared)}. "
                    "Somebody else must approve it."
                )
                raise RefusalError("forbidden", "second_approver_needed", detail)


class CheckedApprovals:
    """A command bus that adds the check to every `Approval` that a credential submits."""

    def __init__(self, bus: CommandBus, shards: Sequence[Reads]) -> None:
        self._bus = bus
        self._shards = shards

    def submit(self, command: Command[Any]) -> Any:
        if isinstance(command, Approval) and is_credential(command.actor):
            return self._checked(command)
        return self._bus.submit(command)

    def submit_and_wait(self, command: PaymentCommand, max_wait: Duration) -> Any:
        return self._bus.submit_and_wait(command, max_wait)

    async def _checked(self, command: Approval[Any], retries: int = _RETRIES) -> Any:
        stream, kind = command.proposal()
        check = await check_approver(self._shards, command.actor, stream, kind.topic)
        try:
            return await self._bus.submit(replace(command, check=check))
        except RefusalError as refusal:
            if refusal.code != STALE_CHECK or not retries:
                raise
        return await self._checked(command, retries - 1)
