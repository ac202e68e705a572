"""The `counterfoil` command, and the list of its subcommands."""

import atexit
import gc
import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from api.cli.home_only import guard_commands

# Each command, and the module whose `register(app)` adds it. The modules are named rather than
# imported, because importing only the one that is needed halves the time to start.
COMMANDS = {
    "audit": "audit",
    "backup": "backup",
    "bank": "bank",
    "restore": "backup",
    "restored": "backup",
    "cases": "cases",
    "close": "close",
    "confirm": "confirm",
    "dead-letters": "dead_letters",
    "demo": "demo",
    "doctor": "doctor",
    "explain": "explain",
    "export": "export",
    "fetch": "fetch",
    "fraud": "fraud",
    "incident": "incident",
    "journal": "journal",
    "key": "keys",
    "onboard": "onboarding",
    "operators": "operators",
    "payouts": "payouts",
    "pay-run": "pay_runs",
    "beneficiary": "beneficiaries",
    "provider": "providers",
    "reconcile": "reconcile",
    "redact": "redact",
    "region": "region",
    "reload": "reload",
    "replay": "replay",
    "report": "reports",
    "init": "running",
    "serve": "running",
    "sandbox": "running",
    "secret": "secret",
    "settlement": "settlement",
    "simulate": "simulate",
    "status": "status",
    "stream": "stream",
    "vault": "vault",
    "webhooks": "webhooks",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        # This import is slow, so other commands do without it.
        from importlib.metadata import version

        print(f"counterfoil {version('counterfoil')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Show the version and exit.")


def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """A payment and ledger service. To see it work, run `counterfoil demo`."""


def build_app(first_argument: str = "") -> typer.Typer:
    """Loads only the command that the argument names, or every command if it names none."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        # Typer's own tracebacks print local variables, and those can be keys.
        pretty_exceptions_enable=False,
    )
    if first_argument != "--version":
        needed = [COMMANDS[first_argument]] if first_argument in COMMANDS else COMMANDS.values()
        for module in dict.fromkeys(needed):
            import_module(f"{__name__}.{module}").register(app)
    guard_commands(app)
    return app


def main() -> None:
    # Otherwise Python spends 0.4 s on collecting garbage as it exits.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout.buffer, io.RawIOBase):
        # Under PYTHONUNBUFFERED, Python drops the rest of a short write, which cuts off an export.
        buffered = io.BufferedWriter(io.FileIO(sys.stdout.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(
            buffered, sys.stdout.encoding, sys.stdout.errors, line_buffering=True
        )
    # Importing makes many objects and little garbage, so collecting would only delay the start.
    gc.disable()
    app = build_app(*sys.argv[1:2])
    gc.freeze()
    gc.enable()
    app(prog_name="counterfoil")
