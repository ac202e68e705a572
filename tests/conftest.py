import gc
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from infra.cluster import private_cluster
from tests.sandbox.process import SandboxProcess
from tests.site import Site

pytest_plugins = ["tests.stream.kafka"]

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


def pytest_collection_modifyitems(items):
    """The longest first, so that no worker is left to run one of them alone at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("regions", "resilience", "scale"))


def pytest_collection_finish():
    gc.freeze()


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
