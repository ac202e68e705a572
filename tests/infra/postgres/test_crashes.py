import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from infra.postgres.cluster.users import ensure_running, private_cluster
from tests.infra.postgres.support import (
    as_one_account,
    ask,
    eventually,
    has_ended,
    postmaster,
    state,
)


@as_one_account
def test_a_server_whose_users_were_killed_is_adopted_and_then_stopped(site):
    site.join().kill()
    server = postmaster(site.folder)

    heir = site.join()
    assert postmaster(site.folder) == server
    heir.leave()

    eventually(lambda: has_ended(server))


def test_a_killed_postmaster_is_replaced_though_a_busy_backend_outlives_it(site):
    user = site.join()
    user.ask("create table books as select 42 as entry")
    with psycopg.connect(user.conninfo, autocommit=True) as busy:
        backend = busy.info.backend_pid
        busy.pgconn.send_query(b"set statement_timeout = '200s'; do $$ begin loop end loop; end $$")
        eventually(
            lambda: (
                user.ask("select state from pg_stat_activity where pid = %s", [backend]) == "active"
            )
        )
        os.kill(postmaster(site.folder), signal.SIGKILL)

        user.ensure_running()

        eventually(lambda: has_ended(backend))
        busy.close()
    assert user.ask("select entry from books") == 42


@as_one_account
def test_a_zombie_postmaster_is_replaced(site):
    parent = site.join()
    server = postmaster(site.folder)
    parent.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: state(parent.process.pid) == "T")
        os.kill(server, signal.SIGKILL)
        eventually(lambda: state(server) == "Z")

        with private_cluster(site.folder) as conninfo:
            assert ask(conninfo, "select 1") == 1
            assert state(server) == "Z"
    finally:
        parent.process.send_signal(signal.SIGCONT)


def test_after_a_reboot_a_stranger_with_the_old_pid_is_neither_believed_nor_signalled(site):
    user = site.join()
    user.ask("create table books as select 42 as entry")
    server = postmaster(site.folder)
    user.kill()
    os.kill(server, signal.SIGKILL)
    eventually(lambda: has_ended(server))

    owner = (site.folder / "server").stat().st_uid
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=owner) as stranger:
        for name in ("data/postmaster.pid", ".s.PGSQL.5432.lock"):
            stale = site.folder / "server" / name
            stale.write_text(stale.read_text().replace(str(server), str(stranger.pid), 1))

        after = site.join()
        assert after.ask("select entry from books") == 42
        after.leave()
        assert stranger.poll() is None


@as_one_account
@pytest.mark.parametrize("shutdown", [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT])
def test_a_server_stopped_from_outside_comes_back_at_the_same_address(site, shutdown):
    with private_cluster(site.folder) as conninfo:
        server = postmaster(site.folder)
        pooled = psycopg.connect(conninfo)
        os.kill(server, shutdown)
        eventually(lambda: psycopg.pq.PGconn.ping(conninfo.encode()) != psycopg.pq.Ping.OK)

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(ensure_running, [site.folder] * 3))

        pooled.close()
        assert postmaster(site.folder) != server
        assert ask(conninfo, "select 1") == 1


@as_one_account
def test_a_server_whose_socket_was_deleted_is_replaced(site):
    with private_cluster(site.folder) as conninfo:
        (site.folder / "server/.s.PGSQL.5432").unlink()
        ensure_running(site.folder)
        assert ask(conninfo, "select 1") == 1


@as_one_account
@pytest.mark.skipif(sys.platform != "linux", reason="finds initdb through /proc")
@pytest.mark.parametrize("initdb_too", [True, False])
def test_a_first_start_killed_half_way_leaves_nothing_broken(empty_site, initdb_too):
    user = empty_site.launch()
    eventually((empty_site.folder / "server/unfinished/global/pg_control").exists)
    if initdb_too:
        children = f"/proc/{user.process.pid}/task/{user.process.pid}/children"
        os.killpg(int(Path(children).read_text()), signal.SIGKILL)
    user.kill()
    assert not (empty_site.folder / "server/data").exists()

    assert empty_site.join().ask("select count(*) from pg_database") == 3
