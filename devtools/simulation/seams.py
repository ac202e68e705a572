"""Every name in the product that a run replaces. All else that it calls is the real thing.

The product's other dependencies are passed in, and `devtools/simulation/node.py` passes them.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import structlog

from api.http import guard
from devtools.simulation.providers import MemoryTransport, Providers
from devtools.simulation.reading import RemoteInbox, attempts_by_ref
from devtools.simulation.scheduler import clock, here
from devtools.simulation.stores import bank, closes, marketplace, payouts, queries
from devtools.simulation.stores.database import Database
from devtools.simulation.stores.leases import MemoryLease, MemoryLeases
from finance import closing
from finance.payouts import exporting
from finance.payouts import service as payout_service_of
from finance.reports import snapshot
from infra import clock as system_time
from infra.event_store import aggregates
from infra.inbox import references
from infra.kafka import relay
from infra.postgres.backups import holding
from infra.providers.adyen import adapter as adyen
from infra.providers.stripe import adapter as stripe
from infra.providers.stripe import finder
from infra.regions import copiers, home, promotion, replica, shard_state
from infra.security import checkout_details, sealing
from operations.recovery import confirmation, lost_charges, lost_transfers
from projections import (
    bank_queries,
    funds,
    journal,
    merchants,
    payout_files,
    payout_queries,
    periods,
    reserves,
    settlement_queries,
    transfers,
)
from reconciliation.bank import importer as bank_importer
from reconciliation.importing import gaps, importer, shards
from service import finance, inbox
from service.workers import bank as bank_workers

_TIME = SimpleNamespace(
    time=lambda: clock() / 1e6,
    time_ns=lambda: clock() * 1_000,
    clock_gettime=lambda _: here().time(),
)
QUERIES: dict[Any, tuple[str, ...]] = {
    settlement_queries: (
        *("targets", "providers_knowing", "importers", "known_lines", "lines_in_state"),
        *("lines_with_cases", "payments_with_held_lines", "unreconciled_batches", "case_amounts"),
        *("shard_history", "batch_parts"),
    ),
    settlement_queries.UnsettledItems: ("older", "passed_over", "around"),
    gaps: ("cases_on_evidence", "open_among"),
    importer: ("cases_by_id", "cases_on_evidence", "open_among"),
}
BANK_QUERIES = (
    *("links", "cash_accounts", "open_items", "earlier_totals", "overturned_payouts", "owners"),
    *("unreceived_batches", "changed_batches", "unpaid_batches", "sent_batches", "explanations"),
    *("waiting_entries", "open_cases"),
)
_OTHER_QUERIES = (
    (bank, bank_queries, BANK_QUERIES),
    (queries, shards, ("read_streams",)),
    (queries, bank_importer, ("cases_by_id", "open_among")),
    (marketplace, merchants, ("merchant",)),
    (marketplace, transfers, ("transfer", "with_same_key", "arrival")),
    (marketplace, reserves, ("due",)),
    (closes, periods, ("closes", "blockers")),
    (closes, journal, ("next_cuts", "totals")),
    (closes, settlement_queries, ("unfinished_imports",)),
)


async def _nothing(*_: object, **__: object) -> None:
    return None


async def _no_tables(*_: object, **__: object) -> dict[str, object]:
    return {}


def _replacements(providers: Providers) -> Iterator[tuple[Any, str, object]]:
    for module in (system_time, shard_state, finder):
        yield module, "time", _TIME
    for module in (stripe, adyen):
        yield module, "CardTransport", partial(MemoryTransport, providers)
    for owner, names in QUERIES.items():
        for name in names:
            yield owner, name, getattr(queries, name)
    # A run replicates one table, and has no triggers or sequences.
    for module in (home, replica, promotion):
        yield module, "set_triggers", _nothing
    yield promotion, "continue_sequences", _nothing
    for module in (relay, lost_transfers):
        yield module, "read_feed", Database.read_feed
    yield lost_transfers, "feed_position", Database.feed_position
    yield copiers, "load_tables", Database.load_tables
    yield copiers, "apply_lines", Database.apply_lines
    yield promotion, "PostgresLeases", MemoryLeases
    yield promotion, "PostgresLease", MemoryLease
    for name in (
        "waiting",
        "batched_after",
        "payouts_by_id",
        "batches",
        "undelivered",
        "removed_from_batches",
        "changes_for",
    ):
        yield payout_queries, name, getattr(payouts, name)
    for name in ("by_reference", "exported", "sharing_traces", "epoch"):
        yield payout_files, name, getattr(payouts, name)
    yield snapshot, "_begin_snapshot", closes.begin_snapshot
    yield periods, "copy_closes", _nothing
    for stand_ins, owner, names in _OTHER_QUERIES:
        for name in names:
            yield owner, name, getattr(stand_ins, name)
    # Neither moves money. A run's bank account can pay every batch, and no run reads a proof.
    yield exporting, "shortfall_of", _nothing
    yield closing, "proof_at", _nothing
    yield funds, "_select", payouts.funds
    yield confirmation, "batch_stages", payouts.batch_stages
    yield finance, "BeneficiaryStore", payouts.OneBankAccount
    yield bank_workers, "bank_entry_details", lambda _: bank.NoDetails()
    yield finance, "refuse_if_damaged", _nothing
    yield references, "attempts_by_ref", attempts_by_ref
    for name in ("PostgresInbox", "PostgresSpool"):
        yield inbox, name, RemoteInbox
    yield lost_charges, "lines_in_state", queries.lines_in_state
    yield holding, "set_triggers", _no_tables
    yield holding, "continue_sequences", _nothing
    # An export's ticket is in the log, so it has to come from the seed.
    tickets = SimpleNamespace(token_hex=lambda size: providers.scene.random.randbytes(size).hex())
    yield payout_service_of, "secrets", tickets
    # Sealed text is in the log too, so its nonce must be the same in every run.
    yield sealing, "os", SimpleNamespace(urandom=bytes)
    yield checkout_details, "store", providers.scene.checkout_details.store
    yield checkout_details, "discard", providers.scene.checkout_details.discard
    # Rate limits follow the machine's clock, and no merchant in a run comes near them.
    yield guard, "_apply_rate_limits", lambda *_, **__: None
    # The model compares the two logs instead.
    yield replica, "keep_comparing", lambda shard: asyncio.Event().wait()
    # No balance in a run gets to the real thousand.
    yield aggregates, "SNAPSHOT_EVERY", 4


@contextmanager
def product_in_memory(providers: Providers) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, stand_in in _replacements(providers):
            stack.enter_context(patch.object(owner, name, stand_in))
        stack.callback(structlog.configure, **structlog.get_config())
        structlog.configure(
            processors=[providers.scene.tally.logged],
            wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
            cache_logger_on_first_use=False,
        )
        yield
