"""Imports that are killed, or that run at once, with and without a service."""

import json
import subprocess

from benchmarks.reconcile import is_ours, write_file
from benchmarks.seeding import facts_of, seed
from tests.launcher import launch
from tests.log import gate_before
from tests.reconciliation.support import assert_books_hold, kinds, open_cases, totals, upload
from tests.site import eventually

LINES = 750


def start(site, path):
    command = ["reconcile", "--dir", site.folder, "--provider", "alpha", "--json", path]
    return launch("api.cli", *command, stdout=subprocess.PIPE)


def kill_between_claiming_and_posting(site, path):
    """Posting waits at a lock, so that the kill lands between the two commits."""
    with site.connect() as gate:
        gate.execute("SELECT pg_advisory_lock(hashtext(current_schema))")
        body = gate_before("payment.settled.v1", "hashtext(current_schema)")
        gate.execute(
            f"CREATE FUNCTION {site.schema}.gate() {body}; CREATE TRIGGER gate"
            f" AFTER INSERT ON event_log FOR EACH ROW EXECUTE FUNCTION {site.schema}.gate()"
        )
        with start(site, path) as process:
            waiting = (
                "SELECT FROM pg_locks WHERE NOT granted AND objid = hashtext(current_schema)::oid"
            )
            eventually(lambda: gate.execute(waiting).rowcount)
            process.kill()
    site.sql(f"DROP FUNCTION {site.schema}.gate CASCADE")


def count(site, topic):
    return site.sql("SELECT count(*) FROM events WHERE topic = %s", topic)[0][0]


def test_each_line_is_booked_once_whoever_is_killed_or_joins_in(new_site):
    site, first, second = new_site, new_site.root / "first.csv", new_site.root / "second.csv"
    seed(site.folder, 2 * LINES, is_ours)
    write_file(first, range(LINES))
    write_file(second, range(LINES, 2 * LINES))
    ours = [number for number in range(2 * LINES) if is_ours(number)]

    # With no service: one import is killed, and two more then run at once.
    kill_between_claiming_and_posting(site, first)
    claimed = count(site, "line.claimed.v1")
    assert 0 < claimed < LINES and count(site, "payment.settled.v1") == 0
    with start(site, first) as one, start(site, first) as other:
        outcomes = [json.loads(process.stdout.read()) for process in (one, other)]
    assert (one.returncode, other.returncode) == (1, 1)
    assert [kinds(outcome["cases"]) for outcome in outcomes] == 2 * [7 * ["unknown_line"]]
    assert count(site, "line.claimed.v1") == LINES
    assert count(site, "payment.settled.v1") == LINES - 7

    # A service finishes by itself what a killed import had claimed.
    kill_between_claiming_and_posting(site, second)
    with site.edit() as settings:
        settings["reconciliation"] = {"sweep_seconds": 0.2}
    site.serve()
    eventually(lambda: count(site, "payment.settled.v1") > LINES)
    assert [file["complete"] for file in site.admin.everything("/v1/settlement_files")] == [
        False,
        True,
    ]

    # With the service: a command is killed in mid-file, and an upload meets another command.
    claimed = count(site, "line.claimed.v1")
    with start(site, second) as process:
        eventually(lambda: count(site, "line.claimed.v1") > claimed)
        process.kill()
    with start(site, second) as process:
        upload(site, "alpha", second.read_bytes())
        assert len(json.loads(process.stdout.read())["cases"]) == 8

    assert kinds(open_cases(site)) == 15 * ["unknown_line"]
    assert totals(site, "provider_receivable:alpha") == totals(site, "merchant_pending") == {}
    booked = (
        totals(site, "provider_settled:alpha")["USD"] + totals(site, "provider_fees:alpha")["USD"]
    )
    assert booked + totals(site, "unmatched:alpha")["USD"] == sum(facts_of(n)[1] for n in ours)
    assert_books_hold(site)
    assert site.server.errors() == []
