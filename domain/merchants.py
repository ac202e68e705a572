"""A merchant: the owner of one book, and the terms on which its payments are taken."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.decision import Command, Decision
from domain.events import Change, Opening
from domain.keys import KeyIssued, key_id
from domain.ledger import BalanceOpened, balance_id
from domain.pricing import Pricing
from domain.refusals import conflict, not_found
from domain.values import Value


class MerchantProfile(Value):
    name: str
    pricing: Pricing = Pricing()
    country: str | None = None
    mcc: str | None = None
    descriptor: str | None = None
    provider_accounts: dict[str, str] = {}
    """The merchant's own account id (MID) at each provider that has given it one."""
    reauthorize: bool = False
    offline_limits: dict[str, int] = {}
    """The largest store-and-forward sale in each currency. None is allowed in the others."""


class Merchant(NamedTuple):
    id: str
    profile: MerchantProfile


class MerchantCreated(Opening[Merchant]):
    topic = "merchant.created.v1"

    profile: MerchantProfile

    def open(self, stream: str) -> Merchant:
        return Merchant(stream, self.profile)


class MerchantUpdated(Change[Merchant]):
    topic = "merchant.updated.v1"

    profile: MerchantProfile

    def apply(self, merchant: Merchant) -> Merchant:
        return merchant._replace(profile=self.profile)


@dataclass(frozen=True, kw_only=True)
class CreateMerchant(Command[Merchant]):
    merchant_id: str
    profile: MerchantProfile
    key_digest: str

    def streams(self) -> tuple[str, ...]:
        return (self.merchant_id,)

    def decide(self, decision: Decision) -> Merchant:
        book = self.merchant_id
        if decision.find(book, Merchant):
            raise conflict("merchant_exists", "A merchant already has this id. Try again.")
        merchant = decision.open(book, MerchantCreated(profile=self.profile))
        decision.open(balance_id(book), BalanceOpened())
        first_key = KeyIssued(role="merchant", digest=self.key_digest)
        decision.open(key_id(book, self.key_digest), first_key)
        return merchant


@dataclass(frozen=True, kw_only=True)
class UpdateMerchant(Command[Merchant]):
    """Change the named fields only. Payments already taken keep the price they were taken at."""

    merchant_id: str
    changes: MerchantProfile
    fields: tuple[str, ...]

    def streams(self) -> tuple[str, ...]:
        return (self.merchant_id,)

    def decide(self, decision: Decision) -> Merchant:
        merchant = decision.find(self.merchant_id, Merchant)
        if merchant is None:
            raise not_found("merchant")
        changed = {field: getattr(self.changes, field) for field in self.fields}
        profile = MerchantProfile(**{**dict(merchant.profile), **changed})
        if profile == merchant.profile:
            return merchant
        return decision.record(merchant.id, MerchantUpdated(profile=profile))
