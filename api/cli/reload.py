"""`counterfoil reload`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

import typer

from api.cli.commands import add_commands
from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, print_result, service_in
from infra.postgres import serving_processes
from infra.postgres.database import Database
from infra.postgres.serving_processes import ServingProcess
from infra.regions.new_shards import ServingRegion, serving_here, serving_there
from infra.regions.peer import Peer
from infra.regions.shard_state import read_shard_state
from infra.settings.base import SettingsError
from infra.settings.changes import Change, refusal_of
from infra.settings.installation import Installation
from operations.served_settings import differences, require_no_work, settings_of, unserved_changes
from orchestration.ports import UnavailableError

_POLL_SECONDS = 0.1
_UNCHANGED = "Nothing was reloaded, and the old settings stay in force."
_NOT_SERVED = (
    "No process is serving the database that the file names, so it counts from the next start. "
    "`database.url` and `database.schema_name` cannot change while serving."
)

Result = dict[str, Any]


def register(app: typer.Typer) -> None:
    add_commands(app, reload)


async def reload(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show and check the changes, but make none.")
    ] = False,
    wait_seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to wait for the processes.")
    ] = 60,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Have every serving process take new providers, routing and shards from its settings file.

    Exits with 1 if one has not taken them, and with 2 if they are refused.
    """
    try:
        file = Installation.load(folder)
        file.connect_providers()
    except SettingsError as error:
        raise SettingsError(f"{error}\n{_UNCHANGED}") from None
    async with _first_shard(file) as house:
        processes = await serving_processes.listed(house)
        found = unserved_changes(processes, file)
        if found and not as_json:
            print("Changes:", *(f"  {each}" for each in found), sep="\n", flush=True)
        await _check(file, processes, found)
        results: list[Result] = []
        if processes and not dry_run:
            give_up_at = asyncio.get_running_loop().time() + wait_seconds
            results = await _reload_all(file, house, give_up_at)

    ok = bool(processes) and all(each["ok"] for each in results)
    lines = [f"{each['name']}: {each['why'] or 'serves these settings.'}" for each in results]
    if not processes:
        lines.append(_NOT_SERVED)
    elif not found:
        lines.insert(0, "The file is what this region was already serving.")
    if processes and dry_run:
        lines.append("Nothing was reloaded.")
    elif results:
        lines.append("Every process took them." if ok else "Not every process took them.")
    document = {"ok": ok, "changes": [each._asdict() for each in found], "processes": results}
    print_result(document, "\n".join(lines), as_json=as_json)
    raise typer.Exit(0 if ok else 1)


@asynccontextmanager
async def _first_shard(file: Installation) -> AsyncIterator[Database]:
    """It migrates nothing, so that a mistake in the file makes no new schema."""
    with file.database() as conninfo:
        async with Database(conninfo, file.settings.database.schema_of(0)) as house:
            yield house


async def _check(file: Installation, processes: list[ServingProcess], found: list[Change]) -> None:
    """Each process checks this too. Here it keeps some from taking what others would refuse."""
    removed = {name for each in processes for name in settings_of(each).providers}
    removed -= file.settings.providers.keys()
    try:
        if refusal := refusal_of(found):
            raise SettingsError(refusal)
        if removed:
            async with service_in(file.folder) as service:
                await require_no_work(service.shards, removed)
    except SettingsError as error:
        raise SettingsError(f"{error}\n{_UNCHANGED}") from None


async def _reload_all(file: Installation, house: Database, give_up_at: float) -> list[Result]:
    await serving_processes.ask_to_reload(house)
    results = await _wait(partial(serving_here, house), file, give_up_at, at_the_standby=False)
    is_home = file.settings.region.is_paired and (await read_shard_state(house)).role == "home"
    if not (is_home and all(each["ok"] for each in results)):
        return results
    peer = Peer(file)
    try:
        await peer.call("reload")
        there = await _wait(partial(serving_there, peer), file, give_up_at, at_the_standby=True)
    except UnavailableError as error:
        there = [_result("The standby", f"{error} It follows the home when it is back.")]
    finally:
        await peer.close()
    return results + there


async def _wait(
    look: Callable[[], Awaitable[ServingRegion]],
    file: Installation,
    give_up_at: float,
    *,
    at_the_standby: bool,
) -> list[Result]:
    count, where = file.settings.database.shard_count, " of the standby" * at_the_standby
    while True:
        region = await look()
        verdicts = [_verdict(each, file, at_the_standby) for each in region.processes]
        results = [
            _result(f"P{each.name[1:]}{where}", why)
            for each, (why, _) in zip(region.processes, verdicts, strict=True)
        ] or [_result(f"The processes{where}", "They have all ended.")]
        is_final = all(is_final for _, is_final in verdicts)
        if region.registered_shards < count:
            results.append(_result(f"Shard {count - 1}{where}", "It cannot be used yet."))
            is_final &= any(each.shards < count for each in region.processes if each.answers)
        if is_final or not region.processes or asyncio.get_running_loop().time() > give_up_at:
            return results
        await asyncio.sleep(_POLL_SECONDS)


def _verdict(
    process: ServingProcess, file: Installation, at_the_standby: bool
) -> tuple[str | None, bool]:
    """Why the process does not serve the file, if it does not, and whether to stop waiting."""
    if not process.answers:
        return "It does not answer. It reloads if it comes back.", True
    if process.is_reloading:
        return "It has not finished reloading.", False
    if process.refusal:
        return f"It keeps its old settings. {process.refusal}", True
    # A standby may have keys of its own.
    compared = process._replace(digests={}) if at_the_standby else process
    if not (names := ", ".join(each.setting for each in differences(compared, file))):
        return None, True
    if at_the_standby:
        return f"It has not yet taken {names} from the home.", False
    return f"Its own file differs in {names}. Update that, and reload again.", True


def _result(name: str, why: str | None) -> Result:
    return {"name": name, "ok": why is None, "why": why}
