"""Two regions as real processes. Each reaches the witness and the other over links of its own."""

import asyncio
import copy
import json
import os
import shutil
import signal
import uuid
from contextlib import ExitStack

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from domain.core.ids import shard_number
from domain.recovery.regions import WitnessRecord
from infra.regions.witness import _RECORD
from infra.settings.installation import keep_secret
from tests.infra.regions.proxy import Proxy
from tests.launcher import launch
from tests.site import Server, Site, eventually, free_port


class Region(Site):
    """An installation's folder that exists already."""

    _shard = 0

    def __init__(self, folder, sandbox, admin_key, port):
        self.root, self.folder, self.sandbox = folder.parent, folder, sandbox
        self.admin_key, self.port, self.url = admin_key, port, f"http://127.0.0.1:{port}"
        self.servers, self.clients, self.links, self._idle = [], [], {}, []

    @property
    def schema(self):
        return self.settings.database.schema_of(self._shard)

    def at(self, book):
        """The same region, with `sql` looking at the shard of this book."""
        view = copy.copy(self)
        view._shard = shard_number(book)
        return view

    def copy_to(self, root):
        """The same settings and secrets, on an empty schema."""
        folder = shutil.copytree(self.folder, root / "installation")
        other = Region(folder, self.sandbox, self.admin_key, free_port())
        with other.edit() as document:
            document["database"]["schema_name"] = f"s{uuid.uuid4().hex[:12]}"
        return other

    def start(self):
        return self.serve(self.port)

    def launch(self):
        """Start it without waiting until it is ready, which a replaced home alone never is."""
        self.servers.append(Server(self, self.port))

    def launch_command(self, *arguments):
        return launch("api.cli", *arguments, "--dir", self.folder)

    @property
    def is_running(self):
        return bool(self.servers) and self.server.process.poll() is None

    @property
    def epoch(self):
        return self.shards("region.epoch")[0][0]

    def client(self, key, merchant_id=None, server=None):
        return super().client(key, merchant_id, self)

    def signal(self, number):
        for child in self.server.pids[1:]:
            os.kill(child, number)
        self.server.process.send_signal(number)

    def shards(self, columns):
        """From each shard's `shard` and `region`; nothing until a new one has been migrated."""
        database = self.settings.database
        queries = [
            f"SELECT {columns} FROM {schema}.shard, {schema}.region"
            for schema in map(database.schema_of, range(database.shard_count))
        ]
        try:
            return self.sql(" UNION ALL ".join(queries))
        except psycopg.errors.UndefinedTable:
            return []

    @property
    def role(self):
        roles = {role for (role,) in self.shards("role")}
        return roles.pop() if len(roles) == 1 else None

    def promote(self, *options, status=0):
        return self.json("region", "promote", *options, status=status)

    def errors(self):
        return [error for server in self.servers for error in server.errors()]


class Pair(ExitStack):
    def __init__(self, root, sandbox, postgres, kafka, *, shards=1, delay=0.0, **settings):
        super().__init__()
        self.sandbox, self.postgres, self.kafka = sandbox, postgres, kafka
        (root / "first").mkdir()
        site = Site(root / "first", sandbox, postgres)
        with site.edit() as document:
            document["kafka"] = kafka.settings(timeout_seconds=3)
            if shards > 1:
                document["database"]["more_shards"] = [{}] * (shards - 1)
            for provider in document["providers"].values():
                provider["not_found_is_final_after_seconds"] = 1
            document["payments"]["check_longest_seconds"] = 1
            document["payments"]["retry_longest_seconds"] = 1
        self.first = Region(site.folder, sandbox, site.admin_key, free_port())
        self.second = self.first.copy_to(root / "second")
        self.regions = [self.first, self.second]
        server = conninfo_to_dict(postgres)
        socket = f"{server['host']}/.s.PGSQL.{server.get('port', 5432)}"
        for own, other in (self.regions, self.regions[::-1]):
            own.links = {"peer": Proxy(other.port, delay), "witness": Proxy(socket, delay)}
            for link in own.links.values():
                self.callback(link.close)
            self.enter_context(own)
            witness = make_conninfo(postgres, host="127.0.0.1", port=own.links["witness"].port)
            with own.edit() as document:
                document["region"] = {
                    "name": own.root.name,
                    "peer_url": f"http://127.0.0.1:{own.links['peer'].port}",
                    "witness": keep_secret(own.folder, "witness", witness),
                    # Longer than the default, because a busy machine can stall a test's server.
                    "lease_seconds": 5,
                    **settings,
                }
        self.callback(self.mend)
        self.first.json("region", "pair")

    def start(self):
        for region in self.regions:
            region.start()
        return self.settle()

    def settle(self):
        """The home and the standby, once that has caught up and the home is not exposed."""
        eventually(lambda: {region.role for region in self.regions} == {"home", "standby"})
        home, standby = sorted(self.regions, key=lambda region: region.role)
        now = home.sql("SELECT (extract(epoch FROM now()) * 1e6)::bigint")[0][0]
        eventually(lambda: min(standby.shards("coalesce(current_at, 0)"), default=(0,)) > (now,))
        if home.settings.region.mode == "protected":
            eventually(lambda: not self.is_exposed())
        return home, standby

    def records(self) -> list[WitnessRecord]:
        rows = self.first.sql(
            "SELECT seat FROM counterfoil_witness.seats WHERE name ^@ %s ORDER BY name",
            self.first.settings.installation,
        )
        return [_RECORD.validate_python(json.loads(record)) for (record,) in rows]

    def is_exposed(self):
        return any(record.report_of(record.epoch).exposed for record in self.records())

    def mend(self):
        """Whatever a test has cut, frozen or killed."""
        self.kafka.start()
        self.sandbox.heal()
        for region in self.regions:
            for link in region.links.values():
                link.mend()
            if region.is_running:
                region.signal(signal.SIGCONT)


async def soon(probe):
    return await asyncio.to_thread(eventually, probe)
