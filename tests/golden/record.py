"""`python -m tests.golden.record VERSION` keeps an installation as this release writes it.

Run it once, at the release's commit, and delete `unreleased/`. Never record a release again.
"""

import json
import lzma
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

from domain.core.catalog import EVENTS
from infra.event_store.rows import COLUMNS, Row
from infra.kafka.envelope import to_message
from infra.postgres.cluster.users import private_cluster
from tests.devtools.sandbox.process import SandboxProcess
from tests.golden import kept, story
from tests.launcher import run_command
from tests.site import Site
from tests.vault.support import VaultProcess

_KEPT = "installation vault files backup vault-backup database.dump stream.jsonl names.json"


def write_stream(site):
    """Both shards' events as Kafka messages."""
    with (site.root / "stream.jsonl").open("w") as file:
        for shard in story.shards_of(site):
            for row in site.sql(f"SELECT {COLUMNS} FROM {shard}.events ORDER BY position"):
                key, value, headers = to_message(Row._make(row))
                print(json.dumps([key.decode(), value.decode(), headers]), file=file)


def without_local_files(member):
    is_local = member.name.endswith(("database_url", ".log"))
    return None if is_local else member


def record_installation(root, postgres, target):
    database = kept.new_database(postgres)
    with ExitStack() as stack:
        site = stack.enter_context(Site(root, stack.enter_context(SandboxProcess()), database))
        vault = VaultProcess(root / "vault")
        link = "--dir", vault.folder, "--installation", site.folder, "--url", vault.url
        run_command("vault", "link", *link).check_returncode()
        (vault.folder / "database_url").write_text(database)
        vault.start()
        stack.callback(vault.stop)
        (root / "names.json").write_text(json.dumps(story.tell(site)))
        if missing := [topic for topic in EVENTS if not story.count(site, topic)]:
            raise SystemExit(f"The story wrote none of these: {', '.join(missing)}")
        write_stream(site)
        site.run("backup", root / "backup")
        run_command("backup", root / "vault-backup", "--dir", vault.folder).check_returncode()
        for backup in ("backup", "vault-backup"):
            # The folder that it was made from is this run's own, and means nothing elsewhere.
            manifest = root / backup / "manifest.json"
            manifest.write_text(manifest.read_text().replace(str(root), "/srv/counterfoil-kept"))
        dump = "--format=custom", "--compress=0", f"--file={root / 'database.dump'}"
        kept.run_postgresql_program("pg_dump", *dump, database)
    target.mkdir()
    with tarfile.open(target / kept.ARCHIVE, "w:xz") as archive:
        for name in _KEPT.split():
            archive.add(root / name, name, filter=without_local_files)


def record_expected(root, postgres, target):
    """What this release itself makes of the kept installation."""
    with kept.opened(target.name, root, postgres) as site:
        expected = {"reports": site.reports, "history": kept.history(site)}
        expected["bank_file"] = kept.finish_work(site)
        expected["finished_balances"] = kept.balances(site)
        site.run("audit", "verify")
    (target / kept.EXPECTED).write_bytes(lzma.compress(json.dumps(expected).encode()))


def main(version):
    with tempfile.TemporaryDirectory() as folder, private_cluster(Path(folder) / "pg") as postgres:
        for step in (record_installation, record_expected):
            step(Path(tempfile.mkdtemp(dir=folder)), postgres, kept.HERE / version)


if __name__ == "__main__":
    main(sys.argv[1])
