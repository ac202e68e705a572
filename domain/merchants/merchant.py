"""A merchant: the owner of one book, and the terms on which its payments are taken."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.refusals import RefusalError, conflict, invalid, not_found
from domain.core.sealed import Sealed
from domain.core.values import Instant, Value
from domain.erasure.redactions import Redaction
from domain.ledger.journal import BalanceOpened, balance_id
from domain.merchants.keys import ApiKey, KeyIssued, key_id
from domain.merchants.payout_schedule import PayoutSchedule, changed_schedule
from domain.merchants.pricing import Pricing, RollingReserve

MAX_PROVIDER_ACCOUNTS = 16
MAX_METADATA_KEYS = 50


class MerchantProfile(Value):
    """The merchant's terms. Its sub-accounts have the same ones."""

    name: str
    """Its id, if it has a `sealed_name` or is redacted."""
    pricing: Pricing = Pricing()
    country: str | None = None
    mcc: str | None = None
    descriptor: str | None = None
    provider_accounts: dict[str, str] = {}
    """The merchant's own account id (MID) at each provider that has given it one."""
    reauthorize: bool = False
    offline_limits: dict[str, int] = {}
    """The largest store-and-forward sale, by currency. Other currencies allow no such sale."""
    payments_enabled: bool | None = None
    payouts_enabled: bool | None = None
    """Each is False while the merchant is suspended, and otherwise None."""
    payout_schedule: PayoutSchedule | None = None
    metadata: dict[str, Sealed] | None = None
    """Each key with its value, under the key's keyed hash."""
    legal_details: dict[str, Sealed] | None = None
    reserve: RollingReserve | None = None
    sealed_name: Sealed | None = None


class Merchant(NamedTuple):
    id: str
    profile: MerchantProfile
    revision: int = 0
    """How often the terms have changed. A sub-account has its parent's count."""
    parent_id: str | None = None
    sub_accounts: Mapping[str, str] = {}
    """The ids of its sub-accounts, by name."""
    redactions: Mapping[str, Redaction] = {}


def require_payments_enabled(merchant: Merchant, field: str | None = None) -> None:
    """Only new money is refused. Captures of earlier payments, refunds and chargebacks go on."""
    if merchant.profile.payments_enabled is False:
        detail = f"The payments of {merchant.id} are suspended."
        raise RefusalError("conflict", "payments_suspended", detail, field)


class MerchantCreated(Opening[Merchant]):
    topic = "merchant.created.v1"

    profile: MerchantProfile
    parent_id: str | None = None
    revision: int | None = None
    """Only a sub-account has `parent_id` and `revision`."""

    def open(self, stream: str) -> Merchant:
        return Merchant(stream, self.profile, self.revision or 0, self.parent_id)


class MerchantUpdated(Change[Merchant]):
    topic = "merchant.updated.v1"

    profile: MerchantProfile
    revision: int | None = None
    """Set only for a sub-account, to its parent's revision."""

    def apply(self, merchant: Merchant) -> Merchant:
        revision = self.revision or merchant.revision + 1
        return merchant._replace(profile=self.profile, revision=revision)


@dataclass(frozen=True, kw_only=True)
class CreateMerchant(Command[Merchant]):
    merchant_id: str
    profile: MerchantProfile
    key_digest: str
    patch: dict[str, Any] | None = None
    """Further fields of the profile, as `UpdateMerchant` takes them."""

    def streams(self) -> tuple[str, ...]:
        return (self.merchant_id,)

    def decide(self, decision: Decision) -> Merchant:
        book = self.merchant_id
        if existing := decision.find(book, Merchant):
            if decision.find(key_id(book, self.key_digest), ApiKey):
                return existing
            raise conflict("merchant_exists", "A merchant already has this id. Try again.")
        profile = patched(self.profile, self.patch or {}, decision.now)
        merchant = decision.open(book, MerchantCreated(profile=profile))
        decision.open(balance_id(book), BalanceOpened())
        first_key = KeyIssued(role="merchant", digest=self.key_digest)
        decision.open(key_id(book, self.key_digest), first_key)
        return merchant


def _merged(stored: Mapping[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    """Apply a JSON merge patch (RFC 7396): objects merge at every depth, and None removes."""
    merged = dict(stored)
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, Mapping):
            merged[name] = _merged(merged.get(name) or {}, value)
        else:
            merged[name] = value
    return merged


def patched(profile: MerchantProfile, patch: Mapping[str, Any], now: Instant) -> MerchantProfile:
    fields = _merged(profile.model_dump(exclude_none=True), patch)
    limits = {"provider_accounts": MAX_PROVIDER_ACCOUNTS, "metadata": MAX_METADATA_KEYS}
    for name, most in limits.items():
        if len(fields.get(name, ())) > most:
            raise invalid("invalid_request", f"{name}: a merchant may have {most} at most", name)
    if (reserve := fields.get("reserve")) is not None and len(reserve) < 2:
        raise invalid("invalid_request", "reserve: a new one needs percent and days", "reserve")
    # A field is left out of the log while it has its default.
    for name in ("payments_enabled", "payouts_enabled"):
        fields[name] = False if fields.get(name) is False else None
    for name in ("metadata", "legal_details"):
        fields[name] = fields.get(name) or None
    merged, asked = fields.get("payout_schedule", {}), patch.get("payout_schedule") or {}
    fields["payout_schedule"] = changed_schedule(profile.payout_schedule, merged, asked, now)
    return MerchantProfile(**fields)


@dataclass(frozen=True, kw_only=True)
class UpdateMerchant(Command[Merchant]):
    """Change the named fields only. Payments already taken keep the terms they were taken on."""

    merchant_id: str
    patch: dict[str, Any]
    """The writer merges the patch, so that two concurrent changes both take effect."""

    def streams(self) -> tuple[str, ...]:
        return (self.merchant_id,)

    def decide(self, decision: Decision) -> Merchant:
        merchant = decision.find(self.merchant_id, Merchant)
        if merchant is None:
            raise not_found("merchant")
        if merchant.parent_id:
            raise conflict(
                "is_a_sub_account", "A sub-account has its parent's terms. Change those."
            )
        profile = patched(merchant.profile, self.patch, decision.now)
        # Text that is given again counts as a change, because the old copy may have been erased.
        if profile.model_dump() == merchant.profile.model_dump():
            return merchant
        return decision.record(merchant.id, MerchantUpdated(profile=profile))
