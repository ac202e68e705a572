"""One run: a storm of faults, a calm in which all work must finish, and the model's check."""

import asyncio
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from devtools.simulation import http_api, lost_splits, operators
from devtools.simulation.bank import AnsweringBank, Bank
from devtools.simulation.clients import Clients
from devtools.simulation.infrastructure import STANDBY
from devtools.simulation.losses import Losses
from devtools.simulation.marketplace import Marketplace
from devtools.simulation.model.evidence import (
    Evidence,
    Json,
    Merchant,
    ProviderBooks,
    Terms,
    Violation,
)
from devtools.simulation.model.judgement import judge
from devtools.simulation.nemesis import Nemesis
from devtools.simulation.node import Node
from devtools.simulation.plan import Plan, plan_of
from devtools.simulation.providers import Providers
from devtools.simulation.scene import Scene
from devtools.simulation.scheduler import StalledError, clock, failure_of
from devtools.simulation.seams import product_in_memory
from devtools.simulation.settings import DEBIT_DELAY_SECONDS, TIMEOUT_SECONDS
from devtools.simulation.settlement import Bookkeeper
from devtools.simulation.site import Site
from devtools.simulation.stores import marketplace
from devtools.simulation.stores.database import Database
from domain.core.ids import book_of
from domain.core.refusals import RefusalError
from domain.core.values import SECOND
from domain.operations.cases import Case
from domain.payments.attempt import Attempt
from domain.payments.operators import RedriveDeadLetter, ResolveUnknownOutcome
from domain.payments.payment import Payment
from domain.payouts.batches import PayoutBatch
from domain.payouts.commands import PayoutReply
from domain.payouts.payout import Payout
from domain.settlement.claims import ClaimedLine
from infra.event_store.routing import for_shard_of
from orchestration.ports import UnavailableError
from projections.documents import payment_document
from projections.payout_queries import reply_document

_MOST_STEPS = 400_000
_CLIENTS_SECONDS = 60
_MOST_ROUNDS = 120
_ROUND_SECONDS = 0.3
# Anything due later than this is a hold's expiry, which is not unfinished work.
_HORIZON_SECONDS = 900


class Outcome(NamedTuple):
    seed: int
    violations: list[Violation]
    faults: Mapping[str, int]
    paths: Mapping[str, int]
    digest: str
    """A digest of everything that happened, and when."""


def simulate(seed: int, trace: Callable[[str], None] | None = None) -> Outcome:
    return Run(seed, trace=trace).play()


