"""A database that was taken back in time is held, and one that lost nothing is not."""

import shutil
import subprocess

import pytest

from infra.settings.installation import keep_secret
from tests.devtools.sandbox.process import SandboxProcess
from tests.log import tamper
from tests.operations.recovery.support import (
    export,
    files_in,
    funded_merchant,
    is_ready,
    new_database,
    payout,
)
from tests.site import Server, Site, eventually, free_port, payment_body


def put_back(snapshot, folder):
    shutil.rmtree(folder)
    subprocess.run(["cp", "-a", snapshot, folder], check=True)


def snapshot_of(folder, target):
    subprocess.run(["cp", "-a", folder, target], check=True)
    return target


@pytest.mark.parametrize("part", [pytest.param("postgres", marks=pytest.mark.long), "."])
def test_a_data_folder_that_was_taken_back_is_held_and_pays_nothing_twice(tmp_path, part):
    with SandboxProcess() as sandbox, Site(tmp_path, sandbox) as site:
        data = site.folder / part
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{}]
        site.serve()
        shop = funded_merchant(site, shard=1)
        paid = payout(shop, 300)
        site.server.stop()
        early = snapshot_of(data, tmp_path / "early")
        site.serve()
        shop = site.client(shop.key, shop.id)
        lost = shop.charge(700, key="lost")
        export(site, tmp_path / "bank")
        site.server.stop()
        late = snapshot_of(site.folder / "postgres", tmp_path / "late")
        put_back(early, data.resolve())

        export(site, tmp_path / "again", status=None)
        assert files_in(tmp_path / "again") == ""
        assert "behind its high-water mark" in site.run("doctor", status=1).stdout
        if part == "postgres":
            # It was the wrong snapshot. The right one lacks nothing, and needs no release.
            put_back(late, data)
            assert site.json("doctor")["ok"]
            put_back(early, data)
            assert "behind its high-water mark" in site.run("doctor", status=1).stdout
        site.servers.append(Server(site))
        shop = site.client(shop.key, shop.id)
        assert shop.post("/v1/payments", payment_body()).status_code == 503
        assert "behind its high-water mark" in site.server.log.read_text()

        release = ("restored", "release", "--checked", "--original-is-gone", "--accept-loss")
        assert site.json(*release, "--bank-files", tmp_path / "bank")["batches"] == [1]
        eventually(lambda: is_ready(site.server))
        shop = site.client(shop.key, shop.id)
        assert shop.charge(700, key="lost")["id"] == lost["id"]
        assert len(site.charges(lost)) == 1
        assert "batch 1 was exported" in site.run("confirm", "--last-batch", 0, status=2).stderr
        site.run("confirm", "--last-batch", 1, "--bank-details", "--payouts", status=1)
        later = payout(shop, 50)
        export(site, tmp_path / "again")
        written = files_in(tmp_path / "again")
        assert later["id"] in written
        assert paid["id"] not in written


def test_a_log_that_loses_its_end_under_two_running_processes_is_held_by_both(new_site):
    site = new_site
    servers = site.serve(), site.serve()
    shop = site.merchant()
    ((position,),) = site.sql("SELECT position FROM shard")
    site.merchant()

    # As a failover to an asynchronous replica leaves it.
    with site.connect() as connection:
        tamper(
            connection,
            f"UPDATE shard SET position = {position}, term = term + 1, holder = NULL;"
            f"DELETE FROM events WHERE position > {position}",
        )

    for server in servers:
        eventually(lambda server=server: "It is held" in server.log.read_text())
        client = site.client(shop.key, server=server)
        assert client.post("/v1/payments", payment_body()).status_code == 503
    assert site.sql("SELECT position, epoch FROM shard") == [(position, 2)]


async def test_a_deposed_writer_cannot_lower_the_mark_and_a_damaged_one_is_named(tmp_path):
    from infra.event_store.high_water import HighWater, HighWaterFiles
    from infra.settings.base import SettingsError

    (tmp_path / "file").touch()
    files = HighWaterFiles([tmp_path / "file/unusable", tmp_path / "mark"])
    first, late, high = (HighWater(1, position, bytes(32)) for position in (5, 6, 9))
    deposed = await files.open(first)
    successor = await files.open(late)

    successor.advance(high)
    deposed.advance(late)

    assert files.read() == high
    deposed.close()
    successor.close()
    (path,) = (tmp_path / "mark").iterdir()
    path.write_bytes(path.read_bytes().replace(b"9 ", b"8 ", 1))
    with pytest.raises(SettingsError, match="is damaged"):
        files.read()


def test_a_backup_with_an_empty_shard_is_restored_where_its_original_was(tmp_path, postgres):
    with Site(tmp_path, None, postgres) as site:
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{}]
        site.serve()
        site.run("backup", tmp_path / "backup")
        site.merchant(shard=1)
        site.server.stop()
        shutil.rmtree(site.folder)

        site.run("restore", tmp_path / "backup", "--database-url", new_database(postgres))

        assert "This is a restored copy" in site.run("doctor", status=1).stdout


def test_the_doctor_names_a_place_where_the_mark_cannot_be_kept(tmp_path, postgres, monkeypatch):
    def findings():
        checks = site.json("doctor", status=None)["findings"]
        return [each["status"] for each in checks if "high-water mark" in each["check"]]

    (file := tmp_path / "file").touch()
    with Site(tmp_path, None, postgres) as site:
        assert findings() == []

        monkeypatch.setenv("XDG_STATE_HOME", str(file))
        assert site.json("key", "issue")["api_key"]
        assert findings() == ["warning"]

        with site.edit() as settings:
            settings["database"]["high_water_folder"] = str(file)
        assert findings() == ["fault"]


def test_a_new_standby_is_not_behind_the_marks_that_it_copied_from_its_home(tmp_path, postgres):
    with Site(tmp_path, None, postgres) as site:
        site.run("key", "issue")
        with site.edit() as settings:
            settings["database"]["url"] = keep_secret(site.folder, "empty", new_database(postgres))
        assert "behind its high-water mark" in site.run("key", "issue", status=2).stderr
        assert "behind its high-water mark" in site.run("doctor", status=1).stdout

        with site.edit() as settings:
            witness = keep_secret(site.folder, "witness", postgres)
            peer_url = f"http://127.0.0.1:{free_port()}"
            settings["region"] = {"name": "second", "peer_url": peer_url, "witness": witness}

        assert "high-water" not in site.run("doctor", status=None).stdout


async def test_a_mark_can_be_read_by_another_user_and_one_that_cannot_is_named(tmp_path):
    """Root may run a command while the service, which has a user of its own, is stopped."""
    from infra.event_store.high_water import HighWater, HighWaterFiles
    from infra.settings.base import SettingsError

    files = HighWaterFiles([tmp_path])
    (await files.open(HighWater(1, 5, bytes(32)))).close()

    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o644]
    (tmp_path / "odd.mark").mkdir()
    with pytest.raises(SettingsError, match=r"odd\.mark cannot be read"):
        files.read()
