"""A process never ends in silence, and a stray cancellation ends none of its loops."""

import asyncio
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from infra.event_store import shard
from infra.event_store.store import HeldElsewhere
from infra.observability import workers
from infra.tasks import end_tasks
from service import region_roles as roles
from tests import site
from tests.launcher import launch
from tests.operations.monitoring.support import lines_of


def serve(tmp_path, work):
    """The exit status and the log of a `serve` that does one thing in place of serving."""
    served = SimpleNamespace(log=tmp_path / "log")
    with (
        served.log.open("wb") as log,
        launch("tests.operations.monitoring.exits", work, stderr=log) as child,
    ):
        return child.wait(60), lines_of(served)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_serve_names_the_signal_that_stops_it(tmp_path, name):
    status, (line,) = serve(tmp_path, f"serving:{name}")
    assert (status, line["event"], line["signal"]) == (0, "signalled", name)


def test_sighup_reloads_unless_the_terminal_has_closed(tmp_path):
    status, lines = serve(tmp_path, "losing_its_terminal:")
    assert (status, [line["event"] for line in lines]) == (0, ["reloaded", "signalled"])


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_while_starting_is_no_crash(tmp_path, name):
    status, (line,) = serve(tmp_path, f"starting:{name}")
    assert (status, line["event"]) == (130, "interrupted")


def test_a_cancellation_that_no_signal_caused_is_a_crash_with_its_traceback(tmp_path):
    status, (line,) = serve(tmp_path, "stray:")
    assert (status, line["event"], line["level"]) == (1, "serve_crashed", "error")
    assert "in stray" in line["exception"]


def test_an_error_without_a_text_is_still_told(tmp_path):
    status, (line,) = serve(tmp_path, "timing_out:")
    assert (status, line["text"]) == (2, "TimeoutError()")


def test_serve_outlasts_a_fault_in_its_watch_and_an_outage_while_it_restarts(
    postgres, tmp_path, monkeypatch
):
    faulty = "tests.operations.monitoring.restarts"
    monkeypatch.setattr(site, "launch", lambda _, *words, **how: launch(faulty, *words, **how))
    with site.Site(tmp_path, None, postgres) as own:
        served = own.serve()
        site.eventually(
            lambda: served.log.read_text().count('"serving"') == 2 or not served.is_running
        )
        assert served.is_running
        site.eventually(served.is_ready)
    events = [line["event"] for line in lines_of(served)]
    assert events.count("worker_crashed") == 1
    assert events.count("restart_waiting") >= 2


class StraysOnce:
    def __init__(self, answer=None):
        self.again, self._answer, self._strayed = asyncio.Event(), answer, False

    async def __call__(self, *_, **__):
        if not self._strayed:
            self._strayed = True
            raise asyncio.CancelledError
        self.again.set()
        return self._answer

    async def is_outlasted_by(self, loop):
        tasks = [asyncio.create_task(loop), asyncio.create_task(self.again.wait())]
        with capture_logs() as lines:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await end_tasks(tasks)
        return self.again.is_set() and [line["event"] for line in lines] == ["worker_crashed"]


async def test_a_deposed_home_goes_on_rejoining_after_a_stray_cancellation(monkeypatch):
    rejoin = StraysOnce()
    monkeypatch.setattr(roles._RoleFollower, "_as_replaced_home", rejoin)
    monkeypatch.setattr(roles, "PROCESS_WORKERS", workers.Workers())
    monkeypatch.setattr(roles, "RESTART_SECONDS", 0)
    never = asyncio.Future()
    region = SimpleNamespace(role="deposed", home_lost=never)
    service = SimpleNamespace(region=region, installation=None)
    assert await rejoin.is_outlasted_by(roles.serve_until(never, service, ""))


async def test_a_shard_goes_on_asking_for_its_lease_after_a_stray_cancellation():
    take = StraysOnce(HeldElsewhere("elsewhere"))
    unused = dict.fromkeys(("forwarder", "policy", "traffic", "clock", "limits"))
    own = shard.Shard(SimpleNamespace(take=take), **unused)
    assert await take.is_outlasted_by(own.run("here", serving=True, workers={}))
