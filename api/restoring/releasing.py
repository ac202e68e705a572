"""Letting a restored copy serve: first its original is stopped, then it is checked."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import Any

from api.restoring.checking import OVERLAP, Check
from api.restoring.original import Remains, Testimony, read_remains
from api.service import Service, open_databases
from api.thawing import recall_payouts
from domain.refusals import conflict
from domain.values import SECOND, Instant, rfc3339
from infra.backups import holding
from infra.backups.dumps import Tell
from infra.backups.holding import Restoration
from infra.cluster import ClusterError
from infra.database import Database
from infra.installation import Installation
from infra.regions.freeze import unchecked_losses
from infra.settings.base import SettingsError
from orchestration.books import UnavailableError
from reconciliation.lost_payouts import read_bank_files


def _databases(service: Service) -> list[Database]:
    return [shard.database for shard in service.shards]


async def _held(service: Service) -> Restoration:
    found = await holding.restoration_of(_databases(service))
    if found is None:
        raise conflict("not_held", "This is not a restored copy that is held.")
    if found.state == "superseded":
        raise conflict("superseded", holding.WHY_NOT_SERVED[found.state])
    return found


async def check(service: Service, tell: Tell) -> dict[str, Any]:
    """It may be run any number of times, and while the original still serves."""
    await _held(service)
    since, _ = await _window(service)
    checking = await _checked(service, since, [], tell)
    return _document(service, since, checking)


async def release(
    service: Service,
    original: Path | None,
    bank_files: Path | None,
    actor: str,
    tell: Tell,
    *,
    accept_loss: bool,
) -> dict[str, Any]:
    """Without `original`, the operator says that it is gone."""
    held, databases = await _held(service), _databases(service)
    since, held_at = await _window(service)
    remains = Remains(read_bank_files(bank_files) if bank_files else [], [])
    awaited = []
    if original:
        remains = await _supersede(service, original, held, since, actor)
    elif held.origin and await _is_there(service, Path(held.origin)):
        detail = f"The original is not gone: its database answers. Give --original {held.origin}"
        raise conflict("original_is_there", detail)
    else:
        awaited = await _without_a_file(service, held_at)
    stopped_at = service.clock() if original or not held.stopped_at else held.stopped_at
    await holding.note_original_stopped(databases, stopped_at)

    # No byte of a send leaves after its time-out.
    longest = max((terms.timeout for terms in service.policy.providers.values()), default=0)
    while (left := (stopped_at + longest - service.clock()) / SECOND) > 0:
        tell(f"Waiting {left:.0f} s for the original's last calls to end")
        await asyncio.sleep(min(left, 1))
    checking = await _checked(service, since, remains.testimonies, tell)
    batches, unexplained = await recall_payouts(service, actor, remains.batches)
    checking.checked.unexplained += unexplained
    if released := accept_loss or not (checking.checked.unexplained or awaited):
        await checking.take_in_surpluses()
        await holding.release(databases, held.copy, service.clock(), actor)
    found = _document(service, since, checking)
    return {"released": released, **found, "batches": batches, "files_awaited": awaited}


async def _window(service: Service) -> tuple[Instant, Instant]:
    losses = await unchecked_losses(_databases(service))
    return min(loss[0] for loss in losses), max(loss[1] for loss in losses)


async def _checked(service: Service, since: Instant, told: list[Testimony], tell: Tell) -> Check:
    checking = Check(service)
    await checking.run(
        since, told, lambda done, total: tell(f"Checking the providers: {done:,} of {total:,}")
    )
    return checking


def _unlisted(service: Service) -> list[str]:
    return [name for name, provider in service.providers.items() if not provider.has_lookup]


def _document(service: Service, since: Instant, checking: Check) -> dict[str, Any]:
    found = asdict(checking.checked)
    return {"since": rfc3339(since), **found, "cannot_be_listed": _unlisted(service)}


async def _without_a_file(service: Service, held_at: Instant) -> list[str]:
    """The providers of whose part in the loss the copy has been told nothing at all."""
    async with service.reads.fresh() as connection:
        cursor = await connection.execute(
            "SELECT DISTINCT provider FROM settlement_files WHERE received_at >= %s", [held_at]
        )
        heard_from = {provider for (provider,) in await cursor.fetchall()}
    return [name for name in _unlisted(service) if name not in heard_from]


def _load_original(service: Service, folder: Path) -> Installation:
    original = Installation.load(folder)
    if original.settings.installation != service.settings.installation:
        raise SettingsError(f"{folder} is another installation, not this copy's original.")
    return original


async def _supersede(
    service: Service, folder: Path, held: Restoration, since: Instant, actor: str
) -> Remains:
    async with open_databases(_load_original(service, folder)) as databases:
        for database in databases:
            theirs = await holding.restoration_of([database])
            if theirs and theirs.state == "held" and theirs.copy == held.copy:
                raise SettingsError(f"{folder} leads to this copy's own database.")
            if theirs and theirs.state == "superseded" and theirs.copy != held.copy:
                raise SettingsError(
                    f"Another copy has taken the place of {folder}. That one is now the original."
                )
        await holding.supersede(databases, held.copy, service.clock(), actor)
        return await read_remains(databases, since - OVERLAP, _unlisted(service))


async def _is_there(service: Service, folder: Path) -> bool:
    """Whether the folder still leads to a ledger that could be served. It changes nothing."""
    try:
        original = _load_original(service, folder)
        settings = original.settings.database
        if settings.url is None and not (folder / "postgres").exists():
            return False
        with original.database() as conninfo:
            async with Database(conninfo, settings.schema_name).own_connection() as connection:
                cursor = await connection.execute("SELECT WHERE to_regclass('events') IS NOT NULL")
                return bool(cursor.rowcount) and not await holding.restoration_in(connection)
    except (SettingsError, UnavailableError, ClusterError):
        return False
