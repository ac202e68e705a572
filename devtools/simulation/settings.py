"""The settings of a simulated installation: the product's defaults, but with waits of seconds."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from devtools.sandbox.adyen.account import MERCHANT_ACCOUNT
from devtools.simulation.scheduler import START
from domain.core.values import MINUTE, SECOND, to_datetime
from domain.merchants.pricing import Quote
from domain.payments.methods import METHODS
from domain.payouts.files import PayoutFormat
from infra.settings import Settings
from infra.settings.bank import BankRule, BankSettings
from infra.settings.bank_accounts import BankAccountSettings
from infra.settings.base import Secret
from infra.settings.database import DatabaseSettings, ShardSettings
from infra.settings.payments import BreakerSettings, PaymentSettings
from infra.settings.providers import ProviderSettings
from infra.settings.region import RegionSettings
from orchestration.webhooks.sweeps import Schedule

LEASE_SECONDS = 1.5
TIMEOUT_SECONDS = 1
DEBIT_DELAY_SECONDS = 3
SWEEPS = (
    Schedule(kind="backfill", every=3 * SECOND, overlap=10 * MINUTE),
    Schedule(kind="comparison", every=7 * SECOND, overlap=10 * MINUTE),
)
OPENING_BALANCE = 10**8
_IBANS = {"EUR": "DE02120300000000202051", "JPY": "DE02500105170137075030"}


class Banking(NamedTuple):
    version: PayoutFormat
    has_cut_over: bool


def _bank_accounts(bank: Banking) -> dict[str, BankAccountSettings]:
    shared: dict[str, Any] = {"name": "Platform"}
    if bank.has_cut_over:
        shared |= {"cut_over": to_datetime(START).date(), "opening_balance": OPENING_BALANCE}
    accounts = {
        currency.lower(): BankAccountSettings(
            currency=currency, iban=iban, payout_format=bank.version, **shared
        )
        for currency, iban in _IBANS.items()
    }
    domestic: dict[str, Any] = {"routing_number": "021000021", "account_number": "123456789"}
    return accounts | {"usd": BankAccountSettings(currency="USD", **domestic, **shared)}


@cache
def settings_for(
    contracts: tuple[tuple[str, str, str, int], ...],
    max_retries: int,
    calls_per_second: int,
    shards: int,
    bank: Banking | None = None,
    *,
    multiple_captures: bool = False,
) -> Settings:
    """A contract is a provider's name, protocol, percentage and fixed fee."""
    providers = {
        name: ProviderSettings(
            protocol=protocol,
            api_key=Secret(file=Path("unread")),
            account=MERCHANT_ACCOUNT if protocol == "adyen" else None,
            timeout_seconds=TIMEOUT_SECONDS,
            not_found_is_final_after_seconds=3,
            calls_per_second=calls_per_second,
            multiple_captures=multiple_captures,
            payment_methods=frozenset(METHODS),
            fee=Quote(percent=percent, fixed={"*": fixed}),
        )
        for name, protocol, percent, fixed in contracts
    }
    payments = PaymentSettings(
        answer_wait_seconds=0.7,
        retry_first_seconds=0.3,
        retry_longest_seconds=5,
        max_retries=max_retries,
        check_first_seconds=0.4,
        check_longest_seconds=8,
        unknown_alert_after_seconds=6,
        pending_alert_after_seconds=30,
        pending_refund_alert_after_seconds=30,
        watch_abandoned_for_seconds=60,
        provider_retry_window_seconds=20,
        shopper_payment_lifetime_seconds=30,
        unattended_payment_lifetime_seconds=60,
        debit_release_after_seconds=DEBIT_DELAY_SECONDS,
    )
    # Not validated as a whole, which would let the environment's variables into the run.
    return Settings.model_construct(
        providers=providers,
        database=DatabaseSettings(more_shards=(ShardSettings(),) * (shards - 1)),
        payments=payments,
        bank_accounts=_bank_accounts(bank) if bank else {},
        bank=BankSettings(rules={"fees": BankRule(account="bank_fees", text="ACCOUNT FEE")}),
        breakers=BreakerSettings(
            min_failures=3, open_first_seconds=1, open_longest_seconds=4, ramp_seconds=2
        ),
        region=RegionSettings(
            lease_seconds=LEASE_SECONDS, stream_wait_seconds=0.4, peer_wait_seconds=0.5
        ),
    )
