"""After data loss, freezes work that the old home may already have done, until it is checked.

The log may lack a provider call or an export that did happen. Continuing from it could charge or
pay out twice.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from psycopg import AsyncConnection

from domain.core.decision import Command
from domain.core.refusals import conflict
from domain.core.values import Duration, Instant
from domain.payments.commands import PaymentCommand
from domain.payments.operation_commands import RefundPayment
from domain.payouts.commands import MarkPayout
from infra.event_store.routing import for_shard_of
from infra.postgres.backups.confirmations import BANK_FILES, FOR_PAYOUTS, unconfirmed_for_payouts
from infra.postgres.database import Database
from orchestration.ports import CommandBus
from projections.keys import key_of

# A payout that looks unbatched may be at the bank, so it cannot be cancelled or withheld either.
_STOPS_A_PAYOUT = frozenset({"CancelPayout", "HoldPayouts", "RemovePayouts"})
_PAYS_OUT = frozenset({"DraftBatch", "DraftRunBatch", "ExportBatch", "StartPayRun"})


async def unchecked_loss(connection: AsyncConnection) -> tuple[Instant, Instant] | None:
    cursor = await connection.execute(
        "SELECT min(since), max(until) FROM losses WHERE checked_at IS NULL"
    )
    ((since, until),) = await cursor.fetchall()
    return None if until is None else (since, until)


async def unchecked_losses(databases: Sequence[Database]) -> list[tuple[Instant, Instant]]:
    found = []
    for database in databases:
        found.append(await database.query(unchecked_loss))
    return [loss for loss in found if loss]


async def freeze(database: Database, since: Instant, until: Instant, actor: str) -> None:
    await database.run(
        "INSERT INTO losses (until, since, actor, position) VALUES (%s, %s, %s, NULL)",
        [until, since, actor],
    )


async def thaw(database: Database, until: Instant, now: Instant, actor: str) -> None:
    await database.run(
        "UPDATE losses SET checked_at = %s, checked_by = %s"
        " WHERE checked_at IS NULL AND until <= %s",
        [now, actor, until],
    )


class InheritedWork:
    """The payments that had work waiting when the loss happened."""

    def __init__(self) -> None:
        self._known: tuple[Instant, list[str]] = (0, [])

    async def frozen(self, connection: AsyncConnection) -> Collection[str]:
        loss = await unchecked_loss(connection)
        if loss is None:
            return ()
        if self._known[0] != loss[1]:
            cursor = await connection.execute(
                "SELECT DISTINCT id FROM due_work"
                f" JOIN payments ON payment_key = {key_of('payment_id')} WHERE created_at <= %s",
                [loss[1]],
            )
            self._known = loss[1], [payment_id for (payment_id,) in await cursor.fetchall()]
        return self._known[1]


class PayoutsUnlessFrozen:
    """A command bus that refuses payout commands after a loss that has not been checked."""

    def __init__(self, bus: CommandBus, databases: Sequence[Database]) -> None:
        self._bus = bus
        self._databases = databases

    def submit(self, command: Command[Any]) -> Any:
        withholds = type(command) is MarkPayout and not command.exported
        if withholds or type(command).__name__ in _STOPS_A_PAYOUT:
            return self._unless_frozen(command, [BANK_FILES])
        if type(command).__name__ in _PAYS_OUT:
            return self._unless_frozen(command, FOR_PAYOUTS)
        return self._bus.submit(command)

    def submit_and_wait(self, command: PaymentCommand, max_wait: Duration) -> Any:
        if type(command) is RefundPayment and command.amount is None:
            return self._refund_the_rest(command, max_wait)
        return self._bus.submit_and_wait(command, max_wait)

    async def _refund_the_rest(self, command: RefundPayment, max_wait: Duration) -> Any:
        after_loss = bool(
            await unchecked_losses([for_shard_of(command.payment_id, self._databases)])
        )
        return await self._bus.submit_and_wait(replace(command, after_loss=after_loss), max_wait)

    async def _unless_frozen(self, command: Command[Any], needed: Collection[str]) -> Any:
        if await unchecked_losses(self._databases):
            detail = (
                "Payouts are frozen after a loss of data, until `counterfoil region thaw`, or "
                "`counterfoil restored release` for a restored copy."
            )
            raise conflict("frozen_after_loss", detail)
        if (await unconfirmed_for_payouts(self._databases)).intersection(needed):
            detail = "Payouts are frozen after a loss of data, until `counterfoil confirm`."
            raise conflict("frozen_after_loss", detail)
        return await self._bus.submit(command)
