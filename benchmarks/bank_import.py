"""`counterfoil bank import` on a small and a large camt.053 statement.

Of each hundred entries, one is a case, `--payouts` each pay an exported payout, and a rule books
the rest. Each statement is imported by the real command, with no service running, until its read
models have caught up.
"""

import argparse
import json
import tempfile
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path

import uvloop

from benchmarks.pay_run import ANN, DETAILS, funded_merchant
from benchmarks.reconcile import timed
from domain.core.ids import derive_id
from domain.payouts.commands import RequestPayout
from domain.payouts.payout import PAYOUT
from finance.payouts.withholding import each_of
from infra.settings.installation import Installation
from service import finance
from service.wiring import open_service
from tests.finance.bank.statements import SETTINGS, Entry, camt
from tests.site import Site

# A merchant has 50.00 EUR, which covers this many payouts.
_PAYOUTS_EACH = 100


def payout_of(number: int) -> tuple[str, int]:
    book = funded_merchant(number // _PAYOUTS_EACH).merchant_id
    return derive_id(PAYOUT, book, str(number)), 1 + number % 49


def entry_of(number: int, share: int) -> Entry:
    hundreds, place = divmod(number, 100)
    if place < share:
        payout_id, amount = payout_of(hundreds * share + place)
        return Entry(-amount, party="Shop", iban=DETAILS.iban, payouts=((payout_id, -amount),))
    if place == 99:
        return Entry(1_000 + number, f"Invoice {number}", party="Example Trading")
    return Entry(-1 - number % 300, f"Account fee {number}", bank_reference=str(number))


async def _export_payouts(folder: Path, count: int) -> None:
    async with open_service(Installation.load(folder), serving=False) as service:
        payouts = finance.payout_service_of(service)

        async def request(first: int) -> None:
            merchant = await service.bus.submit(funded_merchant(first // _PAYOUTS_EACH))
            await payouts.set_beneficiary(ANN, merchant.id, "EUR", DETAILS)
            for key, amount in map(payout_of, range(first, min(count, first + _PAYOUTS_EACH))):
                await service.bus.submit(
                    RequestPayout(payout_id=key, amount=amount, currency="EUR")
                )

        await each_of(range(0, count, _PAYOUTS_EACH), request)
        await payouts.pay_run(ANN, folder / "sent", lambda *_: None)
        for shard in service.shards:
            await shard.reads.catch_up()


def export_payouts(folder: Path, count: int) -> None:
    uvloop.run(_export_payouts(folder, count))


def import_statement(site: Site, numbers: range, share: int) -> float:
    path, day = site.root / "statement.xml", str(datetime.now(UTC).date())
    closing = sum(entry_of(number, share).amount for number in numbers)
    empty = camt(day, 0, closing=closing)
    head, end, tail = empty.partition("</Stmt>")
    with path.open("w") as file:
        file.write(head)
        file.writelines(entry_of(number, share).xml(day) for number in numbers)
        file.write(end + tail)
    output, seconds = timed(
        ["bank", "import", "--dir", site.folder, "--json", path], len(numbers), "entries"
    )
    outcome, cases = json.loads(output), sum(number % 100 == 99 for number in numbers)
    if (outcome["matched"], outcome["case_count"]) != (len(numbers) - cases, cases):
        raise RuntimeError(f"{outcome['matched']} matched, with {outcome['case_count']} cases")
    return seconds


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=100_000)
    parser.add_argument("--large", type=int, default=1_000_000)
    parser.add_argument("--payouts", type=int, choices=range(100), default=10, metavar="0..99")
    options = parser.parse_args(argv)
    seconds = []
    for count in (options.small, options.large):
        with tempfile.TemporaryDirectory() as folder, Site(Path(folder), None) as site:
            with site.edit() as settings:
                settings.update(SETTINGS)
                settings["database"]["more_shards"] = [{}]
                settings["reconciliation"] = {"approval_thresholds": {"*": 10**12}}
            with Installation.load(site.folder).database():
                payouts = sum(number % 100 < options.payouts for number in range(count))
                # A child inherits its parent's peak memory, so this process must stay small.
                seeder = get_context("spawn").Process(
                    target=export_payouts, args=(site.folder, payouts)
                )
                seeder.start()
                seeder.join()
                if seeder.exitcode:
                    raise RuntimeError("the payouts could not be exported")
                seconds.append(import_statement(site, range(count), options.payouts))
    ratio = seconds[1] / seconds[0]
    print(f"  {options.large / options.small:g} times the entries, {ratio:.1f} times as long")