class Run:
    def __init__(
        self, seed: int, plan: Plan | None = None, trace: Callable[[str], None] | None = None
    ) -> None:
        random = Random(seed)
        self._seed = seed
        self.scene = Scene(plan or plan_of(seed, random), random, trace)
        self.providers = Providers(self.scene)
        self.site = Site(self.scene, self.providers)
        self.clients = (Marketplace if self.scene.plan.marketplace else Clients)(self.site)
        self.nemesis = Nemesis(self.site)
        self._has_ended = False
        self._rested_at = 0

    def play(self) -> Outcome:
        scene, tally = self.scene, self.scene.tally
        tally.note(f"seed {self._seed}: {vars(scene.plan) | {'faults': sorted(scene.plan.faults)}}")
        with TemporaryDirectory(prefix="counterfoil-") as folder, product_in_memory(self.providers):
            bookkeeper, troubles = Bookkeeper(self.site, Path(folder)), []
            self.bank = self._bank(Path(folder), bookkeeper)
            self.losses = Losses(self.site, self.nemesis, self.clients, bookkeeper, self.bank)
            main = scene.network.outside.create_task(self._story(bookkeeper))
            try:
                scene.scheduler.run(main, _MOST_STEPS)
            except StalledError as error:
                troubles.append(Violation("settles", str(error)))
            except Exception:
                troubles.append(Violation("answers", traceback.format_exc()))
            try:
                self.evidence = self._evidence(bookkeeper)
                violations = [*judge(self.evidence), *troubles, *self._crashes()]
                counts = dict(tally.faults), dict(tally.paths)
                return Outcome(self._seed, violations, *counts, tally.digest)
            finally:
                tally.stop_tracing()
                scene.scheduler.close()

    def _bank(self, folder: Path, bookkeeper: Bookkeeper) -> Bank:
        async def earn() -> None:
            await bookkeeper.settle_all()
            await self.clients.ask_for_equal_payouts()

        is_answering = self.scene.plan.bank_accounts
        return AnsweringBank(self.site, folder, earn) if is_answering else Bank(self.site, folder)

    async def _story(self, bookkeeper: Bookkeeper) -> None:
        site, plan = self.site, self.scene.plan
        for region in site.nodes:
            for _ in range(plan.processes):
                site.start(region)
        await asyncio.sleep(0)
        webhooks = asyncio.create_task(self.providers.deliver_webhooks(self._deliver))
        await self.clients.sign_up()
        work = asyncio.gather(
            self.nemesis.rage(),
            self.clients.trade(),
            bookkeeper.settle_now_and_then(),
            self.bank.pay_now_and_then(),
            self.losses.strike(),
        )
        await self._until_answered(work)
        await self.losses.recover()
        await self.clients.wind_down()
        await self._until_at_rest(bookkeeper)
        if plan.bank_methods and self.clients.bank_shoppers.come_back():
            await self._until_at_rest(bookkeeper)
        # Only a file makes up for a lost Adyen webhook. Other runs may end with unsettled items.
        tally = self.scene.tally
        needed = tally.faults["webhook_lost"] or tally.paths["line_missed"] or plan.has_loss
        # No webhook reports a second failure under the id of the first, either.
        needed = needed or self.providers.most_failures > 1
        # Once days have passed, whatever no file has settled is rightly reported as overdue.
        needed = needed or tally.faults["days_pass"]
        # A debit's credit may wait for the line that takes it back, and a second tab has its own.
        needed = needed or plan.bank_methods
        for _ in range(4 if needed or self.scene.random.random() < 0.5 else 0):
            if not await bookkeeper.settle_all():
                break
            await self._until_at_rest(bookkeeper)
        databases = site.databases[site.home]
        if any(_open_cases(databases)) or _has_unposted_lines(databases[0]):
            self.providers.let_pass(60)
            await site.insist(Node.sweep_settlement, _CLIENTS_SECONDS)
            await self._until_at_rest(bookkeeper)
        if plan.payout_runs:
            await self.bank.pay_run()
            await self.bank.finish()
            await self._until_at_rest(bookkeeper)
        if plan.bank_accounts:
            await site.insist(Node.sweep_settlement, _CLIENTS_SECONDS)
            await self._until_at_rest(bookkeeper)
        if alerts := list(_refund_alerts(site.databases[site.home])):
            # No line shows a refused refund, and a bank's method has days before a case opens.
            self.providers.let_pass((max(alerts) - clock()) / SECOND)
            await self._until_at_rest(bookkeeper)
        self._has_ended = True
        webhooks.cancel()

    async def _until_answered(self, work: asyncio.Future[Any]) -> None:
        """A held copy rightly answers 503, so each command of a restore starts the time anew."""
        now, plan = asyncio.get_running_loop().time, self.scene.plan
        since = now() + plan.seconds
        # Without batches, each command waits for its own commit and for the other region.
        allowed = _CLIENTS_SECONDS * (3 if plan.paired and plan.batch_commands == 1 else 1)
        while not (await asyncio.wait([work], timeout=since + allowed - now()))[0]:
            if self.losses.command_ended_at <= since:
                raise StalledError("The faults have stopped, and requests are still not answered.")
            since = self.losses.command_ended_at
        work.result()

    async def _deliver(self, name: str, headers: dict[str, str], body: bytes) -> int | None:
        try:
            return await self.site.serve(
                partial(http_api.deliver_webhook, name=name, headers=headers, body=body)
            )
        except UnavailableError:
            return None

    async def _until_at_rest(self, bookkeeper: Bookkeeper) -> None:
        """Lets the service work, and skips the time in which it would only wait."""
        site, since = self.site, clock()
        for number in range(_MOST_ROUNDS):
            before = len(site.writes)
            await asyncio.sleep(_ROUND_SECONDS)
            if self.providers.are_being_called or not self._is_caught_up():
                continue
            waits = list(self._waits(since))
            chores = [*operators.chores(site), *lost_splits.chores(site, self.clients.calls)]
            kinds = {type(each) for each in chores}
            # A void or refund is always refused after a failure or retry whose webhook was lost.
            may_be_futile = RedriveDeadLetter in kinds and self.providers.most_failures
            is_unknown = self.scene.plan.files_first and ResolveUnknownOutcome in kinds
            if (may_be_futile or is_unknown) and await bookkeeper.settle_all():
                # The files come first: they may show the outcome, and what followed it.
                continue
            if chores and not self.providers.are_being_called:
                # Nothing can be settled by hand until the deadline of its latest send has passed.
                self.providers.let_pass(TIMEOUT_SECONDS)
            for command in chores:
                waits.append(0)
                with suppress(RefusalError, UnavailableError):
                    await site.serve(partial(Node.submit, command=command))
            if not waits and before == len(site.writes):
                self._rested_at = clock()
                return
            if waits and not self.providers.are_being_called:
                self.providers.let_pass(max(min(waits), min(number, 10)))
        raise StalledError("The faults have stopped, and the service does not come to rest.")

    def _is_caught_up(self) -> bool:
        return all(
            each.models.position == each.log.position and each.log.live_holder(serving=True)
            for each in self.site.databases[self.site.home]
        )

    def _waits(self, since: int) -> Iterator[float]:
        """The time until each piece of work that is still due."""
        databases, now = self.site.databases[self.site.home], clock()
        inbox = databases[0].inbox
        times = [due_at for each in databases for due_at in each.models.work.times()]
        for each in databases:
            times += [r.due_at or 0 for r in each.inbox.waiting.values() if r.state == "waiting"]
            times += [now for _ in each.inbox.spool]
            times += marketplace.release_times(each).values()
            times += [now for _ in marketplace.due_deliveries(each)]
        if put_off := self.providers.world.next_due():
            times.append(round(put_off * SECOND))
        if self.providers.webhooks_owed:
            times.append(now)
        if self.site.sweeps:
            listed = (
                n for n, each in self.site.settings.providers.items() if each.protocol == "stripe"
            )
            swept = (inbox.bookmarks[name, "backfill"] for name in listed)
            times += [each.until for each in swept if not since <= each.reached <= now]
        return (wait for at in times if (wait := (at - now) / SECOND) < _HORIZON_SECONDS)

    def _evidence(self, bookkeeper: Bookkeeper) -> Evidence:
        site, providers = self.site, self.providers
        databases = site.databases[site.home]
        standby = site.databases.get(STANDBY, databases)
        return Evidence(
            calls=self.clients.calls,
            merchants={
                book: _merchant(
                    for_shard_of(book, databases), book, price, self.clients.terms[book]
                )
                for book, price in self.clients.prices.items()
            },
            providers={
                name: ProviderBooks(
                    providers.control("GET", name, "charges")["data"],
                    providers.control("GET", name, "refunds")["data"],
                    bookkeeper.imported[name],
                    providers.by_name[name].protocol == "stripe",
                )
                for name in providers.by_name
            },
            log=[row for database in databases for row in _rows(database)],
            open_cases=_open_cases(databases),
            late_requests=len(providers.late_requests),
            late_bodies=providers.late_requests,
            second_tabs=self.clients.bank_shoppers.second_tabs,
            debit_delay=DEBIT_DELAY_SECONDS * SECOND,
            writes=site.writes,
            loss=self.losses.loss,
            bank_files=self.bank.files,
            bank=self.bank.books(),
            all_exported=self._has_ended
            and all(x.stage != "awaiting_approval" for x in databases[0].models.all(PayoutBatch)),
            copies={} if standby is databases else {each.name: _rows(each) for each in standby},
            transfers=[x for each in databases for x in marketplace.transfers_sent(each).values()],
            ended_at=self._rested_at,
        )

    def _crashes(self) -> Iterator[Violation]:
        """Reports the errors that the product logged, even if it survived them."""
        errors = list(self.scene.tally.errors)
        for process in self.scene.scheduler.processes:
            for task in process.tasks:
                error = failure_of(task)
                if error and not isinstance(error, UnavailableError | RefusalError | StalledError):
                    errors.append("".join(traceback.format_exception(error)))
        return (Violation("answers", error) for error in dict.fromkeys(errors))


