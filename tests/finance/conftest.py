import uuid
from unittest import mock

import psycopg
import pytest
import tomlkit
from structlog.testing import capture_logs
from typer.testing import CliRunner

from api.cli import build_app
from domain.payments.context import ProviderCall
from infra.settings.installation import SETTINGS_FILE, Installation, keep_secret, write_privately
from service.wiring import open_service
from tests.finance.support import Clock, Firm
from tests.memory import Switchboard
from tests.site import free_port

SCHEMA = f"s{uuid.uuid4().hex[:12]}"
FEES = {"a": ("2.2", 10), "b": ("2.9", 30), "c": ("3.5", 40)}


@pytest.fixture
def settings():
    """Sections to put in the settings. A test may parametrize it."""
    return {}


@pytest.fixture
async def firm(postgres, tmp_path, monkeypatch, settings):
    """Two shards. Nothing is served, so no provider is called: the test gives their answers."""
    folder = tmp_path / "installation"
    account = {
        "protocol": "stripe",
        "url": f"http://127.0.0.1:{free_port()}",
        "api_key": keep_secret(folder, "key", "sk_test_unused"),
        "payment_methods": ["card", "ideal"],
        "method_fees": {"ideal": {"fixed": {"EUR": 29}}},
    }
    document = {
        "installation": "firm",
        "secret": keep_secret(folder, "installation", uuid.uuid4().hex),
        "database": {
            "url": keep_secret(folder, "url", postgres),
            "schema_name": SCHEMA,
            "more_shards": [{}],
        },
        "routing": {"warm_percent": 0},
        "providers": {
            name: account | {"fee": {"percent": percent, "fixed": {"*": fixed}}}
            for name, (percent, fixed) in FEES.items()
        },
    }
    write_privately(folder / SETTINGS_FILE, tomlkit.dumps(document | settings))

    clock, traffic, provider_calls = Clock(), Switchboard(), {}
    monkeypatch.setattr("service.process.system_clock", clock)
    monkeypatch.setattr("service.process.NoTraffic", lambda: traffic)
    async with open_service(Installation.load(folder), serving=False) as service:
        for each in service.shards:
            each.shard.handle(
                ProviderCall, lambda out: provider_calls.update({out.attempt.payment_id: out})
            )
        yield Firm(service, clock, traffic, provider_calls)
    with psycopg.connect(postgres) as connection:
        for each in service.shards:
            _empty(connection, each.database)


def _empty(connection, database):
    """For the next test. Making every table anew would take longer than most tests do."""
    log, models = database.schema, database.read_schema
    connection.execute("SET session_replication_role = replica")
    connection.execute(f"UPDATE {log}.shard SET position = 0")
    # A finding that an earlier test's audit left behind would stop every later export.
    checks = "last_verification", "self_check_findings"
    events = "event_log", "event_keys", "event_samples"
    for table in (*events, "books", "snapshots", "beneficiaries", "text_keys", *checks):
        connection.execute(f"DELETE FROM {log}.{table}")
    tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [models])
    for (table,) in tables.fetchall():
        reset = "UPDATE {} SET position = 0" if table == "checkpoint" else "DELETE FROM {}"
        connection.execute(reset.format(f"{models}.{table}"))


@pytest.fixture
def command(site):
    """Like `site.run`, but in this process, which spares the seconds that imports take."""

    def run(*args, status=0):
        arguments = [*map(str, args), "--dir", str(site.folder)]
        done = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    with mock.patch("api.cli.common.configure_logs"), capture_logs():
        yield run
