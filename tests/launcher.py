"""Runs our programs in processes of their own, forked from one that has already imported them.

Importing takes longer than most commands, and the tests run hundreds. The demos start their
programs the ordinary way, and so do all tests under COUNTERFOIL_TEST_LONG=1.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from multiprocessing import connection, reduction
from pathlib import Path

LONG = os.environ.get("COUNTERFOIL_TEST_LONG") == "1"

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])
# An exit status can be read only once, and starting a process reads those of all the others.
_REAPING = threading.Lock()


def launch(module, *arguments, stdout=None, stderr=None, env=None):
    """Starts `python -m module`. Benchmarks share this, and measure no forked process."""
    arguments = list(map(str, arguments))
    if LONG or "PYTEST_VERSION" not in os.environ:
        command = [sys.executable, "-P", "-m", module, *arguments]
        return subprocess.Popen(command, stdout=stdout, stderr=stderr, env=env)
    return Forked(module, arguments, stdout, stderr, env)


def run_command(*arguments, timeout=200):
    """Runs `counterfoil` to its end."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = launch("api.cli", *arguments, stdout=out, stderr=err)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, out.read(), err.read())


class Forked:
    """As much of `subprocess.Popen` as tests use."""

    def __init__(self, module, arguments, stdout, stderr, env):
        self.args, self.returncode = [module, *arguments], None
        with ExitStack() as ours:
            self.stdout, out = _ends(stdout, 1, ours)
            self.stderr, err = _ends(stderr, 2, ours)
            outputs = {1: _Passed(out), 2: _Passed(err)}
            surroundings = (dict(os.environ if env is None else env), Path.cwd(), outputs)
            self._process = _FORKS.Process(
                target=_become, args=(self.args, *surroundings), daemon=True
            )
            with _REAPING:
                self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdout, self.stderr)):
            pipe.close()
        self.wait()

    def poll(self):
        with _REAPING:
            self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None and not connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _ends(output, inherited, ours):
    """What we read, if it is a pipe, and the descriptor that the child writes."""
    if output != subprocess.PIPE:
        return None, output.fileno() if output else inherited
    reading, writing = os.pipe()
    ours.callback(os.close, writing)
    return os.fdopen(reading, "rb"), writing


class _Passed:
    """A descriptor, which reaches the child as its own copy."""

    def __init__(self, descriptor):
        self._descriptor = descriptor

    def __reduce__(self):
        return _received, (reduction.DupFd(self._descriptor),)


def _received(copy):
    return copy.detach()


def _become(argv, environment, directory, outputs):
    # Being a daemon ends it with the test run, but would forbid it children of its own.
    multiprocessing.current_process().daemon = False
    # A shell's background jobs ignore Ctrl-C, and the tests may be run as one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    for descriptor, passed in outputs.items():
        os.dup2(passed, descriptor)
        os.close(passed)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__")
