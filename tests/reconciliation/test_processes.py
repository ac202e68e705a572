"""One file, read and booked by several processes."""

import json
import os
import signal
import subprocess
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing import Pipe
from operator import gt
from pathlib import Path
from tempfile import TemporaryFile

import pytest

from benchmarks.reconcile import is_ours, write_file
from benchmarks.seeding import seed
from reconciliation.importing.importer import check_file
from reconciliation.importing.parallel_reading import (
    ParallelReader,
    ReadingInterruptedError,
    read_share,
)
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import read
from reconciliation.readers.options import ReadOptions
from reconciliation.readers.tables import file_version
from tests.launcher import launch
from tests.site import eventually

HEADER = "balance_transaction_id,currency,gross,fee,net,reporting_category,available_on_utc\n"
OPTIONS = ReadOptions(on_available=lambda key, time: None)


def save(path, count, changes=None):
    rows = {n: f"txn_{n},usd,1.00,0.10,0.90,charge,2024-03-01" for n in range(count)}
    path.write_text(HEADER + "".join(f"{row}\n" for row in (rows | (changes or {})).values()))
    return path


def in_parallel(paths, read=read_share):
    """Three threads stand for the processes. Returns each file's summary and chunks."""

    def work(end, number):
        with end, suppress(OSError):
            read(end, number, 3, paths, OPTIONS)

    versions, children = {path: file_version(path) for path in paths}, []
    with ExitStack() as stack:
        for number in range(3):
            ours, theirs = Pipe()
            thread = threading.Thread(target=work, args=(theirs, number))
            thread.start()
            stack.callback(thread.join)
            children.append(stack.enter_context(ours))
        reader = ParallelReader(children, stack.enter_context(TemporaryFile()), versions)
        files = [reader.check(path, "stripe", OPTIONS, lambda *_: None) for path in paths]
        return [(file.summary, list(file.spooled())) for file in files]


def test_several_processes_read_what_one_does(tmp_path):
    paths = [save(tmp_path / f"{count}.csv", count) for count in (0, 250, 1, 750, 1_001)]
    for path, (summary, chunks) in zip(paths, in_parallel(paths), strict=True):
        available = {}
        lines = list(read(path, replace(OPTIONS, on_available=available.__setitem__)))
        assert summary == check_file(path, "stripe", OPTIONS).summary
        assert [line for some, _ in chunks for line in some] == lines
        assert {key: at for _, some in chunks for key, at in some.items()} == available


@pytest.mark.parametrize(
    "changes",
    [
        {300: "txn_a,usd,x,0,0,charge,", 600: "txn_b,xxz,1,0,1,charge,"},
        {600: "txn_a,usd,1,0,1,charge,,more", 800: "txn_b,xxz,1,0,1,charge,"},
        {260: "TXN_a,usd,1,0,1,charge,", 255: "txn_3,usd,2,0,2,charge,"},
        {500: "TXN_a,usd,1,0,1,charge,"},
    ],
)
def test_several_processes_report_the_first_error_as_one_does(tmp_path, changes):
    path = save(tmp_path / "damaged.csv", 900, changes)
    with pytest.raises(SettlementFileError) as alone:
        check_file(path, "stripe", OPTIONS)
    with pytest.raises(SettlementFileError) as together:
        in_parallel([path])
    assert str(together.value) == str(alone.value)


def test_a_reader_that_ends_early_is_not_taken_for_the_end_of_the_file(tmp_path):
    def second_dies(end, number, *rest):
        if number != 1:
            read_share(end, number, *rest)

    with pytest.raises(ReadingInterruptedError):
        in_parallel([save(tmp_path / "lines.csv", 600)], second_dies)


def children_of(pid):
    return [int(x) for x in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds processes in /proc")
def test_an_import_outlives_its_children_and_they_do_not_outlive_it(new_site):
    site, path = new_site, new_site.root / "lines.csv"
    with site.edit() as settings:
        settings["database"]["more_shards"] = [{}]
    seed(site.folder, 300, is_ours)
    write_file(path, range(300))
    command = ["reconcile", "--dir", site.folder, "--provider", "alpha", "--processes", 2]

    def terms():
        schemas = map(site.settings.database.schema_of, range(2))
        return [site.sql(f"SELECT term FROM {each}.shard")[0][0] for each in schemas]

    def start(stack):
        """Returns once every shard has a writer."""
        before = terms()
        process = launch("api.cli", *command, "--json", path, stdout=subprocess.PIPE)
        stack.enter_context(process)
        stack.callback(process.kill)
        eventually(lambda: all(map(gt, terms(), before)))
        return process, children_of(process.pid)

    with ExitStack() as stack:
        with site.connect() as gate, gate.transaction():
            # No import can get past its first query while this lock is held.
            gate.execute("LOCK settlement_files")
            interrupted, children = start(stack)
            for pid in (*children, interrupted.pid):
                os.kill(pid, signal.SIGINT)
            assert (interrupted.wait(60), len(children)) == (130, 2)
            assert not any(Path(f"/proc/{pid}").exists() for pid in children)

            bereft, children = start(stack)
            for pid in children:
                os.kill(pid, signal.SIGKILL)
        outcome = json.loads(bereft.stdout.read())
    assert [outcome[name] for name in ("lines", "matched", "case_count")] == [300, 297, 3]
    assert site.json("audit", "verify")["problems"] == []
