"""Refusing a file that belongs to another account or provider, or was imported under one."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial

from domain.settlement.claims import line_id
from domain.settlement.files import imported_under
from domain.settlement.lines import Line
from domain.settlement.provider_accounts import DescribeProviderAccount
from projections import settlement_queries as queries
from projections.settlement_files import merchants_accounts
from reconciliation.importing.line_poster import LINES_PER_COMMAND, LinePoster
from reconciliation.readers.summary import Summary


async def wrong_provider_reason(
    poster: LinePoster,
    summary: Summary,
    chunks: Iterator[list[Line]],
    account_keys: Sequence[str],
) -> str | None:
    """Return the reason why the file cannot be this provider's, or None.

    Reading stops at the first payment of this provider. After that, only the lines that concern no
    payment are checked, because they would be booked under any provider without a case.
    """
    if foreign := await foreign_accounts(poster, summary.accounts):
        own = poster.settings.providers[poster.provider].account or "another"
        return (
            f"it names the account {foreign[0]}, but {poster.provider}'s account is {own}. If its "
            "money belongs in these books too, add it to the provider's other_accounts"
        )
    async with poster.shards.house() as connection:
        importers = await queries.importers(connection, summary.sha256)
    is_repeat = importers.pop(poster.provider, False)
    earlier = [name for name, has_it in importers.items() if has_it]
    # Two providers' reports of a day without lines can be the same to the byte.
    if earlier and summary.lines and not is_repeat:
        return imported_under("it", min(earlier))
    others = [name for name in poster.other_providers if name in importers]
    await poster.shards.catch_up()
    while lines := await asyncio.to_thread(next, chunks, None):
        refs = [line.approval_ref or line.key for line in lines]
        query = partial(queries.providers_knowing, refs=refs)
        knowing = await poster.shards.rows(query, fresh=False)
        if knowing and poster.provider not in knowing:
            return f"its payments were made at {min(knowing)}, not at {poster.provider}"
        if cause := await _claimed_elsewhere(poster, others, [line.key for line in lines]):
            return cause
        if knowing:
            return await _claimed_elsewhere(poster, others, account_keys)
    return None


async def foreign_accounts(poster: LinePoster, named: Sequence[str]) -> list[str]:
    """Return the accounts that no provider setting, merchant or rule names."""
    terms = poster.settings.providers[poster.provider]

    def unknown(*known: str | None) -> list[str]:
        ours = {name.lower() for name in (terms.account, *terms.other_accounts, *known) if name}
        return [name for name in named if name.lower() not in ours]

    if not unknown():
        return []
    rules = (await poster.bus.submit(DescribeProviderAccount(provider=poster.provider))).rules
    merchants = await poster.shards.rows(partial(merchants_accounts, provider=poster.provider))
    return unknown(*merchants, *(rule.provider_account for rule in rules.values()))


async def _claimed_elsewhere(
    poster: LinePoster, others: list[str], keys: Sequence[str]
) -> str | None:
    for other in others:
        for start in range(0, len(keys), LINES_PER_COMMAND):
            theirs = await _claimed(poster, other, keys[start : start + LINES_PER_COMMAND])
            # A line that both providers have is already booked, so a repeat does no more harm.
            if theirs and (new := theirs - await _claimed(poster, poster.provider, list(theirs))):
                return imported_under(f"its line {min(new)}", other)
    return None


async def _claimed(poster: LinePoster, provider: str, keys: Sequence[str]) -> set[str]:
    by_id = {line_id(provider, key): key for key in keys}
    return {by_id[x] for x in await poster.shards.rows(partial(queries.known_lines, ids=by_id))}
