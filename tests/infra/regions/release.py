"""Runs the programs of the last release, from the repository's history."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

COMMIT = "a1603c8"

_PACKAGES = ("api", "domain", "infra", "orchestration", "projections", "reconciliation", "vault")


def unpack(folder):
    """Returns a function like `tests.launcher.launch`. Skips the test if there is no history."""
    command = ["git", "-C", Path(__file__).parents[3], "archive", COMMIT, *_PACKAGES]
    try:
        archive = subprocess.run(command, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"The repository's history lacks the last release, {COMMIT}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")

    def launch(module, *arguments, env=None, **outputs):
        env = {**(env or os.environ), "PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        return subprocess.Popen(command, env=env, **outputs)

    return launch
