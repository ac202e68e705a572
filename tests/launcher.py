"""Runs `counterfoil` in a process of its own, forked from one that has already imported it.

Importing takes longer than most commands, and the tests run hundreds. Servers and the demo are
started the ordinary way.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])


def _command(arguments, environment, directory, scratch):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(scratch, name), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", closefd=False) for fd in (1, 2))
    sys.argv = ["counterfoil", *arguments]

    from api.cli import main

    main()


def run_command(*arguments, timeout=200):
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as scratch:
        process = _FORKS.Process(
            target=_command, args=(arguments, dict(os.environ), Path.cwd(), scratch)
        )
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        out, err = (Path(scratch, name).read_text() for name in ("out", "err"))
    return subprocess.CompletedProcess(arguments, process.exitcode, out, err)
