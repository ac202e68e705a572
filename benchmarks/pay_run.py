"""A scheduled pay run over many merchants, from the schedules to the bank's files."""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import uvloop

from domain.core.decision import Decision
from domain.core.ids import new_merchant_id
from domain.ledger.chart import AVAILABLE
from domain.ledger.journal import post
from domain.ledger.settlement_rules import opening_balance
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from finance.payouts.exporting import Signatory
from finance.payouts.withholding import each_of
from infra.security.beneficiaries import BankDetails
from infra.settings.installation import Installation
from service import finance
from service.wiring import open_service
from tests.site import Site

ANN, BOB = Signatory("benchmark", "Ann Archer"), Signatory("benchmark", "Bob Baker")
DETAILS = BankDetails(name="Shop", iban="DE89370400440532013000")
SHARDS = 2


@dataclass(frozen=True, kw_only=True)
class CreateFundedMerchant(CreateMerchant):
    dates: tuple[int | None, ...] = (None,)
    """It gets 50.00 EUR on each. None is now."""

    def decide(self, decision: Decision):
        merchant = super().decide(decision)
        funds = opening_balance(AVAILABLE, "EUR", amount=5_000)
        for at in self.dates:
            post(decision, merchant.id, f"{merchant.id}/{at}", funds, effective_at=at)
        return merchant


def funded_merchant(number: int, **more) -> CreateFundedMerchant:
    book, profile = (
        new_merchant_id(number % SHARDS, f"{number + 1:010x}"),
        MerchantProfile(name="Shop"),
    )
    return CreateFundedMerchant(merchant_id=book, profile=profile, key_digest=book, **more)


async def measure(site: Site, count: int) -> dict[str, float]:
    async with open_service(Installation.load(site.folder), serving=False) as service:
        payouts = finance.payout_service_of(service)

        async def onboard(number: int) -> None:
            command = funded_merchant(number, patch={"payout_schedule": {"interval": "daily"}})
            await service.bus.submit(command)
            await payouts.set_beneficiary(ANN, command.merchant_id, "EUR", DETAILS)

        await each_of(range(count), onboard)
        for shard in service.shards:
            await shard.reads.catch_up()
    # Opened again, or the writer's cache would hold all merchants of the small run only.
    async with open_service(Installation.load(site.folder), serving=False) as service:
        payouts, runs = finance.payout_service_of(service), finance.pay_run_service_of(service)
        seconds = {}
        for name, step in {
            "requests and batches": runs.pay_what_is_due,
            "approval": lambda: runs.approve(BOB, 1),
            "files": lambda: payouts.pay_run(ANN, site.root / "bank", lambda *_: None),
        }.items():
            began = time.perf_counter()
            await step()
            seconds[name] = time.perf_counter() - began
    paid = sum(len(file.read_text().splitlines()) - 1 for file in site.root.glob("bank/*.csv"))
    if paid != count:
        raise RuntimeError(f"{paid:,} of {count:,} merchants were paid")
    return seconds


def compare_sizes(argv: list[str], description: str, measure) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--merchants", type=int, nargs="+", default=[10_000, 100_000])
    totals = {}
    for count in parser.parse_args(argv).merchants:
        with tempfile.TemporaryDirectory() as folder, Site(Path(folder), None) as site:
            with site.edit() as settings:
                settings["database"]["more_shards"] = [{}] * (SHARDS - 1)
            with Installation.load(site.folder).database():
                seconds = uvloop.run(measure(site, count))
        totals[count] = sum(seconds.values())
        steps = ", ".join(f"{name} {each:.1f} s" for name, each in seconds.items())
        print(f"  {count:>7,} merchants: {totals[count]:.1f} s ({steps})", flush=True)
    few, many = min(totals), max(totals)
    print(
        f"  {many / few:g} times the merchants took {totals[many] / totals[few]:.1f} times as long"
    )


def main(argv: list[str]) -> None:
    compare_sizes(argv, __doc__, measure)
