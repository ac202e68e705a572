"""A command that writes is refused outside the home's folder, and says where the home is."""

import asyncio
import subprocess
import sys

import pytest
import typer

from api.cli import build_app
from api.cli.common import service_in
from domain.core.refusals import RefusalError
from domain.merchants.keys import RevokeKey

FREEZE = ("region", "freeze", "--since", "2020-01-01T00:00:00Z")
WRITES = [
    FREEZE,
    ("key", "issue"),
    ("webhooks", "pause", "alpha", "charge.refunded", "--why", "test"),
    ("stream", "seek", "--after", "0"),
    ("provider", "off", "alpha"),
]
# `payouts file` may be a batch's first export, and `provider certify` makes test payments.
HOME_ONLY = {
    "bank": "approve import reject reverse unmatch",
    "beneficiary": "accept-change confirm remove set",
    "cases": "adjust adopt approve assign dismiss match note reject rematch split write-off",
    "close": "day month",
    "dead-letters": "cancel correct redrive settle",
    "fetch": "now skip",
    "fraud": "approve reject",
    "incident": "close note open",
    "journal": "approve post reject reverse write-off",
    "key": "issue revoke",
    "onboard": "balances cut-over payments rule",
    "operators": "add cancel-link disable enable link role",
    "pay-run": "approve",
    "payouts": "approve approve-outcome export file mark reject-outcome",
    "provider": "add auto certify off on retire",
    "redact": "merchant payments",
    "region": "freeze thaw",
    "restored": "check release",
    "secret": "rotate",
    "settlement": "approve reject reverse",
    "stream": "seek",
    "webhooks": "backfill compare pause resume",
    "": "confirm reconcile",
}
NOVEL = """
import typer
from api.cli.common import DirOption
from api.cli.home_only import guard_commands

app = typer.Typer()

@app.command()
def novel(place: DirOption):
    print("ran")

guard_commands(app)
app()
"""


@pytest.fixture(scope="module")
def pair(new_pair):
    pair = new_pair()
    pair.start()
    return pair


def written(region):
    return region.sql(
        "SELECT (SELECT count(*) FROM losses), (SELECT count(*) FROM inbox_pauses),"
        " (SELECT count(*) FROM inbox_actions)"
    )


def assert_refused(region, home):
    for command in WRITES:
        said = region.run(*command, status=2).stderr
        assert f"The home is {home.root.name!r}, at {region.settings.region.peer_url}" in said
    assert written(region) == [(0, 0, 0)]


def commands_of(command, path=()):
    """Those that take a folder."""
    if any("--dir" in each.opts for each in command.params):
        yield " ".join(path)
    for name, each in getattr(command, "commands", {}).items():
        yield from commands_of(each, (*path, name))


def test_a_standby_refuses_to_write_and_still_reads(pair):
    home, standby = pair.settle()

    assert_refused(standby, home)

    said = standby.run("secret", "accept-loss", "--why", "test", "--yes", status=2).stderr
    assert "only at the home" in said
    assert "is the standby" in standby.run("provider", "list").stderr
    assert "standby" not in home.run("provider", "list").stderr


def test_a_command_that_nobody_has_listed_is_refused_at_the_standby(pair):
    home, standby = pair.settle()

    ends = [
        subprocess.run([sys.executable, "-c", NOVEL, "--dir", each.folder], capture_output=True)
        for each in (standby, home)
    ]

    assert [(end.returncode, end.stdout) for end in ends] == [(2, b""), (0, b"ran\n")]


def test_every_command_is_listed_once_as_reading_as_local_or_as_home_only():
    """Add a new command to `api/cli/home_only.py`, or to HOME_ONLY here if it writes."""
    from api.cli.home_only import LOCAL, READING

    writing = [f"{g} {name}".strip() for g, names in HOME_ONLY.items() for name in names.split()]

    commands = commands_of(typer.main.get_command(build_app()))

    assert sorted(commands) == sorted([*READING, *LOCAL, *writing])


def test_a_replaced_home_refuses_before_and_after_it_has_learnt_of_it(pair):
    old, new = pair.settle()
    old.server.kill()
    new.promote()

    assert_refused(old, new)
    assert old.role == "home"
    for link in old.links.values():
        link.cut()
    assert "cannot tell whether it is still the home" in old.run(*FREEZE, status=2).stderr
    old.links["witness"].mend()
    assert f"{new.root.name!r}, at http" in old.run(*FREEZE, status=2).stderr

    pair.mend()
    old.start()
    assert pair.settle() == (new, old)


def test_the_home_takes_commands_while_it_is_not_served(pair):
    home, _ = pair.settle()
    home.server.stop()

    assert home.json("key", "issue")["api_key"]
    file = home.folder / "secrets" / "installation"
    kept = file.read_text()
    file.write_text("0" * 64)
    said = home.run("secret", "accept-loss", "--why", "test", status=2).stderr
    file.write_text(kept)
    assert "add --yes" in said

    home.start()


async def test_a_command_whose_region_is_replaced_while_it_runs_fails_and_says_so(pair):
    old, new = pair.settle()

    async def command():
        async with service_in(old.folder) as service:
            await asyncio.to_thread(new.promote)
            with pytest.raises(RefusalError, match=f"The home is {new.root.name!r}"):
                await service.bus.submit(RevokeKey(key_id="key_" + "0" * 32))

    # It ends so too, since what it wrote beside the log may have come too late to be carried.
    with pytest.raises(RefusalError, match="only at the home"):
        await command()
