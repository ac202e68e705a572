import pytest
from structlog.testing import capture_logs
from typer.testing import CliRunner

from api.cli import build_app


@pytest.fixture
def counterfoil(monkeypatch):
    """Runs a command in this process, which saves a second of imports each time."""
    # It would point this process's logs at streams that are closed when the command ends.
    monkeypatch.setattr("api.cli.common.configure_logs", lambda level: None)

    def run(*words, status=0):
        with capture_logs():
            done = CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    return run
