"""Stops the installation that a copy was restored from, and takes over its later events."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from domain.core.decision import Command
from domain.core.events import Event
from domain.core.ids import book_of
from domain.core.refusals import RefusalError
from domain.merchants.keys import IssueKey, KeyIssued, KeyRevoked, RevokeKey
from domain.operations.operators import (
    Account,
    AddOperator,
    ChangeOperator,
    OperatorAdded,
    OperatorChanged,
)
from domain.payouts.beneficiaries import BeneficiaryChanged, ChangeBeneficiary
from domain.routing.platform import ProviderModeSet, SetProviderMode
from domain.settlement.files import FileReceived, ImportedFile
from infra.clock import system_clock
from infra.event_store.databases import open_databases
from infra.event_store.folding import folded
from infra.event_store.mapper import decode
from infra.postgres.backups import holding
from infra.postgres.backups.catching_up import catch_up
from infra.postgres.backups.dumps import ProgressCallback
from infra.postgres.backups.holding import Restoration
from infra.postgres.cluster.errors import ClusterError
from infra.postgres.database import Database
from infra.regions.shard_state import read_shard_state
from infra.settings.base import SettingsError
from infra.settings.installation import Installation, write_privately
from orchestration.ports import CommandBus, UnavailableError

# These decisions are not repeated automatically. The operator is asked to review them.
_DECISIONS = (
    "case.remedy_proposed.",
    "payment.operator_acted.",
    "payout.marked.",
    "period.closed.",
)


async def take_over(
    copy: Installation,
    databases: Sequence[Database],
    held: Restoration,
    folder: Path,
    actor: str,
    progress: ProgressCallback,
) -> list[str]:
    """Returns what is wrong with the original's log, if the copy could not get all of it."""
    original = _load(copy, folder)
    _require_same_shape(copy, original)
    async with open_databases(original) as originals:
        for database in originals:
            await _require_to_be_the_original(database, held, folder)
        _take_secret(copy, original)
        await holding.supersede(originals, held.copy, system_clock(), actor)
        marks = [
            max(filter(None, (ours.read(), theirs.read())), default=None)
            for ours, theirs in zip(copy.high_water, original.high_water, strict=True)
        ]
        tails = await catch_up(databases, originals, marks, actor, system_clock(), progress)
    return [f"In shard {n}, {tail.problem}." for n, tail in enumerate(tails) if tail.problem]


def _load(copy: Installation, folder: Path) -> Installation:
    original = Installation.load(folder)
    if original.settings.installation != copy.settings.installation:
        raise SettingsError(f"{folder} is another installation, not this copy's original.")
    return original


def _require_same_shape(copy: Installation, original: Installation) -> None:
    ours, theirs = copy.settings, original.settings
    if (count := theirs.database.shard_count) != ours.database.shard_count:
        raise SettingsError(
            f"The original has {count} shards. Give this copy as many under "
            "[[database.more_shards]], and run `counterfoil restored hold` and then this again."
        )
    if added := sorted(theirs.providers.keys() - ours.providers.keys()):
        raise SettingsError(
            f"The original has providers that this copy lacks: {', '.join(added)}. Copy their "
            "settings and secrets from it, and run this again."
        )


async def _require_to_be_the_original(database: Database, held: Restoration, folder: Path) -> None:
    theirs = await holding.restoration_of([database])
    if theirs and theirs.state == "held" and theirs.copy == held.copy:
        raise SettingsError(f"{folder} leads to this copy's own database.")
    if theirs and theirs.state == "superseded":
        if theirs.copy != held.copy:
            raise SettingsError(
                f"Another copy has taken the place of {folder}. That one is now the original."
            )
    elif (await read_shard_state(database)).role not in ("alone", "home"):
        raise SettingsError(f"{folder} is not the home region. Give the home's folder.")


def _take_secret(copy: Installation, original: Installation) -> None:
    """What the original sealed after a rotation opens only with its present secret."""
    secret = original.settings.secret.read(original.folder)
    if secret == copy.settings.secret.read(copy.folder):
        return
    if copy.settings.secret.file is None:
        raise SettingsError(
            f"The original's secret has changed. Put it in ${copy.settings.secret.env} here too."
        )
    if not set(secret.split()) & set(copy.settings.secret.read(copy.folder).split()):
        raise SettingsError(
            f"The secret in {original.folder} has nothing in common with the backup's. If it was "
            f"rotated, copy it to {copy.folder / copy.settings.secret.file}. If not, put it right."
        )
    write_privately(copy.folder / copy.settings.secret.file, secret + "\n")


async def is_reachable(copy: Installation, folder: Path) -> bool:
    """Whether the folder still leads to a ledger that could be served. It changes nothing."""
    try:
        original = _load(copy, folder)
        settings = original.settings.database
        if settings.url is None and not (folder / "postgres").exists():
            return False
        with original.database() as conninfo:
            async with Database(conninfo, settings.schema_name).own_connection() as connection:
                cursor = await connection.execute("SELECT WHERE to_regclass('events') IS NOT NULL")
                return bool(cursor.rowcount) and not await holding.restoration_in(connection)
    except (SettingsError, UnavailableError, ClusterError):
        return False


async def repeat_own_changes(bus: CommandBus, databases: Sequence[Database]) -> list[str]:
    """Repeats what operators did on the held copy, whose events the original's have replaced.

    Returns instructions for whatever only a person can repeat.
    """
    left: list[str] = []
    for database in databases:
        async with database.pooled(None) as connection:
            cursor = await connection.execute(
                "SELECT number, stream, topic, actor, state FROM held_events WHERE NOT reviewed"
                " ORDER BY number"
            )
            decisions: Counter[str] = Counter()
            for _, stream, topic, actor, state in await cursor.fetchall():
                event = decode(topic, state)
                account = None
                if type(event) is OperatorChanged:
                    account = await folded(connection, stream, Account)
                if command := _command_repeating(stream, event, actor, account):
                    with suppress(RefusalError):
                        await bus.submit(command)
                elif type(event) is FileReceived:
                    if not await folded(connection, stream, ImportedFile):
                        left.append(f"Reconcile {event.name} of {event.provider} again.")
                elif topic.startswith(_DECISIONS):
                    decisions[topic] += 1
            left += [
                f"Review {n} {kind} in the table held_events." for kind, n in decisions.items()
            ]
    return left


async def forget_own_changes(databases: Sequence[Database]) -> None:
    for database in databases:
        async with database.pooled(None) as connection:
            await connection.execute("UPDATE held_events SET reviewed = true WHERE NOT reviewed")


def _command_repeating(
    stream: str, event: Event, actor: str, account: Account | None
) -> Command[Any] | None:
    book = book_of(stream)
    match event:
        case KeyIssued(role=role, digest=digest, label=label):
            return IssueKey(actor=actor, book=book, role=role, digest=digest, label=label)
        case KeyRevoked():
            return RevokeKey(actor=actor, key_id=stream)
        case OperatorAdded():
            return AddOperator(actor=actor, name=event.name, role=event.role)
        # A change of role must not enable somebody whom the original has disabled.
        case OperatorChanged(enabled=True) if account:
            return ChangeOperator(actor=actor, name=account.name, role=event.role)
        case OperatorChanged() if account:
            return ChangeOperator(actor=actor, name=account.name, enabled=False)
        case ProviderModeSet(provider=provider, mode=mode, why=why):
            return SetProviderMode(actor=actor, provider=provider, mode=mode, why=why)
        case BeneficiaryChanged(currency=currency, digest=digest, by=by):
            return ChangeBeneficiary(
                actor=actor, book=book, currency=currency, digest=digest, by=by
            )
    return None
