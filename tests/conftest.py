import gc
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from infra.postgres.cluster.users import private_cluster
from tests.devtools.sandbox.process import SandboxProcess
from tests.launcher import LONG
from tests.site import Site, current_date

pytest_plugins = ["tests.infra.kafka.kafka"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# At its default, the collector takes a third of the time that it takes to collect the tests.
gc.set_threshold(50_000, 20, 100)


# These take long, and mostly wait. The rest are short, and fill the workers evenly at the end.
FIRST = (
    "resilience/test_chaos.py",
    "infra/regions/test_failback.py",
    "infra/regions/test_failover.py",
    "infra/regions/test_standby.py",
    "devtools/simulation/test_seeds.py",
    "devtools/simulation/test_broken_guards.py",
    "operations/monitoring/test_served.py",
    "fuzz/test_openapi.py",
    "infra/kafka/",
    "infra/security/test_secret.py",
    "api/console/",
    "infra/regions/",
    "resilience/",
    "limits/",
    "service/",
    "operations/recovery/",
    "operations/status/",
    "devtools/test_demo.py",
    "vault/test_from_outside.py",
    "vault/test_mistakes.py",
    "test_docs.py",
    "golden/",
    "infra/postgres/",
    "domain/test_any_faults.py",
    "reconciliation/",
    "orchestration/risk/test_served.py",
    "orchestration/webhooks/",
    "orchestration/notifications/",
    "orchestration/",
    "finance/",
)


def pytest_collection_modifyitems(config, items):
    """Leaves out the costly and long tests unless they are asked for. Slow files go first."""
    costly = [item for item in items if item.get_closest_marker("costly")]
    for item in costly:
        item.add_marker(pytest.mark.timeout(3600))
    left_out = [] if "costly" in config.option.markexpr else costly
    left_out += [item for item in items if item.get_closest_marker("long") and not LONG]
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)

    def rank(item):
        name = item.nodeid.removeprefix("tests/")
        return next((n for n, start in enumerate(FIRST) if name.startswith(start)), len(FIRST))

    items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _state_folder(tmp_path_factory):
    """Throwaway installations leave no high-water marks in the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def today():
    return current_date()


@pytest.fixture(scope="session")
def postgres():
    """One real server for the run. Each installation on it has a schema of its own."""
    # No test crashes this one, so waiting for a disk would prove nothing.
    memory = Path("/dev/shm")
    is_roomy = memory.is_dir() and shutil.disk_usage(memory).free > 4 * 2**30
    with (
        tempfile.TemporaryDirectory(dir=memory if is_roomy else None) as folder,
        private_cluster(Path(folder) / "pg") as conninfo,
    ):
        yield conninfo


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        site.serve()
        yield site


@pytest.fixture
def site(shared_site):
    """A served installation with its sandbox, shared by a module's tests."""
    yield shared_site
    shared_site.sandbox.heal()


@pytest.fixture
def shop(site):
    """A new merchant with no fees."""
    return site.merchant()


@pytest.fixture
def new_site(postgres, tmp_path):
    """An installation of the test's own, not yet served."""
    with SandboxProcess() as sandbox, Site(tmp_path, sandbox, postgres) as site:
        yield site
