"""An installation driven from outside, as its users drive it: real processes, real HTTP."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import httpx
import psycopg

from infra.settings.installation import SETTINGS_FILE, Installation, parse_settings
from tests.launcher import launch, run_command

COUNTERFOIL = [sys.executable, "-P", "-m", "api.cli"]
AS_INSTALLED = {"COUNTERFOIL_PROCESSES": None}
"""For `Site.serve`'s `env`: as many processes as `serve` runs by default."""
ENDED = {"authorized", "captured", "canceled", "failed"}

_parsed = cache(parse_settings)
# The oldest are closed, so that a long run stays within the limit on open files.
_MOST_RESERVED_PORTS = 64
_reserved_ports = []


def eventually(probe, seconds=45):
    """Returns the probe's first true result."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still {result!r} after {seconds} s")
        time.sleep(0.05)
    return result


def free_port():
    """A port that refuses connections until a server is started on it, and between its restarts.

    It stays bound here, so Linux gives it to no other program or outgoing connection. A server can
    bind it all the same, because both sockets have SO_REUSEADDR and this one never listens.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    _reserved_ports.append(holder)
    if len(_reserved_ports) > (_MOST_RESERVED_PORTS if sys.platform == "linux" else 0):
        _reserved_ports.pop(0).close()
    return port


def current_date(zone=UTC):
    """Today's date. Shortly before midnight it waits, so that the date holds for a whole test."""
    while (now := datetime.now(zone)).date() != (now + timedelta(seconds=90)).date():
        time.sleep(1)
    return now.date()


def payment_body(amount=1000, currency="USD", via=("alpha",), token="pm_card_visa", **more):
    method = {"provider_tokens": dict.fromkeys(via, token)}
    return {"amount": amount, "currency": currency, "payment_method": method, **more}


class Client:
    def __init__(self, url, key, merchant_id=None):
        self.id = merchant_id
        self.key = key
        headers = {"Authorization": f"Bearer {key}"}
        # Plain HTTP on loopback: no proxy, and no time spent loading certificates.
        self.http = httpx.Client(
            base_url=url, headers=headers, trust_env=False, verify=False, timeout=60
        )

    def post(self, path, body=None, key=None):
        return self.http.post(path, json=body, headers={"Idempotency-Key": key or uuid.uuid4().hex})

    def get(self, path, **query):
        return checked(self.http.get(path, params=query))

    def everything(self, path, **query):
        """Every item of a list, over all of its pages."""
        page = self.get(path, limit=100, **query)
        items = page["data"]
        while page["next_cursor"]:
            page = self.get(path, limit=100, cursor=page["next_cursor"], **query)
            items += page["data"]
        return items

    def pay(self, *args, key=None, **fields):
        return checked(self.post("/v1/payments", payment_body(*args, **fields), key))

    def charge(self, *args, **fields):
        """Pays, and waits until it is captured."""
        return self.wait_for(self.pay(*args, **fields), "captured")

    def capture(self, payment, amount=None):
        return self._operate(payment, "captures", amount)

    def refund(self, payment, amount=None):
        return self._operate(payment, "refunds", amount)

    def cancel(self, payment):
        return checked(self.post(f"/v1/payments/{payment['id']}/cancel"))

    def read(self, payment):
        return self.get(f"/v1/payments/{payment['id']}")

    def wait_for(self, payment, status=None, **fields):
        """Returns the payment once it has this status and these values."""
        wanted = fields | ({"status": status} if status else {})
        try:
            return eventually(lambda: wanted.items() <= (now := self.read(payment)).items() and now)
        except TimeoutError:
            raise TimeoutError(f"wanted {wanted}, but it is {self.read(payment)}") from None

    def balance(self, currency="USD", **query):
        """Pending, available and reserved."""
        for row in self.get("/v1/balances", **query)["data"]:
            if row["currency"] == currency:
                return row["pending"], row["available"], row["reserved"]
        return 0, 0, 0

    def _operate(self, payment, kind, amount):
        body = {} if amount is None else {"amount": amount}
        return checked(self.post(f"/v1/payments/{payment['id']}/{kind}", body))


def checked(response):
    if not response.is_success:
        raise AssertionError(f"{response.status_code}: {response.text}")
    return response.json()


