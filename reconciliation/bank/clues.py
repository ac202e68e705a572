"""Reduces a statement's entry to what matching needs, which is all that the log may hold of it."""

import re
from hashlib import sha256
from typing import Any

from domain.bank.entries import MAX_MATCHES, Facts, NamedPayout
from domain.bank.matching import hashed_reference
from domain.bank.statements import Charge, Entry, Party, References
from domain.ledger import chart
from domain.payouts.files import batch_numbers_in, references_in, squeezed
from infra.settings import Settings
from infra.settings.bank import BankRule
from infra.settings.bank_accounts import account_called

_CODE = re.compile(r"[A-Z0-9/]{1,16}")
_REASON = re.compile(r"[A-Z0-9]{2,4}")
_ADYEN_PAYOUT = re.compile(r"TX[0-9]{4,30}XT")
_STRIPE_PAYOUT = re.compile(r"(?<![0-9A-Z])PO_[0-9A-Z]{1,24}")
_WRAPPED_STRIPE_PAYOUT = re.compile(r"PO_[0-9A-Z]{24}")
_SHOWN_LENGTH = 500

Clues = dict[str, Any]
"""The optional fields of `Facts`, as JSON. Its payouts and blocks have yet to be looked up."""


def short_hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:12]


def _payers_ids(references: References) -> list[str]:
    ids = (*references[:5], references.creditor)
    return [each for each in ids if each]


def _code(text: str | None, pattern: re.Pattern[str]) -> str | None:
    return text if text and pattern.fullmatch(text) else None


def _total(charges: tuple[Charge, ...], currency: str) -> int:
    return sum([x.amount for x in charges if x.currency == currency and x.included is not False])


def facts_from(account: str, currency: str, day: str, amount: int, clues: Clues) -> Facts:
    fields: Clues = {name: tuple(x) if type(x) is list else x for name, x in clues.items()}
    if "payouts" in fields:
        fields["payouts"] = tuple(map(NamedPayout._make, fields["payouts"]))
    return Facts(account=account, currency=currency, day=day, amount=amount, **fields)


class ClueFinder:
    """Reads the entries of one of our bank accounts."""

    def __init__(self, settings: Settings, account: str) -> None:
        self._settings = settings
        self._account = account
        self._senders = {
            name: [*map(squeezed, (terms.protocol, *settings.bank.senders.get(name, ())))]
            for name, terms in settings.providers.items()
        }
        rules = settings.bank.rules.values()
        self._rules = [each for each in rules if each.bank_account in (None, account)]
        own = settings.bank_accounts[account]
        self._others = {
            name: each
            for name, each in settings.bank_accounts.items()
            if each.currency == own.currency and name != account
        }

    def read(self, entry: Entry) -> tuple[Clues, dict[str, str], str]:
        """Return its clues, what a person needs to see of it, and a hash of all that it says."""
        texts = [" | ".join([*_payers_ids(x.references), x.text]) for x in entry.transactions]
        texts.append(" | ".join([*_payers_ids(entry.references), entry.text]))
        parties = [each.counterparty for each in entry.transactions if each.counterparty]
        text = " | ".join(texts)
        who = " | ".join([part for party in parties for part in party if part])
        tight, tight_who = squeezed(text), squeezed(who)
        bank_reference = entry.references.bank or entry.transactions[0].references.bank

        charges = _total(entry.charges, entry.currency)
        clues = {
            "code": _code(entry.code, _CODE),
            "charges": charges
            or sum([_total(each.charges, entry.currency) for each in entry.transactions]),
            "payouts": "PO" in tight and self._payouts(entry, texts),
            "blocks": "PB" in tight and batch_numbers_in(tight) and [tight],
            "bank_reference": bank_reference and short_hash(bank_reference),
            "book_to": self._own_account(parties) or self._by_rule(entry, tight, tight_who),
            **self._providers(text, tight, tight_who),
        }
        if entry.amount < 0 and not clues["book_to"]:
            ids = (entry.references, *(each.references for each in entry.transactions))
            clues["is_identified"] = bool(parties) or any(x.block or x.end_to_end for x in ids)
        words = (part for each in texts for part in each.split(" | ") if part)
        shown = {
            "counterparty": who[:_SHOWN_LENGTH],
            "text": " | ".join(dict.fromkeys(words))[:_SHOWN_LENGTH],
            "bank_reference": bank_reference or "",
        }
        whole = f"{entry.amount}|{bank_reference}|{tight}|{tight_who}"
        return {name: each for name, each in clues.items() if each}, shown, whole

    @staticmethod
    def _payouts(entry: Entry, texts: list[str]) -> list[tuple[str, int | None, str | None]]:
        found: dict[str, tuple[str, int | None, str | None]] = {}
        for each, text in zip((*entry.transactions, None), texts, strict=True):
            amount, code = (
                (each.amount, _code(each.return_reason, _REASON)) if each else (None, None)
            )
            for reference in sorted(references_in(text)):
                found.setdefault(reference, (reference, amount, code))
        return list(found.values())[:MAX_MATCHES]

    def _providers(self, text: str, tight: str, tight_who: str) -> Clues:
        by_protocol = {"adyen": _ADYEN_PAYOUT.findall(tight), "stripe": []}
        if "PO_" in tight:
            wrapped = map(hashed_reference, _WRAPPED_STRIPE_PAYOUT.findall(tight))
            by_protocol["stripe"] = [*_STRIPE_PAYOUT.findall(text.upper()), *wrapped]
        senders = [
            name
            for name, words in self._senders.items()
            if by_protocol.get(self._settings.providers[name].protocol)
            or any(word in tight or word in tight_who for word in words)
        ]
        references = dict.fromkeys(each for found in by_protocol.values() for each in found)
        return {"senders": senders, "references": list(references)[:MAX_MATCHES]}

    def _own_account(self, parties: list[Party]) -> str | None:
        if not (self._others and len(parties) == 1 and parties[0].account):
            return None
        other = account_called(self._others, parties[0].account, None)
        return chart.bank(other) if other else None

    def _by_rule(self, entry: Entry, tight: str, tight_who: str) -> str | None:
        def covers(rule: BankRule) -> bool:
            codes = (entry.code or "", entry.bank_code or "")
            return (
                rule.direction in (None, "credit" if entry.amount > 0 else "debit")
                and abs(entry.amount) <= (rule.max_amount or abs(entry.amount))
                and any(each.upper().startswith((rule.code or "").upper()) for each in codes)
                and squeezed(rule.text or "") in tight
                and squeezed(rule.counterparty or "") in tight_who
            )

        return next((each.account for each in self._rules if covers(each)), None)
