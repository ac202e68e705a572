"""Builds the `Eraser`, and carries redactions over to a restored copy."""

from contextlib import suppress
from pathlib import Path

from infra.event_store import redaction_files
from infra.postgres.backups.dumps import ProgressCallback
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from operations.erasure import Eraser
from operations.recovery.restore import inherit_redactions
from service.parts import Service
from service.wiring import open_service


def eraser_of(service: Service, actor: str = "system") -> Eraser:
    return Eraser(service.bus, service.shards, service.installation.high_water, actor)


async def redact_again(folder: Path, original: Path | None, progress: ProgressCallback) -> int:
    """Repeat on a restored copy the redactions that were made since its backup."""
    copy = Installation.load(folder)
    with suppress(SettingsError):
        if original:
            inherit_redactions(copy, Installation.load(original))
    if not any(any(redaction_files.read(mark)) for mark in copy.high_water):
        return 0
    async with open_service(copy, serving=False) as service:
        eraser = eraser_of(service)
        return sum([await eraser.redact_again(each.number, progress) for each in service.shards])
