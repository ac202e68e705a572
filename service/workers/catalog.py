"""Every worker of a serving process. A worker runs in the process that holds its shard's lease."""

from functools import partial

from finance.self_check.worker import SelfCheck
from infra.kafka.feeds import check_clusters, reporting_relay
from infra.observability.workers import Worker
from infra.postgres.batcher import QueryBatcher
from infra.projector.reads import ProjectedWork
from infra.risk.store import PostgresChecks, ProjectedQueue
from infra.security import platform_keys
from infra.security.secret_keys import keep_copy_of_ids
from infra.settings.base import duration
from infra.tasks import run_together
from operations.funds_watch import watch_funds
from orchestration.recovery import RecoveryWorker
from orchestration.risk.rescoring import Rescorer
from orchestration.transfers import sweep
from projections.transfers import due_sources, has_due
from service.disputes import disputes_of
from service.erasure import eraser_of
from service.finance import pay_run_service_of, snapshot_of
from service.parts import Service
from service.recovery import lost_charges
from service.workers import (
    back_office,
    bank,
    fetching,
    notifications,
    reserves,
    settlement,
    upkeep,
    webhooks,
)


async def _sweep_transfers(service: Service) -> None:
    # The sweeps of all the other shards wake together, so they share this query.
    asking = QueryBatcher[int, bool](lambda numbers: service.database.query(has_due, numbers))

    async def find_due(to_shard: int, after: str, limit: int) -> list[str]:
        await service.reads.catch_up(in_a_hurry=False)
        if not after and not await asking.ask(to_shard):
            return []
        return await service.database.query(due_sources, to_shard, after, limit)

    others = (each.number for each in service.shards if each is not service)
    await run_together(*(sweep(service.bus, find_due, number) for number in others))


def workers_of(service: Service) -> dict[str, Worker]:
    check_clusters(service.installation)
    bus, database, reads, clock = service.bus, service.database, service.reads, service.clock
    due_work, all_reads = ProjectedWork(database, reads), [each.reads for each in service.shards]
    keep_for = duration(service.settings.fraud.keep_details_seconds)
    workers: dict[str, Worker] = {
        "checkout_upkeep": partial(upkeep.erase_checkout_details, reads, clock),
        "disputes": partial(disputes_of(service).run, service.number),
        # This runs even without a fraud vendor, because one may have been configured earlier.
        "fraud_upkeep": partial(upkeep.erase_fraud_details, database, reads, keep_for, clock),
        **notifications.shard_workers(service),
        **webhooks.shard_workers(service),
        "recovery": RecoveryWorker(bus, due_work, service.traffic, service.policy, clock).run,
        "redactions": partial(eraser_of(service).run, service.number),
        "reserves": partial(reserves.release_reserves, bus, reads, clock),
        "self-check": SelfCheck(
            [each.database for each in service.shards], clock, service.number
        ).run,
        "sub_accounts": partial(upkeep.sync_sub_accounts, bus, reads, all_reads),
        "suspense_review": partial(upkeep.review_suspense, bus, reads),
    }
    if len(all_reads) > 1:
        workers["transfers"] = partial(_sweep_transfers, service)
    if service.fraud:
        screener, keys = service.fraud
        checks = PostgresChecks(database, keys, service.policy.risk.rules)
        queue = ProjectedQueue(reads, keys)
        workers["rescoring"] = Rescorer(bus, queue, checks, screener.gate, clock).run
    if service.relay:
        service.shard.watch(service.relay.mark_committed)
        workers["relay"] = service.relay.run
    if reporting := reporting_relay(service.installation, database, service.number):
        workers["reporting"] = reporting.run
    if service.settings.vault:
        workers["vault_deletions"] = partial(upkeep.repeat_deletions, reads, service.installation)
    if service.number == 0:
        workers["pay_runs"] = pay_run_service_of(service).run
        workers["lost_charges"] = lost_charges(service).run
        workers |= settlement.first_shard_workers(service)
        workers |= bank.bank_workers(service)
        workers |= fetching.fetch_workers(service) | back_office.back_office_workers(service)
        if service.settings.bank_accounts:
            snapshots = partial(snapshot_of, service)
            workers["proof_of_funds"] = partial(watch_funds, snapshots, database)
    else:
        workers["provider_modes"] = partial(upkeep.inherit_modes, all_reads[0], service.shard)
        workers["platform_keys"] = partial(
            platform_keys.keep_copying, service.shards, service.number
        )
        if not service.region:
            workers["secret_ids"] = partial(
                keep_copy_of_ids, service.installation.keyring, database
            )
    return workers
