"""Filling an installation with captured payments, far faster than HTTP could."""

import asyncio
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from multiprocessing import get_context
from pathlib import Path

from api.cli.common import progress_bar, run, service_in
from benchmarks.load import served_site
from domain.core.decision import Command, Decision
from domain.core.ids import book_of, derive_id
from domain.core.policy import Policy
from domain.ledger.journal import balance_id
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from domain.merchants.pricing import Pricing
from infra.clock import system_clock
from infra.event_store.mapper import decode, encode
from infra.security.api_keys import new_key
from infra.settings.installation import Installation
from tests.memory import SHOP, MemoryBooks, provider_terms
from tests.site import Site

MERCHANTS = [f"mer_0000000000{number + 1:02}" for number in range(10)]
SEEDED_AT_ONCE = 500
_WORTH_ANALYZING = 5_000


@contextmanager
def seeded_site(count: int) -> Iterator[tuple[Site, dict[str, str]]]:
    keys: dict[str, str] = {}
    with served_site(lambda site: keys.update(seed(site.folder, count))) as site:
        yield site, keys


def seed(
    folder: Path, count: int, wanted: Callable[[int], bool] | None = None, start: int = 0
) -> dict[str, str]:
    """Payments `start` to `count`, or the `wanted` ones, projected. Returns the merchants' keys.

    No service may be running, and the caller keeps the database up. A later `start` adds to an
    earlier seeding, whose keys stay.
    """
    domain = Installation.load(folder).settings.region.domain
    keys = {book: new_key(domain, "merchant", book) for book in ([] if start else MERCHANTS)}
    digests = {book: key.digest for book, key in keys.items()}
    began, numbers = time.perf_counter(), range(start, count)
    # A child inherits its parent's peak memory, so this process must stay small.
    seeder = get_context("spawn").Process(
        target=_seed_apart, args=(folder, numbers, wanted, digests)
    )
    seeder.start()
    seeder.join()
    if seeder.exitcode:
        raise RuntimeError("the payments could not be seeded")
    print(f"  {len(numbers):,} seeded in {time.perf_counter() - began:.0f} s", flush=True)
    return {book: key.secret for book, key in keys.items()}


def facts_of(number: int) -> tuple[str, int, str]:
    """A payment's id, its amount, and the random part of its references.

    Those are `order-PART` for the merchant, and `pi_PART`, `ch_PART` and `txn_PART` at alpha.
    """
    payment_id = derive_id("pay", MERCHANTS[number % len(MERCHANTS)], str(number))
    return (
        payment_id,
        500 + 97 * (number % 101),
        blake2b(b"%d" % number, digest_size=12).hexdigest(),
    )


@cache
def events_of_a_payment(amount: int) -> tuple[str, list[tuple[str, int, str, str]]]:
    """Decided once by the real rules, since seeding would otherwise outlast what is measured."""
    policy = Policy(providers={"alpha": provider_terms("alpha")})
    books = MemoryBooks(policy, pricing=Pricing(rate_ppm=29_000))
    books.now = system_clock()
    start = len(books.log)
    payment_id = books.pay(amount, via=["alpha"], reference="order-@")
    books.answer("approved", provider_ref="pi_@", aliases=("ch_@", "txn_@"), captured=amount)
    return payment_id, [
        (*fact[:2], fact.event.topic, encode(fact.event).decode()) for fact in books.log[start:]
    ]


@dataclass(frozen=True, kw_only=True)
class Seed(Command[None]):
    payments: list[tuple[str, int, str]]

    def streams(self) -> list[str]:
        return [balance_id(book) for book in MERCHANTS]

    def decide(self, decision: Decision) -> None:
        for payment_id, amount, ref in self.payments:
            model_id, events = events_of_a_payment(amount)
            for stream, version, topic, state in events:
                event = decode(
                    topic, state.replace(model_id, payment_id).replace("@", ref).encode()
                )
                if stream == balance_id(SHOP):
                    decision.record(balance_id(book_of(payment_id)), event)
                else:
                    step = decision.open if version == 1 else decision.record
                    step(stream.replace(model_id, payment_id), event)


async def _seed(folder: Path, numbers: range, wanted, digests: dict[str, str]) -> None:
    """The projector takes the events as the writer has folded them, while PostgreSQL has a core."""
    async with service_in(folder) as service:
        profile = MerchantProfile(name="Shop", pricing=Pricing(rate_ppm=29_000))
        for book, digest in digests.items():
            await service.bus.submit(
                CreateMerchant(merchant_id=book, profile=profile, key_digest=digest)
            )
        with progress_bar("Seeding payments") as progress:
            for done in range(0, len(numbers), SEEDED_AT_ONCE):
                some = filter(wanted or (lambda _: True), numbers[done : done + SEEDED_AT_ONCE])
                seeding = Seed(payments=list(map(facts_of, some)))
                await asyncio.gather(service.reads.catch_up(), service.bus.submit(seeding))
                progress(done, len(numbers))
        # Lets the last snapshots be saved.
        await service.bus.submit(Seed(payments=[]))
        async with service.reads.fresh(None) as connection:
            # Payments that came over days would have had their statistics collected.
            if len(numbers) >= _WORTH_ANALYZING:
                await connection.execute("SET LOCAL default_statistics_target = 5; ANALYZE")


def _seed_apart(*args) -> None:
    gc.freeze()
    gc.set_threshold(1_000_000)
    run(_seed(*args))
