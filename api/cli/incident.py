"""`counterfoil incident`."""

import secrets
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, actor, print_json, service_in
from api.cli.reports import FormatOption, print_report
from api.cli.times import TimeOrNowOption, parse_time
from domain.core.refusals import not_found
from domain.operations.incidents import Affected, CloseIncident, Impact, NoteIncident, OpenIncident
from finance.reports.formats import printable
from finance.reports.incident import Grouping, incident
from operations.status import incident_document
from projections import incident_log
from projections.paging import PageRequest
from service.parts import Service

IdArgument = Annotated[str, typer.Argument(metavar="ID", help="The incident's id: inc_...")]
NoteOption = Annotated[str, typer.Option("--note", help="For the public status page.")]
WhyOption = Annotated[str, typer.Option("--why", help="The reason, which is not published.")]


def register(app: typer.Typer) -> None:
    group = add_group(app, "incident", "Publish incidents on the status page.")
    add_commands(
        group, ("open", open_incident), note, close, show, report, ("list", list_incidents)
    )


def _heading(document: dict[str, Any]) -> str:
    began = document["started_at"][:19]
    return f"{document['id']}  {document['status']:6}  {began}Z  {printable(document['title'])}"


async def _read(service: Service, incident_id: str) -> dict[str, Any]:
    found = await service.reads.query(incident_log.incident, incident_id)
    if found is None:
        raise not_found("incident")
    return incident_document(found, public=False)


async def _show(
    folder: Path, wanted: str | OpenIncident | NoteIncident | CloseIncident, as_json: bool
) -> None:
    before = None
    async with service_in(folder) as service:
        if isinstance(wanted, NoteIncident):
            before = await _read(service, wanted.streams()[0])
        name = wanted if isinstance(wanted, str) else (await service.bus.submit(wanted)).id
        document = await _read(service, name)
    if before == document:
        message = "Nothing was added: the last note says the same. --repeat adds it anyway."
        print(message, file=sys.stderr)
    if as_json:
        print_json(document)
        return
    print(_heading(document))
    for each in document["notes"]:
        print(printable(f"  {each['at'][:19]}Z  {each['kind']} by {each['actor']}: {each['why']}"))
        print(*(f"    {printable(line)}" for line in each["note"].splitlines()), sep="\n")


async def open_incident(
    title: Annotated[str, typer.Argument(help="For the public status page.")],
    text: NoteOption,
    why: WhyOption,
    impact: Annotated[
        Impact, typer.Option(help="The status to show. With none, it is only a notice.")
    ] = "delayed",
    affects: Annotated[
        Affected, typer.Option(help="With refunds, payments are still shown as operational.")
    ] = "payments",
    started: TimeOrNowOption = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Put an incident on the status page. What you write cannot be erased."""
    command = OpenIncident(
        actor=actor(),
        key=secrets.token_hex(16),
        title=title,
        note=text,
        why=why,
        impact=impact,
        affects=affects,
        started_at=started,
    )
    await _show(folder, command, as_json)


async def note(
    incident_id: IdArgument,
    text: NoteOption,
    why: WhyOption,
    repeat: Annotated[
        bool, typer.Option("--repeat", help="Add it even if it repeats the last note.")
    ] = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Publish an update on an incident, open or closed."""
    command = NoteIncident(
        actor=actor(), incident_id=incident_id, note=text, why=why, repeat=repeat
    )
    await _show(folder, command, as_json)


async def close(
    incident_id: IdArgument,
    text: NoteOption,
    why: WhyOption,
    started: Annotated[
        int | None, typer.Option(parser=parse_time, metavar="TIME", help="Correct the start time.")
    ] = None,
    ended: TimeOrNowOption = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Close an incident. Its report covers the time from its start to its end."""
    command = CloseIncident(
        actor=actor(),
        incident_id=incident_id,
        note=text,
        why=why,
        started_at=started,
        ended_at=ended,
    )
    await _show(folder, command, as_json)


async def show(
    incident_id: IdArgument, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Show an incident's notes, with who wrote each and why."""
    await _show(folder, incident_id, as_json)


async def list_incidents(
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The most to show.")] = 20,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """List the latest incidents."""
    async with service_in(folder) as service, service.reads.fresh() as connection:
        page = await incident_log.incidents(connection, PageRequest(limit))
    documents = [incident_document(row, public=False) for row in page.rows]
    if as_json:
        print_json({"data": documents})
    else:
        print("\n".join(map(_heading, documents)) or "There have been no incidents.")


def report(
    incident_id: IdArgument,
    by: Annotated[Grouping, typer.Option(help="With total, no merchant is named.")] = "merchant",
    folder: DirOption = DEFAULT_DIR,
    form: FormatOption = "table",
    as_json: JsonOption = False,
) -> None:
    """Report the merchants and amounts that an incident affected, by currency and outcome."""
    in_rows = form == "csv" and not as_json
    make = partial(incident, incident_id=incident_id, by=by, window_in_rows=in_rows)
    print_report(folder, make, form, as_json)
