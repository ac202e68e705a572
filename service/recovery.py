"""Builds the parts of `operations.recovery` from a service."""

from functools import partial
from pathlib import Path
from typing import Any

from domain.core.refusals import conflict
from finance.payouts.lost_payouts import read_bank_files
from infra.event_store.databases import open_databases
from infra.postgres.backups.dumps import ProgressCallback
from infra.postgres.backups.holding import restoration_of
from infra.settings.installation import Installation
from operations.recovery import confirmation
from operations.recovery.lost_charges import LostCharges
from operations.recovery.original import forget_own_changes, repeat_own_changes
from operations.recovery.provider_check import RecoveryCheck
from operations.recovery.release import RestoredCopy, stop_original
from operations.recovery.unfreeze import Unfreezer
from service.erasure import redact_again
from service.finance import payout_service_of
from service.parts import Service
from service.wiring import open_service
from service.workers.settlement import line_poster_for
from service.workers.webhooks import event_applier, sweeper_for


def lost_charges(service: Service, *, held: bool = False) -> LostCharges:
    unlisted = [name for name, each in service.providers.items() if not each.has_lookup]
    return LostCharges(
        service.bus,
        service.shards,
        service.providers,
        service.traffic,
        service.clock,
        lambda provider: line_poster_for(service, provider).retry_cases(),
        held=held,
        files_take=max(map(service.settings.reconciliation.settles_within, unlisted), default=0),
    )


def restored_copy(service: Service) -> RestoredCopy:
    providers, clock = service.providers, service.clock

    def new_check() -> RecoveryCheck:
        lost = lost_charges(service, held=True)
        return RecoveryCheck(
            providers, partial(event_applier, service), lost, service.traffic, clock
        )

    payouts = payout_service_of(service)
    return RestoredCopy(service.shards, providers, new_check, payouts, service.policy, clock)


def unfreezer(service: Service) -> Unfreezer:
    _require_home(service)
    sweepers, payouts = partial(sweeper_for, service), payout_service_of(service)
    return Unfreezer(
        service.bus, service.shards, service.providers, sweepers, payouts, service.clock
    )


async def confirm_after_loss(
    service: Service, actor: str, given: confirmation.Confirmation
) -> None:
    _require_home(service)
    await confirmation.confirm(
        service.shards, payout_service_of(service), service.clock, actor, given
    )


def _require_home(service: Service) -> None:
    if service.region and service.region.role != "home":
        raise conflict("not_the_home", "This region is not the home. Run the command there.")


async def release_copy(
    folder: Path,
    original: Path | None,
    bank_files: Path | None,
    actor: str,
    progress: ProgressCallback,
    *,
    accept_loss: bool,
) -> dict[str, Any]:
    """Stops the original, repeats what operators did on the copy, then checks and releases it."""
    copy = Installation.load(folder)
    lost = read_bank_files(bank_files) if bank_files else []
    # Held open throughout, so that a private cluster does not stop between the two steps.
    async with open_databases(copy) as databases:
        # First, or the copy's bank details of a redacted merchant would be merged back in.
        held = await restoration_of(databases)
        origin = original or (Path(held.origin) if held and held.origin else None)
        await redact_again(folder, origin if held and held.state == "held" else None, progress)
        damage = await stop_original(copy, databases, original, actor, progress)
        async with open_service(Installation.load(folder), serving=False) as service:
            databases = [shard.database for shard in service.shards]
            to_repeat = await repeat_own_changes(service.bus, databases)
            found = await restored_copy(service).check_and_release(
                lost, actor, progress, accept_loss=accept_loss, blocked=bool(damage)
            )
            await forget_own_changes(databases)
        await redact_again(folder, None, progress)
    return found | {"original_damaged": damage, "to_repeat": to_repeat}
