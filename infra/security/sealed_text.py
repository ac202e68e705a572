"""Seals free text for the log, under one key for each object. The keys are kept beside the log."""

import hmac
from base64 import b64encode
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import orjson
from cryptography.exceptions import InvalidTag

from domain.core.card_numbers import refuse_card_numbers
from domain.core.ids import shard_number
from domain.core.sealed import Sealed
from domain.merchants.merchant import Merchant
from infra.event_store.routing import for_shard_of
from infra.security.sealing import AesSealer
from infra.security.text_keys import TextKeys

Document = TypeVar("Document")

_DIGEST_BYTES = 18
_FIELDS = Sealed.model_fields.keys()
_ROWS_AT_ONCE = 500

_Place = tuple[Any, Any, dict[str, Any]]
"""A dict or list, a key or index in it, and the fields of the sealed text that is there."""


class TextSealer:
    """Seals text before a command is sent, and opens it on its way to a reader.

    Read models hold it sealed. Text whose key is gone reads as None, and such an object as empty.
    """

    def __init__(self, shards: Sequence[TextKeys], hashing_key: bytes) -> None:
        self._shards = shards
        self._hashing_key = hashing_key

    def keys_of(self, object_id: str) -> TextKeys:
        return for_shard_of(object_id, self._shards)

    async def seal(self, subject: str, text: str | None, field: str) -> Sealed | None:
        (sealed,) = await self.seal_all(subject, [text], field)
        return sealed

    async def seal_all(
        self, subject: str, texts: Sequence[str | None], field: str
    ) -> list[Sealed | None]:
        """Seal one object's texts. If all are None, nothing is stored and no query is made."""
        if all(text is None for text in texts):
            return [None] * len(texts)
        # The writer's own check cannot see into sealed text.
        for text in texts:
            refuse_card_numbers({field: text})
        cipher = AesSealer(await self.keys_of(subject).create(subject))
        return [
            None
            if text is None
            else Sealed(
                format=1,
                subject=subject,
                digest=self.digest(subject, text),
                ciphertext=cipher.seal(text),
            )
            for text in texts
        ]

    async def seal_object(self, subject: str, fields: dict[str, str]) -> Sealed:
        cipher, text = AesSealer(await self.keys_of(subject).create(subject)), as_json(fields)
        digest = self.digest(subject, text)
        return Sealed(format=2, subject=subject, digest=digest, ciphertext=cipher.seal(text))

    def digest(self, subject: str, text: str) -> str:
        """The hash is keyed, because short text could be guessed from a plain one."""
        return b64encode(self.hash(subject, text)[:_DIGEST_BYTES]).decode()

    def hash(self, subject: str, text: str) -> bytes:
        return hmac.digest(self._hashing_key, f"{subject}:{text}".encode(), "sha256")

    async def unseal(self, sealed: Sealed | None) -> str | None:
        text: Any = await self.reveal(sealed)
        return None if text is None else str(text)

    async def with_name(self, merchant: Merchant) -> Merchant:
        """For showing only: a command must never be given the name in the clear."""
        name = await self.unseal(merchant.profile.sealed_name) or merchant.profile.name
        return merchant._replace(profile=merchant.profile.model_copy(update={"name": name}))

    async def reveal(self, document: Document) -> Document:
        """Copy dicts and lists, with the text in place of each `Sealed` or its `model_dump()`."""
        places: list[_Place] = []
        copy = _copied([document], places)
        subjects = {sealed["subject"] for _, _, sealed in places}
        ciphers: dict[str, AesSealer] = {}
        for number, shard in enumerate(self._shards if places else ()):
            if wanted := [each for each in subjects if shard_number(each) == number]:
                ciphers |= {n: AesSealer(key) for n, key in (await shard.find(wanted)).items()}
        for holder, name, sealed in places:
            text = None
            with suppress(KeyError, InvalidTag):
                text = ciphers[sealed["subject"]].unseal(sealed["ciphertext"])
            holder[name] = orjson.loads(text or "{}") if sealed["format"] == 2 else text
        revealed: Document = copy[0]
        return revealed

    async def reveal_each(
        self, rows: AsyncIterable[dict[str, Any]], *columns: str
    ) -> AsyncIterator[dict[str, Any]]:
        """Open these columns in a long run of rows, with one query for many of them."""
        source = aiter(rows)
        while True:
            some: list[dict[str, Any]] = []
            while len(some) < _ROWS_AT_ONCE and (row := await anext(source, None)):
                some.append(row)
            texts = await self.reveal([{name: each[name] for name in columns} for each in some])
            for each, opened in zip(some, texts, strict=True):
                yield each | opened
            if len(some) < _ROWS_AT_ONCE:
                return


def as_json(value: object) -> str:
    """Equal objects give equal text, whatever the order of their keys."""
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()


def _copied(holder: dict[Any, Any] | list[Any], places: list[_Place]) -> Any:
    copy = holder.copy()
    for name, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list):
            # A client's `metadata` holds only strings, so it cannot pass for sealed text.
            if type(value) is dict and value.get("format") in (1, 2) and value.keys() == _FIELDS:
                places.append((copy, name, value))
            else:
                copy[name] = _copied(value, places)
        elif type(value) is Sealed:
            places.append((copy, name, vars(value)))
    return copy
