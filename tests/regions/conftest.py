import pytest

from tests.regions.pair import Pair
from tests.sandbox.process import SandboxProcess


@pytest.fixture(scope="module")
def new_pair(postgres, shared_kafka, tmp_path_factory):
    """Makes a module's one pair, with a short lease."""
    made = []

    def make(**settings):
        shared_kafka.start()
        root = tmp_path_factory.mktemp("pair")
        made.append(Pair(root, sandbox, postgres, shared_kafka, lease_seconds=2, **settings))
        return made[-1]

    with SandboxProcess() as sandbox:
        yield make
        for pair in made:
            pair.close()
