"""Writes each batch that is ready into the folder that the bank's files are collected from."""

from pathlib import Path

import structlog

from finance.payouts.exporting import Signatory
from finance.payouts.service import PayoutService

log = structlog.get_logger()

_EXPORTER = Signatory("system", "the automatic export")
_NOT_HERE = (
    "It was exported, but its file is not in the folder. Ask the bank whether it has that file. "
    "`counterfoil payouts file {number} --by NAME` prints it again."
)


async def write_ready_batches(payouts: PayoutService, folder: Path) -> list[str]:
    """Returns why each batch that is ready was not written."""
    problems = []
    for number in await payouts.ready_for_delivery():
        batch = await payouts.deliver(_EXPORTER, folder, number)
        if batch["result"] == "written":
            log.info("payout_file_written", batch=number)
        elif batch["result"] in ("refused", "not_here"):
            problems.append(
                f"Batch {number}: {batch['problem'] or _NOT_HERE.format(number=number)}"
            )
    return problems
