"""`counterfoil region`: a home, its standby, and changing which is which."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    fail,
    print_json,
    print_result,
    progress_bar,
    service_in,
)
from api.cli.times import TimeOption
from domain.core.refusals import conflict
from infra.clock import system_clock
from infra.regions import comparison, pairing, rejoining
from infra.regions import freeze as freezing
from infra.regions.failback import promotion_for
from infra.regions.promotion import Loss
from infra.regions.role_changes import one_at_a_time
from infra.regions.shard_state import read_shard_state
from infra.regions.status import status as survey
from infra.regions.tail import Tail, tails
from infra.regions.takeover import loss_document, loss_sentence, require_ready_to_take_over
from service.recovery import unfreezer
from service.wiring import paired_shards_in

CheckedOption = Annotated[
    bool,
    typer.Option(
        "--checked",
        help="You have compared payouts with the bank, and reconciled the providers that cannot be "
        "listed.",
    ),
]
BankFilesOption = Annotated[
    Path | None,
    typer.Option(help="A folder with every payout file that the bank got since the loss began."),
]


def register(app: typer.Typer) -> None:
    group = add_group(
        app, "region", "Manage the home region and its standby: status, failover and recovery."
    )
    add_commands(group, pair, status, promote, rejoin, compare, freeze, thaw)


def _print_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


async def pair(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Register this region with the witness as the home. Repeat it for a new witness or shard."""
    async with paired_shards_in(folder) as shards:
        epoch = await pairing.pair(shards)
    print_result({"epoch": epoch}, f"This region is the home, at epoch {epoch}.", as_json=as_json)


