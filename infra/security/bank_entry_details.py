"""The counterparty and the text of each statement entry that is a case, sealed, outside the log."""

from collections.abc import Mapping

from infra.postgres.database import Database
from infra.projector.reads import Reads
from infra.security.keyring import Keyring, KeyringSealer, UnsealError

_ERASE = """
DELETE FROM bank_entry_details AS kept WHERE NOT EXISTS (
    SELECT FROM bank_entries WHERE id = kept.id AND state IN ('case', 'claimed')
) AND stored_at < now() - interval '10 minutes'
"""


class BankEntryDetails:
    """Importing a statement again stores them anew, so a lost or unreadable row is no harm."""

    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database = database
        self._sealer = KeyringSealer(keyring, "bank entry details")

    async def keep(self, by_entry: Mapping[str, str]) -> None:
        await self._database.run(
            "INSERT INTO bank_entry_details (id, sealed)"
            " SELECT * FROM unnest(%s::text[], %s::text[])"
            " ON CONFLICT (id) DO UPDATE SET sealed = excluded.sealed, stored_at = now()",
            [list(by_entry), list(map(self._sealer.seal, by_entry.values()))],
        )

    async def find(self, entry_id: str) -> str | None:
        query = "SELECT sealed FROM bank_entry_details WHERE id = %s"
        row = await self._database.fetch_one(query, [entry_id])
        try:
            return self._sealer.unseal(row[0]) if row else None
        except UnsealError:
            return None


async def erase_resolved(reads: Reads) -> None:
    """A new row is spared, since the read model may not have its entry yet."""
    async with reads.fresh(60) as connection:
        await connection.execute(_ERASE)
