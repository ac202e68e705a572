import os
import pwd
import re
import stat
import subprocess
import time
from pathlib import Path

import psycopg
import pytest

from infra.postgres.cluster import programs
from infra.postgres.cluster.errors import ClusterError
from infra.postgres.cluster.folder import account_for
from infra.postgres.cluster.users import private_cluster
from tests.infra.postgres.support import ME, User, as_one_account, ask

AWKWARD = 'it\'s a "shop", $HOME\\ café ' + "long " * 30


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def psql(conninfo, **how):
    program = programs.find_programs(account_for(os.geteuid())) / "psql"
    return subprocess.run([program, "-XAtc", "select 1", conninfo], capture_output=True, **how)


def test_an_awkward_path_below_a_closed_home_works_and_the_home_stays_closed(empty_site):
    user = empty_site.join(empty_site.home / AWKWARD / "postgres")

    assert psql(user.conninfo).stdout == b"1\n"
    assert mode(empty_site.home) == 0o700


@as_one_account
@pytest.mark.parametrize("name", ["a,b", "it's here", "two\nlines"])
def test_a_short_path_with_punctuation_works(site, name):
    with private_cluster(site.folder.rename(site.home / name)) as conninfo:
        assert ask(conninfo, "select 1") == 1


@as_one_account
def test_the_address_of_a_long_path_survives_the_cleaning_of_tmp(site):
    user = site.join(site.folder.rename(site.home / AWKWARD))
    link = Path(psycopg.conninfo.conninfo_to_dict(user.conninfo)["host"])
    link.unlink()

    user.ensure_running()

    assert user.ask("select 1") == 1
    user.leave()
    assert not link.is_symlink()


@pytest.mark.skipif(ME != "root", reason="needs a second account")
@pytest.mark.parametrize("account", ["root"])
def test_other_users_are_kept_out_even_where_the_folders_above_are_open(site):
    for path in (site.home, site.folder, site.folder / "server", site.folder / "server/data"):
        path.chmod(0o755)
    user = site.join()

    assert b"Permission denied" in psql(user.conninfo, user="nobody", cwd="/").stderr
    assert "Run this as the user who owns" in User(site.folder, "nobody").refusal()
    assert mode(site.folder) == 0o755


@pytest.mark.skipif(ME != "root", reason="needs a second account")
@pytest.mark.parametrize("account", ["nobody"])
def test_root_can_use_a_users_cluster_and_leaves_it_theirs(site):
    with private_cluster(site.folder) as conninfo:
        ask(conninfo, "create table books as select 42 as entry")
        assert site.join().ask("select entry from books") == 42

    owners = {path.lstat().st_uid for path in site.folder.rglob("*")}
    assert owners == {pwd.getpwnam("nobody").pw_uid}


@as_one_account
def test_the_server_is_durable_and_has_no_tcp_whatever_its_configuration_says(site):
    with (site.folder / "server/data/postgresql.auto.conf").open("a") as configuration:
        configuration.write("fsync=off\nsynchronous_commit=off\nlisten_addresses=localhost\n")
    with private_cluster(site.folder) as conninfo:
        for setting in ("fsync", "synchronous_commit", "full_page_writes", "data_checksums"):
            assert ask(conninfo, f"show {setting}") == "on"
        assert ask(conninfo, "show listen_addresses") == ""
        assert ask(conninfo, "show server_encoding") == "UTF8"
        assert ask(conninfo, "select array_agg(distinct datcollate) from pg_database") == ["C"]


@as_one_account
def test_no_pg_variable_has_any_effect(empty_site, monkeypatch):
    variables = [o.envvar.decode() for o in psycopg.pq.Conninfo.get_defaults() if o.envvar]
    for variable in [*variables, "PGDATA", "PGTZ", "PGDATESTYLE", "PGGEQO"]:
        monkeypatch.setenv(variable, str(empty_site.home / "nonsense"))

    with private_cluster(empty_site.folder) as conninfo:
        assert ask(conninfo, "show timezone") == "UTC"
        assert ask(conninfo, "select 'é'") == "é"


@as_one_account
def test_data_stays_out_of_the_log(site):
    with private_cluster(site.folder) as conninfo:
        ask(conninfo, "create table books (entry text primary key check (entry <> 'secret-2'))")
        ask(conninfo, "insert into books values ('secret-1')")
        for statement, parameters in [
            ("insert into books values (%s)", ["secret-1"]),
            ("insert into books values ('secret-2')", None),
            ("select %s::text::int", ["secret-3"]),
            ("select pg_terminate_backend(pg_backend_pid()), pg_sleep(9), 'secret-4'", None),
        ]:
            with pytest.raises(psycopg.Error):
                ask(conninfo, statement, parameters)

    log = "".join(path.read_text() for path in site.folder.rglob("*.log"))
    assert "terminating connection" in log
    assert "secret" not in log


@as_one_account
def test_old_and_oversized_logs_are_dropped_at_a_start(site):
    old, large, recent = (site.folder / f"server/log/{name}.log" for name in "abc")
    old.touch()
    os.utime(old, (time.time() - 7 * 86400,) * 2)
    large.write_bytes(b"x" * 5_000_000)
    recent.touch()

    with private_cluster(site.folder):
        assert [path.exists() for path in (old, large, recent)] == [False, False, True]


@as_one_account
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("PG_VERSION", "99\n", r"made by PostgreSQL 99.* is version \d+.*Install them with .*99"),
        ("PG_VERSION", "", "is damaged.*Restore"),
        ("postgresql.auto.conf", "work_mem = plenty\n", "did not start.*work_mem"),
        ("pg_hba.conf", "nonsense\n", "did not start.*pg_hba.conf"),
    ],
)
def test_a_server_that_cannot_start_says_why_and_keeps_its_data(site, name, text, message):
    (site.folder / "server/data" / name).write_text(text)

    with pytest.raises(ClusterError, match=re.compile(message, re.S)), private_cluster(site.folder):
        pass

    assert (site.folder / "server/data" / name).read_text() == text


def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "postgres").touch()
    with pytest.raises(ClusterError, match="File exists"), private_cluster(tmp_path / "postgres"):
        pass


def test_without_recent_programs_the_message_has_the_install_command(tmp_path, monkeypatch):
    for name in ("postgres", "initdb"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'postgres (PostgreSQL) 14.9'\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "INSTALL_FOLDERS", ())

    with pytest.raises(ClusterError, match=r"15 or later.*is version 14.*install postgresql"):
        programs.find_programs(pwd.getpwnam(ME))
