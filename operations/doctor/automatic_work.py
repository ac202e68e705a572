"""Checks the work that is done without a person: that it has access, and is not stuck."""

from contextlib import suppress

from psycopg import AsyncConnection, errors

from domain.core.values import rfc3339
from infra.settings.installation import Installation
from operations.doctor.findings import Findings, fault, ok, warning
from operations.waiting_work import switched_on, waiting_work
from orchestration.providers import ProviderUnreachableError
from reconciliation.fetching.sources import check_access

_CURES = {
    "fetch": "Fix the cause and run `counterfoil fetch now`, or upload the file and skip it.",
    "close": "Import what it waits for, or resolve it. The day then closes by itself.",
    "payout_files": "Fix the cause. The files are then written by themselves.",
}
_ACCESS = {
    "stripe": "Let its key read the balance, payouts, charges, refunds and disputes.",
    "adyen": "Give `report_api_key` the key of a report user, and check `report_url`.",
}


def checks(installation: Installation) -> dict[str, Findings]:
    providers = installation.settings.providers
    return {f"fetch {n}": _access(installation, n) for n, each in providers.items() if each.fetch}


async def _access(installation: Installation, name: str) -> Findings:
    terms = installation.settings.providers[name]
    try:
        await check_access(terms, installation.folder)
    except ProviderUnreachableError as error:
        yield fault("access", str(error), _ACCESS[terms.protocol])
    else:
        yield ok("access", "Its settlement lines can be read.")


async def stuck(installation: Installation, connection: AsyncConnection) -> Findings:
    """A day may well wait for its files, but nothing else should wait."""
    waiting = []
    # The tables are missing until this release has been started once.
    with suppress(errors.UndefinedTable):
        waiting = await waiting_work(connection, switched_on(installation.settings))
    for each in waiting:
        detail = f"{each.summary} Since {rfc3339(each.since)}: {each.reasons[0]}"
        yield (warning if each.work == "close" else fault)(each.work, detail, _CURES[each.work])
