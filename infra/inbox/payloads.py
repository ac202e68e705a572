"""Compresses webhooks' payloads, losing no byte.

A payload is too short to repeat itself, but most of it is its provider's field names. So it is
compressed against a dictionary that outlines the usual events. That makes `dictionary_1.jsonl` a
storage format, which must never change. A better one needs a new number.
"""

from importlib.resources import files

import orjson
import zstandard

from orchestration.providers import RawEvent

FORMAT = 1

# The event's id and subject are stored beside the payload, so one byte stands for each.
_ID, _SUBJECT, _VERBATIM = b"\x01", b"\x02", b"\x03"
_MAGIC = zstandard.FRAME_HEADER


def dictionary() -> bytes:
    """Stripe indents its webhooks, while listed events and Adyen's items are stored compact."""
    lines = files(__package__).joinpath("dictionary_1.jsonl").read_bytes().splitlines()
    events = [each for each in map(orjson.loads, lines) if "data" in each]
    indented = [orjson.dumps(each, option=orjson.OPT_INDENT_2) for each in events]
    return b"".join([*lines, *indented]).replace(b"<id>", _ID).replace(b"<subject>", _SUBJECT)


_DICTIONARY = zstandard.ZstdCompressionDict(dictionary(), zstandard.DICT_TYPE_RAWCONTENT)
# Level 3 saves 8 µs and costs 60 bytes. Higher levels save next to nothing.
_DICTIONARY.precompute_compress(level=9)
_compress = zstandard.ZstdCompressor(dict_data=_DICTIONARY).compress
_decompress = zstandard.ZstdDecompressor(dict_data=_DICTIONARY).decompress


def pack(raw_event: RawEvent) -> bytes:
    text = raw_event.payload
    if _ID in text or _SUBJECT in text or _VERBATIM in text:
        text = _VERBATIM + text
    else:
        # Both are printable, so neither can match a part of the other's replacement.
        text = text.replace(raw_event.id.encode(), _ID)
        text = text.replace(raw_event.subject.encode(), _SUBJECT)
    return _compress(text)[len(_MAGIC) :]


def unpack(
    event_id: str, kind: str, subject: str, stored: bytes | None, payload_format: int | None
) -> RawEvent:
    """The payload is empty if it has been purged."""
    text = stored or b""
    if payload_format not in (None, FORMAT):
        raise ValueError(f"Webhook {event_id} was stored by a later release of Counterfoil.")
    if payload_format:
        text = _decompress(_MAGIC + text)
        if text.startswith(_VERBATIM):
            text = text[1:]
        else:
            text = text.replace(_SUBJECT, subject.encode()).replace(_ID, event_id.encode())
    return RawEvent(event_id, kind, subject, text)
