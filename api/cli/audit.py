"""`audit verify` and `replay`."""

import typer

from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, print_json, progress_bar, run
from api.service import open_database
from infra.installation import Installation
from infra.reading.rebuild import rebuild
from reconciliation.audit import Verdict, verify_shard


def register(app: typer.Typer) -> None:
    audit = typer.Typer(help="Prove the books against the log.", no_args_is_help=True)
    audit.command()(verify)
    app.add_typer(audit, name="audit")
    app.command()(replay)


def verify(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Check hash chains, journal entries and read models. Exits with 1 on any problem."""

    async def work() -> Verdict:
        async with open_database(Installation.load(folder)) as database:
            with progress_bar("Verifying") as progress:
                return await verify_shard(database, progress)

    verdict = run(work())
    if as_json:
        problems = [problem._asdict() for problem in verdict.problems]
        print_json({"ok": verdict.ok, "events": verdict.events, "problems": problems})
    else:
        for problem in verdict.problems:
            print(f"{problem.kind}: {problem.detail}")
        found = "no problems" if verdict.ok else f"{len(verdict.problems)} problems"
        print(f"Verified {verdict.events:,} events: {found}.")
    raise typer.Exit(0 if verdict.ok else 1)


def replay(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Rebuild the read models from the log, beside the live ones, and swap them in."""

    async def work() -> int:
        async with open_database(Installation.load(folder)) as database:
            with progress_bar("Replaying") as progress:
                return await rebuild(database, progress)

    events = run(work())
    if as_json:
        print_json({"events": events})
    else:
        print(f"Rebuilt the read models from {events:,} events.")