async def status(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show each region's role, the replication lag, and whether the standby could take over.

    Exits with 1 on any problem.
    """
    async with paired_shards_in(folder) as shards:
        found = await survey(shards)
    print_result(found, "\n".join(_status_lines(found)), as_json=as_json)
    raise typer.Exit(0 if found["ok"] else 1)


def _status_lines(found: dict[str, Any]) -> list[str]:
    def shown(value: object) -> object:
        words = {"None": "unknown", "True": "yes", "False": "no"}
        return words.get(str(value), value)

    def fields(document: dict[str, Any]) -> str:
        return ", ".join(
            f"{name.replace('_', ' ')} {f'({fields(v)})' if isinstance(v, dict) else shown(v)}"
            for name, v in document.items()
            if not isinstance(v, list)
        )

    role = "{name} is {role} at epoch {epoch}"
    return [
        f"{role.format(**found)}, in domain {found['domain']}.",
        f"{role.format(**found['other'])}." if found["other"] else "The other region is unknown.",
        f"Mode: {found['mode']}. Protected: {shown(found['protected'])}.",
        *(f"{fields(shard).capitalize()}." for shard in found["shards"]),
        *([f"Standby: {fields(found['standby'])}."] if found["standby"] else []),
        *_promotion_lines(found["promotion"]),
        *map(_tail_line, found["tails"]),
        *(f"PROBLEM: {problem}" for problem in found["problems"]),
    ]


def _promotion_lines(answer: dict[str, Any] | None) -> list[str]:
    if answer is None or answer["refusal"]:
        return []
    return list(map(loss_sentence, answer["loss"])) or ["A promotion now would lose nothing."]


async def promote(
    folder: DirOption = DEFAULT_DIR,
    accept_loss: Annotated[
        bool,
        typer.Option("--accept-loss", help="Continue even if acknowledged writes may be lost."),
    ] = False,
    home_is_off: Annotated[
        bool,
        typer.Option("--home-is-off", help="With a new witness: you have stopped the old home."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Fail over: make this region the home. Nothing is lost if the old home can be reached."""

    def accept(losses: list[Loss], otherwise: str) -> None:
        for loss in losses:
            _print_progress(loss_sentence(loss_document(loss)))
        if losses and not accept_loss:
            if as_json:
                print_json({"promoted": False, "loss": list(map(loss_document, losses))})
            fail(f"{otherwise} Bring the old home or Kafka back, or give --accept-loss.", 1)

    async with paired_shards_in(folder) as shards, one_at_a_time(shards[0].database):
        promotion, losses = await promotion_for(shards, actor(), _print_progress), []
        if await promotion.prepare():
            await require_ready_to_take_over(shards)
            foreseen = await promotion.predict_losses(home_is_off=home_is_off)
            accept(foreseen, "Nothing has been changed.")
            if not foreseen:
                _print_progress("Nothing that was acknowledged will be lost.")
            if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
                typer.confirm(f"Make {shards[0].name} the home?", abort=True, err=True)
                # Check again, because the operator may have taken a long time to confirm.
                await require_ready_to_take_over(shards)
            fenced = "The old home is locked out, so no region takes writes now."
            losses = await promotion.carry_out(lambda found: accept(found, fenced))
        if not (await read_shard_state(shards[0].database)).lease_left:
            _print_progress("It takes payments once `counterfoil serve` runs here.")
    epoch = promotion.epoch
    if losses:
        _print_progress(
            "Payouts and earlier unfinished payments are frozen until `counterfoil region thaw`."
        )
    document = {"epoch": epoch, **({"loss": list(map(loss_document, losses))} if losses else {})}
    print_result(document, f"This region is the home, at epoch {epoch}.", as_json=as_json)


async def rejoin(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Turn a former home into the standby, and list its events that were never replicated.

    `serve` does this automatically.
    """
    async with paired_shards_in(folder) as shards:
        for shard in shards:
            await rejoining.rejoin(shard)
        found = [tail for shard in shards for tail in await tails(shard.database)]
    text = "\n".join(map(_tail_line, found)) or "Nothing is kept aside."
    print_result({"tails": found}, text, as_json=as_json)


def _tail_line(tail: Tail) -> str:
    certainty = "may have been" if tail["may_have_been_acknowledged"] else "were never"
    return (
        f"Shard {tail['shard']} keeps {tail['events']:,} void events of epoch {tail['epoch']} in "
        f"the schema {tail['schema']}, after position {tail['after_position']:,}. They {certainty} "
        "acknowledged."
    )


async def compare(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """At the standby, compare the whole log with the home's. Exits with 1 if they differ."""
    async with paired_shards_in(folder) as shards:
        if (await read_shard_state(shards[0].database)).role != "standby":
            raise conflict("not_a_standby", "Run this at the standby.")
        with progress_bar("Comparing") as report:
            found = [
                await comparison.compare(shard, everything=True, progress=report)
                for shard in shards
            ]
    events = sum(each.until for each in found)
    differences = [difference for each in found for difference in each.differences]
    lines = [
        f"{d.book} differs in the hour from {d.hour}: {d.events_here:,} events here, "
        f"{d.events_there:,} at the home."
        for d in differences
    ]
    document = {"events": events, "differences": [each._asdict() for each in differences]}
    print_result(document, "\n".join(lines) or f"All {events:,} events agree.", as_json=as_json)
    raise typer.Exit(1 if differences else 0)


async def freeze(since: TimeOption, folder: DirOption = DEFAULT_DIR) -> None:
    """Suspend payouts and unfinished payments after a data loss.

    After a restore, `restored hold` is safer.
    """
    now = system_clock()
    if since > now:
        fail("--since is the time of the backup, which cannot be in the future.")
    # Open the full service, so that the freeze is replicated even if no server is running.
    async with service_in(folder) as service:
        for shard in service.shards:
            await freezing.freeze(shard.database, since, now, actor())
    print("Payouts and earlier unfinished payments are frozen until `counterfoil region thaw`.")


async def thaw(
    folder: DirOption = DEFAULT_DIR,
    checked: CheckedOption = False,
    bank_files: BankFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Recover lost charges from the providers, then resume payouts and unfinished payments."""
    async with service_in(folder) as service:
        with progress_bar("Checking the providers") as report:
            found = await unfreezer(service).check_and_unfreeze(
                actor(), report, confirmed=checked, bank_files=bank_files
            )
    text = found["left_to_do"] or "Nothing is frozen."
    print_result(
        found, f"Checked {found['listed']:,} of the providers' objects. {text}", as_json=as_json
    )
    raise typer.Exit(1 if found["frozen"] else 0)
