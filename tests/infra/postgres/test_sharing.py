import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from infra.postgres.cluster.errors import ClusterError
from infra.postgres.cluster.users import ensure_running, private_cluster
from tests.infra.postgres.support import as_one_account, ask, eventually, has_ended, postmaster


def test_users_who_start_at_once_share_one_server_and_the_last_stops_it(empty_site):
    users = [empty_site.launch() for _ in range(3)]
    assert len({user.conninfo for user in users}) == 1
    server = postmaster(empty_site.folder)

    for user in users:
        assert user.ask("select 1") == 1
        assert postmaster(empty_site.folder) == server
        user.leave()

    eventually(lambda: has_ended(server))
    assert not list(empty_site.folder.rglob("postmaster.pid"))


@as_one_account
def test_threads_that_come_and_go_always_find_a_server(site):
    def visit(_):
        with private_cluster(site.folder) as conninfo:
            return ask(conninfo, "select 1")

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(visit, range(18))) == [1] * 18
    assert not list(site.folder.rglob("postmaster.pid"))


@as_one_account
def test_ctrl_c_on_the_starter_leaves_the_server_to_the_others(site):
    starter = site.join()
    server = postmaster(site.folder)
    with private_cluster(site.folder) as conninfo:
        os.killpg(starter.process.pid, signal.SIGINT)
        starter.process.communicate(timeout=30)

        assert ask(conninfo, "select 1") == 1
        assert postmaster(site.folder) == server


@as_one_account
def test_a_failure_inside_the_context_passes_unchanged_and_stops_the_server(site):
    with pytest.raises(FileNotFoundError), private_cluster(site.folder):
        raise FileNotFoundError
    assert not list(site.folder.rglob("postmaster.pid"))


@as_one_account
def test_ensure_running_leaves_a_healthy_server_alone_and_starts_none_without_users(site):
    with private_cluster(site.folder):
        server = postmaster(site.folder)
        ensure_running(site.folder)
        assert postmaster(site.folder) == server

    with pytest.raises(ClusterError, match="not in use"):
        ensure_running(site.folder)
    assert not list(site.folder.rglob("postmaster.pid"))


def test_a_copy_runs_beside_its_original(site):
    with private_cluster(site.folder) as conninfo:
        ask(conninfo, "create table books as select 'before' as entry")
    copy = site.home / "copy"
    shutil.copytree(site.folder, copy)
    site.own(copy)

    original = site.join()
    # As if the copy had been taken after a crash, and the pid and name were now in use again.
    for stale in ("server.lock", "server/data/postmaster.pid"):
        shutil.copy(site.folder / stale, copy / stale)
    copied = site.join(copy)
    copied.ask("insert into books values ('after')")

    assert copied.ask("select count(*) from books") == 2
    copied.leave()
    assert original.ask("select count(*) from books") == 1
