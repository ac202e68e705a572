"""Where each bank account stands, for people to read."""

from typing import Any

from reconciliation.bank.balances import read_chains
from reconciliation.bank.matcher import BankMatcher


async def account_summaries(matcher: BankMatcher) -> list[dict[str, Any]]:
    chains = await read_chains(matcher.shards, matcher.settings)
    return [
        {
            "name": name,
            "currency": matcher.settings.bank_accounts[name].currency,
            "first_day": chain.first_day,
            "opening_balance": chain.opening if chain.first_day else None,
            "last_day": chain.days[-1].day if chain.days else None,
            "balance": chain.days[-1].closing if chain.days else None,
            "gaps": {each.day: each.gap for each in chain.days if each.gap},
        }
        for name, (chain, _) in chains.items()
    ]
