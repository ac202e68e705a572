"""Finance's payout runs, and the bank that gets every file that appears in their folder.

With bank accounts it is the sandbox's bank, and finance imports what it sends, in any order.
Without, it pays each CSV file and says nothing.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from devtools.sandbox.bank import core
from devtools.sandbox.bank.records import Document
from devtools.simulation.model.evidence import BankBooks
from devtools.simulation.node import Node
from devtools.simulation.settings import OPENING_BALANCE
from devtools.simulation.site import Site
from domain.core.refusals import RefusalError
from finance.payouts.exporting import Signatory
from reconciliation.bank.spool import check_files
from service.finance import payout_service_of
from service.workers.bank import bank_importer

_RUN_SECONDS = 8
_LONGEST_DELAY_SECONDS = 4
_FORMATS: tuple[core.StatementFormat, ...] = ("camt.053", "mt940", "bai2")


class Bank:
    def __init__(self, site: Site, folder: Path) -> None:
        self._site = site
        self._outbox = folder / "outbox"
        self.folder = folder / "bank"
        """Every file that the bank has received. An operator gets these back after a loss."""
        self.folder.mkdir()
        self.files: list[str] = []

    async def pay_now_and_then(self) -> None:
        random, plan = self._site.scene.random, self._site.scene.plan

        async def later() -> None:
            await asyncio.sleep(random.uniform(0.3, 1.2) * plan.seconds)
            await self._work()

        await asyncio.gather(*(later() for _ in range(plan.payout_runs)))

    async def _work(self) -> None:
        await self.pay_run()

    async def pay_run(self) -> None:
        """`counterfoil payouts export`. It is refused while payouts are frozen."""

        async def run(node: Node) -> None:
            self._site.scene.on_work(node.process)
            payout_service = payout_service_of(node.service)
            await payout_service.pay_run(
                Signatory("cli:finance", "Ann"), self._outbox, lambda *_: None
            )

        with suppress(RefusalError):
            await self._site.insist(run, _RUN_SECONDS)
        self.collect()

    def collect(self) -> None:
        for path in sorted(self._outbox.glob("payouts-*")):
            self.files.append(path.read_text(encoding="utf-8"))
            self._receive(path.read_bytes())
            path.rename(self.folder / f"{len(self.files)}-{path.name}")
            self._site.scene.tally.path("bank_file_paid", path.name)

    def _receive(self, data: bytes) -> None:
        pass

    async def import_files(self, *, again: bool = False) -> None:
        """Import what the bank has sent since the last time or, with `again`, all of it."""

    async def finish(self) -> None:
        """Let the bank do all that it has put off, and import what is left."""

    def books(self) -> BankBooks | None:
        return None


class AnsweringBank(Bank):
    def __init__(self, site: Site, folder: Path, earn: Callable[[], Awaitable[object]]) -> None:
        """`earn` has merchants' money settled and asked for, so that there is some to pay out."""
        super().__init__(site, folder)
        self._scene, self._random, self._earn = site.scene, site.scene.random, earn
        self._inbox, self._numbers = folder, itertools.count(1)
        self._sent: list[Path] = []
        self._unread: list[Path] = []
        self._refused: list[str] = []
        self._repeated = 0
        self._is_finished = False
        providers = site.providers
        books = [each.backend.books for each in providers.by_name.values()]
        self._bank = core.Bank(providers.world, books)
        for each in site.settings.bank_accounts.values():
            number = each.iban or each.account_number or ""
            self._bank.open_account(number, each.currency, OPENING_BALANCE, each.routing_number)
        plan = site.scene.plan
        # The sandbox's BAI2 gives all of its entries one date, which fits only a run of one day.
        formats = _FORMATS[:-1] if plan.marketplace or "days_pass" in plan.faults else _FORMATS
        self._format = self._random.choice(formats)
        self._behave()

    def _behave(self) -> None:
        random = self._random

        def when(fault: str, *values: float) -> float:
            return random.choice(values) if fault in self._scene.plan.faults else 0

        delay = when("bank_delays", 0, 1, _LONGEST_DELAY_SECONDS)
        if delay:
            self._scene.tally.fault("bank_delays")
        self._bank.behavior = core.Behavior(
            booking=random.choice(("single", "block", "itemized_block")),
            delay_seconds=delay,
            return_after_seconds=random.choice((0, _LONGEST_DELAY_SECONDS)),
            # BAI2 has no field for a charge.
            charge=0 if self._format == "bai2" else random.choice((0, 0, 25)),
            reject_files="AG01" if when("bank_rejects", 0, 0, 0, 0, 1) else None,
            reject_blocks="AM04" if when("bank_rejects", 0, 0, 0, 0, 1) else None,
            reject_rate=when("bank_rejects", 0.4),
            return_rate=when("bank_returns", 0.4),
            repeat_rate=when("bank_repeats", 0.5),
        )

    async def _work(self) -> None:
        await self._earn()
        await self.pay_run()
        if "bank_delays" in self._scene.plan.faults:
            # A late statement leaves a gap only if another follows it.
            self._book_something_else()
        await asyncio.sleep(self._random.uniform(0, 1.5))
        await self.import_files()

    def _receive(self, data: bytes) -> None:
        bank, tally = self._bank, self._scene.tally
        self._behave()
        if data.startswith(b"1"):
            # Only the bank's portal says that a NACHA file is refused, so no file would tell us.
            bank.behavior = bank.behavior.model_copy(update={"reject_files": None})
        receipt = bank.submit(data)
        if not receipt.accepted:
            self._refused.append(self.files[-1])
            if receipt.code != bank.behavior.reject_files:
                tally.errors.append(f"The bank cannot take a file of ours: {receipt.why}.")
        elif self._random.random() < bank.behavior.repeat_rate / 2:
            tally.fault("bank_repeats", "a file is uploaded twice")
            self._repeated += 1
            bank.submit(data)
        if self._random.random() < 0.2:
            self._book_something_else()

    def _book_something_else(self) -> None:
        number = self._random.choice(list(self._bank.accounts))
        if self._random.random() < 0.5:
            self._bank.post(number, -150, "fee", "ACCOUNT FEE")
        else:
            self._bank.post(number, 1_000_001, "credit", "INVOICE 7", "A Stranger")

    def _take(self, document: Document) -> None:
        path = self._inbox / f"{next(self._numbers)}-{document.name}"
        path.write_text(document.text, encoding="utf-8", newline="")
        self._sent.append(path)
        self._unread.append(path)

    async def import_files(self, *, again: bool = False) -> None:
        bank, random = self._bank, self._random
        for document in bank.take_answers():
            self._take(document)
        for number, account in bank.accounts.items():
            if len(account.entries) > max((end for end, _ in account.statements), default=0):
                self._take(bank.statement(number, self._format))
        paths = list(self._sent) if again else self._unread
        random.shuffle(paths)
        # A file can be late, so that a later one is imported first.
        is_late = self._scene.stormy and "bank_delays" in self._scene.plan.faults
        self._unread = [paths.pop()] if is_late and paths else []
        if paths and self._scene.stormy and random.random() < bank.behavior.repeat_rate:
            self._scene.tally.fault("bank_repeats", "a file is imported twice")
            paths.append(random.choice(paths))
        if "imports_at_once" in self._scene.plan.faults and self._scene.stormy:
            await asyncio.gather(*map(self._import, paths))
        else:
            for path in paths:
                await self._import(path)

    async def _import(self, path: Path) -> None:
        async def run(node: Node) -> None:
            self._scene.on_work(node.process)
            with check_files(self._site.settings, [(path, path.name)]) as files:
                await bank_importer(node.service, "cli:finance").run(files)

        await self._site.insist(run, _RUN_SECONDS)
        self._scene.tally.note(f"imported {path.name}")

    async def finish(self) -> None:
        self._site.providers.let_pass(2 * _LONGEST_DELAY_SECONDS + 1)
        await self.import_files()
        for transfer in self._bank.transfers:
            if fault := {"rejected": "bank_rejects", "returned": "bank_returns"}.get(
                transfer.status
            ):
                self._scene.tally.fault(fault, transfer.reference)
        self._is_finished = True

    def books(self) -> BankBooks:
        accounts = self._bank.accounts.values()
        return BankBooks(
            transfers=list(map(asdict, self._bank.transfers)),
            refused_files=self._refused,
            repeated_files=self._repeated,
            entries=[
                {"currency": account.currency, **entry._asdict()}
                for account in accounts
                for entry in account.entries
            ],
            balances={each.currency: each.balance for each in accounts if each.entries},
            is_imported=self._is_finished,
        )