def _merchant(database: Database, book: str, price: tuple[int, int], terms: Terms) -> Merchant:
    models = database.models
    return Merchant(
        *price,
        terms=terms,
        payments=[
            payment_document(models.payment_state(p.id))
            for p in models.all(Payment)
            if p.book == book
        ],
        balances=models.balances(book),
        payouts=[
            reply_document(PayoutReply(p)) for p in models.all(Payout) if book_of(p.id) == book
        ],
    )


def _open_cases(databases: list[Database]) -> list[Json]:
    return [dict(c.opened) for each in databases for c in each.models.all(Case) if c.is_open]


def _refund_alerts(databases: list[Database]) -> Iterator[int]:
    """When each refund that is still pending will be handed to an operator."""
    for database in databases:
        for each in database.models.all(Attempt):
            if (each.action, each.status) == ("refund", "pending") and each.alert_at:
                yield each.alert_at


def _has_unposted_lines(database: Database) -> bool:
    """An interrupted sweep leaves them for the next, which may be due only after the run's end."""
    models = database.models
    claimed = (each for each in models.all(ClaimedLine) if each.allocation.state == "claimed")
    return any(each.id not in models.posted_lines for each in claimed)


def _rows(database: Database) -> list[Json]:
    log = database.log
    return [row._asdict() | {"term": term} for row, term in zip(log.rows, log.terms, strict=True)]