def _command_line(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return None


class Server:
    def __init__(self, site, port=0, env=None):
        self.log = site.root / f"serve-{uuid.uuid4().hex[:6]}.log"
        command = ["api.cli", "serve", "--dir", site.folder, "--port", port or free_port()]
        # The warm share would send one test's payment in thirty to another provider.
        environment = os.environ | {"COUNTERFOIL_ROUTING__WARM_PERCENT": "0"}
        if "PYTEST_VERSION" in os.environ:
            # The tests start hundreds of servers.
            environment.setdefault("COUNTERFOIL_PROCESSES", "1")
        environment |= env or {}
        environment = {name: value for name, value in environment.items() if value is not None}
        with self.log.open("wb") as log:
            self.process = launch(*command, stderr=log, env=environment)
        try:
            # One that is not forked must import everything, which a busy machine draws out.
            self.url = eventually(self._announced_url, 150)
        except BaseException:
            self.kill()
            raise
        self.port = int(self.url.rpartition(":")[2])

    def _announced_url(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"serve ended: {self.log.read_text()}")
        announced = re.search(r'(?:Serving on |"url": ")(http[^\s"]+)["\n]', self.log.read_text())
        return announced and announced[1]

    def is_ready(self):
        with httpx.Client(trust_env=False, verify=False, timeout=60) as http:
            try:
                return http.get(f"{self.url}/readyz").status_code == 200
            except (httpx.ReadError, httpx.RemoteProtocolError):
                # A standby drops its connections when it restarts with its home's settings.
                return False

    @property
    def is_running(self):
        return self.process.poll() is None

    @property
    def pids(self):
        """Those of its own processes, the parent's first. PostgreSQL may be its child too."""
        parent, own = self.process.pid, Path(f"/proc/{self.process.pid}")
        children, program = [], _command_line(parent)
        with suppress(OSError):
            children = (own / f"task/{parent}/children").read_text().split()
        return [parent, *(int(pid) for pid in children if _command_line(pid) == program)]

    def errors(self):
        return [line for line in self.log.read_text().splitlines() if '"level": "error"' in line]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.kill()
            raise


class Site:
    """With `postgres` it gets a schema on that server; without, a private cluster."""

    def __init__(self, root, sandbox, postgres=None):
        self.root = root
        self.folder = root / "installation"
        self.sandbox = sandbox
        self.postgres = postgres
        self.schema = f"s{uuid.uuid4().hex[:12]}"
        self.servers = []
        self.clients = []
        self._idle = []
        options = ["--schema", self.schema]
        options += ["--sandbox", sandbox.url] if sandbox else []
        options += ["--database-url", postgres] if postgres else []
        self.admin_key = self.json("init", *options)["admin_key"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self.clients:
            client.http.close()
        while self._idle:
            self._idle.pop().close()
        for server in self.servers:
            server.stop()

    @property
    def settings(self):
        file = self.folder / SETTINGS_FILE
        return _parsed(file.read_text(encoding="utf-8-sig"), file)

    def run(self, *args, status=0):
        """Runs a command on this installation. `status=None` accepts any exit status."""
        done = run_command(*args, "--dir", self.folder)
        assert status in (None, done.returncode), f"{done.returncode}: {done.stdout}{done.stderr}"
        return done

    def json(self, *args, status=0):
        return json.loads(self.run(*args, "--json", status=status).stdout)

    def edit(self):
        """The settings as a document to change. They count from the next start."""
        return Installation.load(self.folder).edit()

    def serve(self, port=0, env=None):
        server = Server(self, port, env)
        self.servers.append(server)
        eventually(server.is_ready)
        return server

    @property
    def server(self):
        return self.servers[-1]

    def client(self, key, merchant_id=None, server=None):
        self.clients.append(Client((server or self.server).url, key, merchant_id))
        return self.clients[-1]

    @property
    def admin(self):
        return self.client(self.admin_key)

    def second_admin(self):
        """A key that was made on the command line, and so can approve what `admin` proposed."""
        return self.client(self.json("key", "issue")["api_key"])

    def merchant(self, name="Shop", **terms):
        created = checked(self.admin.post("/v1/merchants", {"name": name, **terms}))
        return self.client(created["api_key"], created["id"])

    def connect(self):
        """A superuser's connection to the installation's tables."""
        with Installation(self.folder, self.settings).database() as conninfo:
            connection = psycopg.connect(conninfo, autocommit=True, prepare_threshold=None)
        self._look_at_schema(connection)
        return connection

    def sql(self, query, *values):
        """Tests poll with this, and connecting costs far more than a query, so it is done once."""
        connection = self._kept_connection() or self.connect()
        try:
            cursor = connection.execute(query, values or None)
            return cursor.fetchall() if cursor.description else None
        finally:
            self._idle.append(connection)

    def _kept_connection(self):
        with suppress(IndexError):
            connection = self._idle.pop()
            try:
                connection.execute("RESET ALL")
                self._look_at_schema(connection)
                return connection
            except psycopg.Error:
                # The test has ended it, or its server.
                connection.close()
        return None

    def _look_at_schema(self, connection):
        schema = self.schema
        connection.execute(f"SET search_path = {schema}_read, {schema}")

    def charges(self, payment):
        """What the sandbox's books hold for a payment, over all providers."""
        return [
            charge | {"provider": provider}
            for provider in self.sandbox.providers
            for charge in self.sandbox.charges(provider, payment_id=payment["id"])
        ]
