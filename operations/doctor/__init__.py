"""Checks an installation. The checks run concurrently and independently, and change nothing."""

import asyncio
from pathlib import Path

from infra.postgres.cluster.errors import ClusterError
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from operations.doctor import (
    automatic_work,
    bank_accounts,
    configuration,
    database,
    machine,
    remote,
)
from operations.doctor.findings import Finding, Findings, fault, first_line
from orchestration.ports import UnavailableError


async def examine(folder: Path, seconds: float) -> list[Finding]:
    """Raises `SettingsError` only if there are no settings to go by."""
    folder = folder.absolute()
    settings, found = configuration.usable_settings(folder)
    if settings is None:
        return found
    installation = Installation(folder, settings)
    checks = {
        "secrets": configuration.check_secrets(installation),
        "settings": configuration.check_choices(installation),
        "bank accounts": bank_accounts.check_accounts(installation),
        **machine.checks(installation),
        **database.checks(installation),
        **remote.checks(installation),
        **automatic_work.checks(installation),
    }
    results = await asyncio.gather(*(_run(*named, seconds) for named in checks.items()))
    return found + [finding for findings in results for finding in findings]


async def _run(name: str, check: Findings, seconds: float) -> list[Finding]:
    """Runs one check. If it fails or times out, its findings so far are kept."""
    found = []
    try:
        async with asyncio.timeout(seconds):
            async for finding in check:
                found.append(finding._replace(check=f"{name}: {finding.check}"))
    except TimeoutError:
        cure = "See that it is running, and that no firewall drops the connection."
        found.append(fault(name, f"There was no answer within {seconds:g} s.", cure))
    except (SettingsError, ClusterError) as error:
        found.append(fault(name, first_line(error), "Fix that, and run this again."))
    except UnavailableError as error:
        cure = "See that it is running, and that its address and credentials are right."
        found.append(fault(name, first_line(error), cure))
    except Exception as error:
        # The text of an error that nobody foresaw might quote a secret.
        detail = f"The check itself failed with {type(error).__name__}."
        found.append(fault(name, detail, "Start `counterfoil serve`, and look at its log."))
    return found
