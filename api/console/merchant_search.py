"""Finds merchants by part of their name. Names are sealed, so the database cannot search them."""

from typing import Any

from projections import merchants
from projections.paging import Page, PageRequest, merged_page
from service.parts import Service

_AT_ONCE = 2_000

# For each shard: each merchant's id and row version, with the text that a search looks in. A name
# is opened once in a process, and is forgotten at the first search after its row has changed.
_opened: dict[int, dict[tuple[str, str], str]] = {}


async def merchants_named(service: Service, text: str, page: PageRequest) -> Page:
    """Each row has its `name`. Without `text`, all are listed."""

    async def everywhere(wanted: PageRequest) -> list[dict[str, Any]]:
        found = []
        for shard in service.shards:
            ids = await _matching(shard, text.casefold()) if text else None
            rows, _ = await shard.reads.query(merchants.merchants, wanted, among=ids)
            names = await shard.texts.reveal([row["profile"].get("sealed_name") for row in rows])
            found += [
                row | {"name": name or row["profile"]["name"]}
                for row, name in zip(rows, names, strict=True)
            ]
        return found

    return await merged_page(everywhere, merchants.ORDER, page)


async def _matching(shard: Service, text: str) -> list[str]:
    versions = await shard.reads.query(merchants.row_versions)
    earlier = _opened.get(shard.number, {})
    opened = {each: earlier[each] for each in versions if each in earlier}
    _opened[shard.number] = opened
    new = [each for each in versions if each not in opened]
    for start in range(0, len(new), _AT_ONCE):
        some = new[start : start + _AT_ONCE]
        sealed = await shard.reads.query(merchants.names, [book for book, _ in some])
        names = await shard.texts.reveal(sealed)
        # A standby may get a name's key after the name.
        opened |= {x: f"{x[0]} {names[x[0]]}".casefold() for x in some if names.get(x[0])}
    return [each[0] for each in versions if text in opened.get(each, each[0])]
