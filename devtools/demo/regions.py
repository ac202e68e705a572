"""Two regions, a witness, Kafka and the sandbox on one machine, for trying a failover by hand."""

import asyncio
import json
import os
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from api.http.server import listen, url_of
from devtools.demo.stage import PYTHON, DemoError, Document, child
from infra.postgres.cluster.users import private_cluster
from infra.regions.paired_shard import PairedShard
from infra.regions.pairing import pair
from infra.regions.shard_state import read_shard_state
from infra.settings.base import SettingsError
from infra.settings.installation import SETTINGS_FILE, Installation, keep_secret
from orchestration.ports import UnavailableError
from service.install import install
from service.wiring import paired_shards_in

_TIMEOUT_SECONDS = 90
_STOP_SECONDS = 15


@asynccontextmanager
async def run_regions(folder: Path | None, port: int) -> AsyncIterator[Document]:
    """Run both regions. Neither is ever restarted, so that the user can try killing one."""
    async with AsyncExitStack() as stack:
        root = folder or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="counterfoil-"))
        )
        folders = {name: root.absolute() / name for name in ("home", "standby", "witness")}
        if used := [path for path in folders.values() if path.exists()]:
            raise SettingsError(f"{used[0]} exists. The demo needs a folder that it has not used.")
        home, standby = folders["home"], folders["standby"]
        for each in folders.values():
            each.mkdir(mode=0o700, parents=True)
        # This process owns the clusters, so that PostgreSQL stops even if its region is killed.
        with ThreadPoolExecutor() as threads:
            clusters = [private_cluster(each / "postgres") for each in folders.values()]
            *_, witness = threads.map(stack.enter_context, clusters)
        servers = await stack.enter_async_context(_kafka())
        sandbox_url = (await stack.enter_async_context(child("devtools.sandbox", "--port", "0")))[
            "url"
        ]
        admin_key = await install(
            home, actor="demo", sandbox_url=sandbox_url, database_url=None, schema="counterfoil"
        )
        shutil.copy2(home / SETTINGS_FILE, standby)
        shutil.copytree(home / "secrets", standby / "secrets")
        with listen("127.0.0.1", port) as first, listen("127.0.0.1", 0) as second:
            urls = {home: url_of(first), standby: url_of(second)}
        for name, own, other in (("first", home, standby), ("second", standby, home)):
            with Installation.load(own).edit() as document:
                place = keep_secret(own, "witness_url", witness)
                document["region"] = {"name": name, "peer_url": urls[other], "witness": place}
                document["kafka"] = {"servers": servers}

        async with paired_shards_in(home) as shards:
            await pair(shards)
            regions = {
                each: await stack.enter_async_context(_region(each, url))
                for each, url in urls.items()
            }
            await _until_protected(shards, regions)
        described = {
            each.name: {"dir": str(each), "url": urls[each], "pid": process.pid}
            for each, process in regions.items()
        }
        yield {"sandbox_url": sandbox_url, "admin_key": admin_key, **described}


@asynccontextmanager
async def _kafka() -> AsyncIterator[list[str]]:
    """Start a Kafka broker, which serves until its standard input closes."""
    process = await asyncio.create_subprocess_exec(
        *PYTHON, "infra.kafka.local", stdin=PIPE, stdout=PIPE, start_new_session=True
    )
    try:
        ready = await process.stdout.readline() if process.stdout else b""
        if not ready:
            raise DemoError("Kafka did not start.")
        yield json.loads(ready)["servers"]
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@asynccontextmanager
async def _region(folder: Path, url: str) -> AsyncIterator[asyncio.subprocess.Process]:
    with (folder / "serve.log").open("wb") as log:
        process = await asyncio.create_subprocess_exec(
            *(*PYTHON, "api.cli", "serve", "--dir", folder, "--port", url.rpartition(":")[2]),
            stdin=DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        for each in (signal.SIGTERM, signal.SIGKILL):
            if process.returncode is None:
                with suppress(ProcessLookupError, TimeoutError):
                    os.killpg(process.pid, each)
                    os.killpg(process.pid, signal.SIGCONT)
                    await asyncio.wait_for(process.wait(), _STOP_SECONDS)


async def _until_protected(
    shards: list[PairedShard], regions: dict[Path, asyncio.subprocess.Process]
) -> None:
    for _ in range(_TIMEOUT_SECONDS * 10):
        for folder, process in regions.items():
            if process.returncode is not None:
                raise DemoError(f"A region ended. See {folder / 'serve.log'}.")
        with suppress(UnavailableError):
            if await _is_protected(shards[0]):
                return
        await asyncio.sleep(0.1)
    raise DemoError("The standby did not catch up. See serve.log in each region's folder.")


async def _is_protected(home: PairedShard) -> bool:
    """The home shares its settings only after it has registered its webhooks."""
    own, (standby,) = await read_shard_state(home.database), (await home.peer.state()).shards
    async with aclosing(home.witness()) as witness:
        record = await witness.read()
    async with home.database.pooled() as connection:
        cursor = await connection.execute(
            "SELECT FROM shared_settings, region WHERE parcel_streamed > 0"
        )
    covered = record is not None and not record.report_of(own.epoch).exposed
    return bool(
        cursor.rowcount and covered and standby.current_at and standby.mark.covers(own.mark)
    )
