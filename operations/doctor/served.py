"""Checks that the serving processes have what the settings file says."""

from psycopg import AsyncConnection

from infra.postgres.serving_processes import listed_in
from infra.settings.installation import Installation
from operations.doctor.findings import Findings, ok, warning
from operations.served_settings import advice_on, unserved_changes


async def check_served(installation: Installation, connection: AsyncConnection) -> Findings:
    processes = await listed_in(connection)
    if found := unserved_changes(processes, installation):
        detail = f"The file differs from what is being served: {'; '.join(map(str, found))}."
        yield warning("served settings", detail, advice_on(found))
    elif processes:
        yield ok("served settings", "Every serving process has what the file says.")
