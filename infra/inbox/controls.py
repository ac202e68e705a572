"""Operators' actions on the inbox. Each is recorded, with who took it and why."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.card_numbers import holds_card_number
from domain.core.refusals import conflict, invalid, not_found
from domain.core.text import is_plain_text
from domain.core.values import Instant, rfc3339
from infra.inbox.payloads import unpack
from infra.inbox.store import CLOSE, WITH_PAYLOAD
from infra.postgres.database import Database
from infra.postgres.outages import if_available
from orchestration.ports import Clock
from orchestration.webhooks.inbox import COMPARISON
from projections.paging import Page, PageRequest, fetch_page, merged_page

MAX_WHY_LENGTH = 500
WEBHOOK_ID_PREFIX = "whk_"

# Resuming may release a very large number of webhooks.
_RESUME_SECONDS = 600.0

_PAUSES = "SELECT provider, type FROM inbox_pauses ORDER BY provider, type"
_PAUSE = "INSERT INTO inbox_pauses VALUES (%s, %s) ON CONFLICT DO NOTHING"
_IF_DEAD = "number = %(number)s AND state = 'dead'"
_REDRIVE = f"""
UPDATE inbox_unfinished SET state = 'waiting', tries = 0, retry_at = 0, due_at = %(now)s
WHERE {_IF_DEAD}
"""
_CANCEL = CLOSE.format(which=_IF_DEAD, state="'canceled'")
# Paging needs a unique integer key, and each shard has its own numbers.
_IN_SHARD = "SELECT * FROM (SELECT *, {0} AS shard, number * 256 + {0} AS place FROM {1}) AS own"


class WebhookId(NamedTuple):
    """Written `whk_NUMBER`, with `_SHARD` after it outside the first shard."""

    number: int
    shard: int = 0

    @classmethod
    def parse(cls, text: str) -> "WebhookId":
        if match := re.fullmatch(WEBHOOK_ID_PREFIX + "([0-9]{1,18})(?:_([0-9]{1,3}))?", text):
            return cls(int(match[1]), int(match[2] or 0))
        raise not_found("dead letter")

    def __str__(self) -> str:
        return f"{WEBHOOK_ID_PREFIX}{self.number}{f'_{self.shard}' if self.shard else ''}"


@dataclass(frozen=True)
class Operator:
    """Who acts, and why."""

    actor: str
    why: str

    def __post_init__(self) -> None:
        if not self.why.strip():
            raise invalid("why_required", "Say why. It is kept with your name.", "why")
        if len(self.why) > MAX_WHY_LENGTH or not is_plain_text(" ".join(self.why.split())):
            detail = f"The reason must be plain text of at most {MAX_WHY_LENGTH} characters."
            raise invalid("invalid_request", detail, "why")
        if holds_card_number(self.why):
            detail = "The reason holds a card number, and could never be erased."
            raise invalid("card_number_refused", detail, "why")


class InboxControls:
    """The first shard's pauses are the ones that count. The other shards keep copies."""

    def __init__(self, shards: Sequence[Database], clock: Clock) -> None:
        self._shards = shards
        self._first = shards[0]
        self._clock = clock

    async def pause(self, provider: str, event_type: str, by: Operator) -> None:
        """Events of this type are still stored, but wait. Pausing twice is harmless."""
        async with self._acting(self._first, "pause", provider, event_type, by) as connection:
            await connection.execute(_PAUSE, [provider, event_type])
        for database in self._shards[1:]:
            await database.run(_PAUSE, [provider, event_type])

    async def resume(self, provider: str, event_type: str, by: Operator) -> int:
        """Returns how many webhooks were released."""
        async with self._acting(self._first, "resume", provider, event_type, by) as connection:
            released = await _resume(connection, provider, event_type, self._clock())
            if released is None:
                raise conflict("not_paused", f"{event_type} from {provider} is not paused.")
        for database in self._shards[1:]:
            released += await self._resume_copy(database, provider, event_type)
        return released

    async def copy_pauses(self, shard: int) -> None:
        """Makes up for a change that did not reach this shard, or that came before it was added."""
        database = self._shards[shard]
        # The copies are read first, so that one that is made meanwhile is not taken as resumed.
        copies = set(await database.fetch_all(_PAUSES))
        originals = set(await self._first.fetch_all(_PAUSES))
        for pause in originals - copies:
            await database.run(_PAUSE, pause)
        for pause in copies - originals:
            await self._resume_copy(database, *pause)

    async def redrive(self, webhook_id: WebhookId, by: Operator) -> None:
        await self._change_dead_letter("redrive", webhook_id, _REDRIVE, by)

    async def cancel(self, webhook_id: WebhookId, by: Operator) -> None:
        await self._change_dead_letter("cancel", webhook_id, _CANCEL, by)

    async def note(self, action: str, provider: str, target: str, by: Operator) -> None:
        """Record an action that does not itself change the inbox."""
        await self._first.query(self._keep, action, provider, target, by)

    async def webhook(self, webhook_id: WebhookId) -> dict[str, Any]:
        """Includes the raw payload, which can hold personal data, until that is purged."""
        number, shard = webhook_id
        query = f"SELECT * FROM inbox AS webhook {WITH_PAYLOAD} WHERE number = %s"
        for row in await self._rows(shard, query, number) if shard < len(self._shards) else ():
            event = unpack(row["id"], row["type"], row["subject"], row["payload"], row["format"])
            payload = event.payload.decode(errors="replace") or None
            return _webhook_document(row) | {"payload": payload}
        raise not_found("webhook")

    async def about(self, subjects: Collection[str], most: int) -> list[dict[str, Any]]:
        """The webhooks about these provider ids, unless waiting or in a shard that is down."""
        query = (
            "SELECT * FROM inbox WHERE subject = ANY(%s) AND state <> 'waiting'"
            " ORDER BY number + 0 LIMIT %s"
        )
        asked = (self._rows(n, query, list(subjects), most) for n in range(len(self._shards)))
        rows = [row for own in await asyncio.gather(*map(if_available, asked)) for row in own or ()]
        rows.sort(key=lambda row: row["received_at"])
        return list(map(_webhook_document, rows[:most]))

    async def dead_letters(self, page: PageRequest) -> Page:
        dead = {"state = %s": "dead"}
        return await self._page("inbox_unfinished", dead, "received_at", page, _webhook_document)

    async def pauses(self) -> list[dict[str, Any]]:
        rows = await self._first.fetch_all(_PAUSES)
        return [{"provider": provider, "type": kind} for provider, kind in rows]

    async def actions(self, page: PageRequest) -> Page:
        return await self._page("inbox_actions", {}, "at", page, _action_document)

    async def _rows(self, shard: int, query: str, *values: object) -> list[dict[str, Any]]:
        async with self._shards[shard].pooled() as connection:
            cursor = await connection.cursor(row_factory=dict_row).execute(query, values)
            return [row | {"shard": shard} for row in await cursor.fetchall()]

    async def _page(
        self,
        table: str,
        conditions: dict[str, Any],
        time: str,
        page: PageRequest,
        document: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> Page:
        order = time, "place"

        async def rows(wanted: PageRequest) -> list[dict[str, Any]]:
            found = []
            for shard, database in enumerate(self._shards):
                select = _IN_SHARD.format(shard, table)
                own = await database.query(fetch_page, select, conditions, order, wanted, time)
                found += own.rows
            return found

        merged, cursor = await merged_page(rows, order, page)
        return Page(list(map(document, merged)), cursor)

    async def _resume_copy(self, database: Database, provider: str, event_type: str) -> int:
        async with database.pooled(_RESUME_SECONDS) as connection, connection.transaction():
            return await _resume(connection, provider, event_type, self._clock()) or 0

    async def _change_dead_letter(
        self, action: str, webhook_id: WebhookId, statement: str, by: Operator
    ) -> None:
        webhook, database = await self.webhook(webhook_id), self._shards[webhook_id.shard]
        target = f"{webhook['id']} {webhook['event']}"
        async with self._acting(database, action, webhook["provider"], target, by) as connection:
            values = {"number": webhook_id.number, "now": self._clock()}
            if not (await connection.execute(statement, values)).rowcount:
                raise conflict("not_a_dead_letter", "This webhook is not a dead letter.")

    @asynccontextmanager
    async def _acting(
        self, database: Database, action: str, provider: str, target: str, by: Operator
    ) -> AsyncIterator[AsyncConnection]:
        async with database.pooled(_RESUME_SECONDS) as connection, connection.transaction():
            yield connection
            await self._keep(connection, action, provider, target, by)

    async def _keep(
        self, connection: AsyncConnection, action: str, provider: str, target: str, by: Operator
    ) -> None:
        await connection.execute(
            "INSERT INTO inbox_actions (at, actor, action, provider, target, why)"
            " VALUES (%s, %s, %s, %s, %s, %s)",
            [self._clock(), by.actor, action, provider, target, by.why],
        )


async def _resume(
    connection: AsyncConnection, provider: str, event_type: str, now: Instant
) -> int | None:
    """Returns how many webhooks were released, or None if the type is not paused."""
    lifted = await connection.execute(
        "DELETE FROM inbox_pauses WHERE provider = %s AND type = %s", [provider, event_type]
    )
    if not lifted.rowcount:
        return None
    released = await connection.execute(
        "UPDATE inbox_unfinished SET state = 'waiting', due_at = %s"
        " WHERE state = 'paused' AND provider = %s AND type IN (%s, %s)",
        [now, provider, event_type, COMPARISON],
    )
    return released.rowcount


def _action_document(row: dict[str, Any]) -> dict[str, Any]:
    shown = ("number", "at", "actor", "action", "provider", "target", "why")
    return {name: row[name] for name in shown} | {"at": rfc3339(row["at"])}


def _webhook_document(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": str(WebhookId(row["number"], row["shard"])),
        "kind": "webhook",
        "created_at": rfc3339(row["received_at"]),
        "provider": row["provider"],
        "event": row["id"],
        "type": row["type"],
        "subject": row["subject"],
        "state": row["state"],
        "reason": row["reason"],
        "tries": row["tries"],
    }
