"""Stores the shared circuit breakers in one shard."""

from psycopg.types.json import Jsonb

from infra.postgres.database import WITHOUT_WAITING_FOR_DISK, Database
from orchestration.breaker import BreakerChange
from orchestration.shared_breakers import SharedBreaker

_TIMEOUT_SECONDS = 1.0
_REPLACE = f"""
INSERT INTO breakers SELECT %s, %s FROM {WITHOUT_WAITING_FOR_DISK}
ON CONFLICT (provider) DO UPDATE SET state = excluded.state WHERE breakers.state = %s
"""


class PostgresBreakers:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def read(self) -> dict[str, SharedBreaker]:
        async with self._database.pooled(_TIMEOUT_SECONDS) as connection:
            cursor = await connection.execute("SELECT provider, state FROM breakers")
            return {
                provider: SharedBreaker(BreakerChange(*change), *turn)
                for provider, (change, *turn) in await cursor.fetchall()
            }

    async def replace(self, provider: str, old: SharedBreaker | None, new: SharedBreaker) -> bool:
        async with self._database.pooled(_TIMEOUT_SECONDS) as connection:
            cursor = await connection.execute(_REPLACE, [provider, Jsonb(new), Jsonb(old)])
            return cursor.rowcount == 1
