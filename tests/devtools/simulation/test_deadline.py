"""A restore may take many commands, but each must end, and then requests must be answered."""

import asyncio

import pytest

from devtools.simulation.settlement import Bookkeeper
from devtools.simulation.site import Site
from tests.devtools.simulation.support import runs

STALLED = "The faults have stopped, and requests are still not answered."


def violations():
    _, outcome = next(runs("restore", merchants=1, payments=1, providers=("alpha",)))
    return [each.detail for each in outcome.violations]


@pytest.mark.parametrize(("seconds", "is_stalled"), [((40, 40), False), ((80,), True)])
def test_each_command_on_a_held_copy_has_the_time_to_itself(monkeypatch, seconds, is_stalled):
    import_again = Bookkeeper.import_again

    async def slowly(self, run):
        for each in seconds:
            await run(lambda node, each=each: asyncio.sleep(each), each + 1)
        await import_again(self, run)

    monkeypatch.setattr(Bookkeeper, "import_again", slowly)

    assert (STALLED in violations()) == is_stalled


def test_a_copy_that_does_not_serve_after_its_release_is_found(monkeypatch):
    monkeypatch.setattr(Site, "start_again", lambda self: None)

    assert STALLED in violations()
