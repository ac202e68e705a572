"""Caps on a process's memory and CPU time. They are guards, far above what the work should need."""

import multiprocessing
import resource
import sys
from pathlib import Path

import pytest

MEBIBYTE = 2**20

needs_caps = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these caps")


def _status(pid, name):
    lines = Path("/proc", str(pid), "status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{name}:"))


def peak_memory(pid):
    return _status(pid, "VmHWM")


def cap(pid, mebibytes, cpu_seconds):
    """Lets a process of ours grow by so much. Data, unlike address space, leaves out reserves."""
    most = _status(pid, "VmData") + mebibytes * MEBIBYTE
    resource.prlimit(pid, resource.RLIMIT_DATA, (most, most))
    resource.prlimit(pid, resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))


def _work(pipe, mebibytes, cpu_seconds, function, arguments):
    cap(multiprocessing.current_process().pid, mebibytes, cpu_seconds)
    try:
        pipe.send((function(*arguments), None))
    except Exception as error:
        pipe.send((None, error))


def capped(function, *arguments, mebibytes=128, cpu_seconds=20):
    """Returns or raises what the function does in a process of its own."""
    forks = multiprocessing.get_context("forkserver")
    ours, theirs = forks.Pipe(duplex=False)
    process = forks.Process(
        target=_work, args=(theirs, mebibytes, cpu_seconds, function, arguments)
    )
    process.start()
    theirs.close()
    try:
        result, error = ours.recv()
    except EOFError:
        process.join()
        pytest.fail(f"it passed a cap, and ended with status {process.exitcode}")
    finally:
        ours.close()
        process.kill()
        process.join()
    if error:
        raise error
    return result
