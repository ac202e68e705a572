"""The settings that decisions depend on. Events store what was decided, never the settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from domain.core.ids import PPM, stable_random
from domain.core.values import DAY, HOUR, MINUTE, SECOND, Duration
from domain.merchants.pricing import Pricing
from domain.risk.policy import RiskPolicy


@dataclass(frozen=True, kw_only=True)
class MethodTerms:
    """How one provider offers one payment method."""

    max_amount: int | None = None
    refund_period: Duration | None = None
    """How long after the payment it still takes a refund."""
    fee: Pricing | None = None


@dataclass(frozen=True, kw_only=True)
class ProviderTerms:
    """What a provider supports, what it charges, and how long to wait for it."""

    name: str
    endpoint: str
    account: str | None = None
    has_lookup: bool
    retries_failures: bool = False
    """The provider may itself retry a capture or refund that succeeded and then failed."""
    multiple_captures: bool = False
    """The account takes several captures of one hold."""
    has_final_capture: bool = True
    """A capture can say that it is the last. If not, such an account keeps every remainder."""
    saves_vault_cards: bool = True
    """It can verify a card from the vault without a charge."""
    key_lifetime: Duration
    cannot_carry: Callable[[int, str], str | None]
    cannot_charge: Callable[[str | None, str | None], str | None] = lambda token, customer: None
    takes_checkout_details: bool = False
    timeout: Duration
    not_found_is_final_after: Duration
    fee: Pricing = field(default_factory=Pricing)
    refund_fee: Pricing | None = None
    dispute_fee: Pricing | None = None
    # In these three, `None` allows every value.
    currencies: frozenset[str] | None = None
    countries: frozenset[str] | None = None
    card_brands: frozenset[str] | None = None
    blocked_mccs: frozenset[str] = frozenset()
    needs_merchant_account: bool = False
    methods: Mapping[str, MethodTerms] = field(default_factory=lambda: {"card": MethodTerms()})
    """The payment methods that the account has enabled."""
    credited_early: frozenset[str] = frozenset()
    """The methods whose payments its reports list while the bank may still refuse them."""

    def fee_for(self, method: str | None) -> Pricing:
        """The method's own fee if the contract has one, or else that of a card."""
        own = self.methods.get(method) if method else None
        return (own and own.fee) or self.fee


@dataclass(frozen=True, kw_only=True)
class NetworkRules:
    """The card networks' limits on retries after a decline. They apply to each card."""

    never_retry_codes: frozenset[str] = frozenset(
        {"04", "07", "12", "14", "15", "41", "43", "46", "57", "R0", "R1", "R3"}
    )
    never_retry_advice: frozenset[str] = frozenset({"03", "21"})
    advice_waits: Mapping[str, Duration] = field(
        default_factory=lambda: {
            "24": HOUR,
            **{str(25 + index): days * DAY for index, days in enumerate((1, 2, 4, 6, 8, 10))},
        }
    )
    max_declines_per_day: int = 10
    max_declines_per_30_days: int = 15


@dataclass(frozen=True, kw_only=True)
class Policy:
    """All the settings that a decision can read."""

    providers: Mapping[str, ProviderTerms] = field(default_factory=dict)
    network: NetworkRules = field(default_factory=NetworkRules)
    risk: RiskPolicy = field(default_factory=RiskPolicy)
    order_key: bytes = field(default=b"", repr=False)
    """The installation's key that hides an order's id from providers."""
    bank_currencies: Mapping[str, str] = field(default_factory=dict)
    """The currency of each of our bank accounts."""
    receiving_account: Callable[[str, str], str | None] = lambda currency, provider: None

    warm_ppm: int = 30_000
    slow_p95: Duration = 1_500_000
    slow_penalty_ppm: int = 50_000
    max_cascades: int = 2

    retry_first: Duration = SECOND
    retry_longest: Duration = 5 * MINUTE
    max_retries: int = 12
    check_first: Duration = 2 * SECOND
    check_longest: Duration = 2 * MINUTE
    unknown_alert_after: Duration = 15 * MINUTE
    pending_alert_after: Duration = HOUR
    pending_refund_alert_after: Duration = 3 * DAY
    watch_abandoned_for: Duration = DAY
    # Adyen takes up to ten business days, and public holidays can fall among them.
    provider_retry_window: Duration = 17 * DAY

    shopper_payment_lifetime: Duration = 30 * MINUTE
    unattended_payment_lifetime: Duration = 3 * DAY
    authorization_lifetime: Duration = 7 * DAY
    reauthorize_before_expiry: Duration = 6 * HOUR
    # For eight weeks, a shopper can have a direct debit back without giving a reason.
    debit_release_after: Duration = 56 * DAY

    def retry_ceiling(self, tries: int) -> Duration:
        return min(self.retry_first << min(tries, 32), self.retry_longest)

    def retry_wait(self, object_id: str, tries: int) -> Duration:
        """Use full jitter, so that requests that failed together are not retried together."""
        return self.retry_ceiling(tries) * stable_random(f"retry:{object_id}:{tries}") // PPM

    def check_wait(self, checks: int) -> Duration:
        return min(self.check_first << min(checks, 32), self.check_longest)
