"""Lossless conversion between a log row and a Kafka message, in CloudEvents' binary mode."""

from datetime import datetime
from functools import lru_cache

from domain.core.values import Instant, rfc3339, to_instant
from infra.event_store.rows import Row
from infra.kafka.ports import Message

_ENDS_COMMIT = {"true": True, "false": False}


class NotAnEventError(Exception):
    pass


# The events of one commit share their time.
@lru_cache(maxsize=16)
def _time_text(at: Instant) -> str:
    return rfc3339(at)


@lru_cache(maxsize=16)
def _instant(text: str) -> Instant:
    return to_instant(datetime.fromisoformat(text))


def cloud_headers(*, event_id: str, source: str, topic: str, at: Instant) -> dict[str, str]:
    return {
        "content-type": "application/json",
        "ce_specversion": "1.0",
        "ce_id": event_id,
        "ce_source": source,
        "ce_type": topic,
        "ce_time": _time_text(at),
    }


def to_message(row: Row) -> Message:
    # The hash serves as the id. A duplicate has the same hash, while an event that a promotion
    # voided differs from the one that reused its sequence number.
    headers = cloud_headers(
        event_id=row.hash.hex(), source=f"/books/{row.book}", topic=row.topic, at=row.recorded_at
    )
    headers |= {
        "ce_subject": row.stream,
        "ce_position": str(row.position),
        "ce_booksequence": str(row.sequence),
        "ce_epoch": str(row.epoch),
        "ce_subjectversion": str(row.version),
        "ce_actor": row.actor,
        "ce_endscommit": "true" if row.ends_commit else "false",
    }
    if row.claim is not None:
        headers["ce_claim"] = row.claim
    return Message(row.book.encode(), row.state, headers)


def to_row(message: Message) -> Row:
    """Checks only the format. Callers verify the hash chain with `expected_hash`."""
    headers = message.headers
    try:
        return Row(
            position=int(headers["ce_position"]),
            book=message.key.decode(),
            sequence=int(headers["ce_booksequence"]),
            epoch=int(headers["ce_epoch"]),
            recorded_at=_instant(headers["ce_time"]),
            stream=headers["ce_subject"],
            version=int(headers["ce_subjectversion"]),
            topic=headers["ce_type"],
            actor=headers["ce_actor"],
            ends_commit=_ENDS_COMMIT[headers["ce_endscommit"]],
            claim=headers.get("ce_claim"),
            state=message.value,
            hash=bytes.fromhex(headers["ce_id"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise NotAnEventError(f"The message is not one of our events: {error!r}") from None
