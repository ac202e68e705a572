"""The requests that a provider's account is not set up for, and what the operator has to change."""

import structlog

from domain.core.values import DAY, Instant
from domain.payments.context import ProviderCall
from domain.payments.providers import ProviderResponse, SetupFault
from domain.routing.traffic import Misconfiguration

log = structlog.get_logger()

ADVICE: dict[SetupFault, str] = {
    "credentials": "Replace the API key with `counterfoil provider add NAME --update`.",
    "permissions": (
        "Check the account's name, and give the API key access to that account's payments in the "
        "provider's dashboard."
    ),
    "payment_method": (
        "Enable the payment method for this account, currency and country in the provider's "
        "dashboard, or narrow the provider's `currencies`, `countries` or `card_brands`."
    ),
    "raw_card_data": (
        "Ask the provider to enable raw card data for this account, which cards from the vault "
        "need, or pay with the provider's own tokens."
    ),
    "account": (
        "Find the request in the provider's dashboard, whose log names what the account lacks, "
        "such as its activation for live payments."
    ),
}
_REMEMBERED_FOR = DAY
_MOST_REMEMBERED = 50


class SetupFaults:
    """One provider's setup faults. Each clears when a similar request succeeds, or after a day."""

    def __init__(self) -> None:
        self._faults: dict[tuple[object, ...], Misconfiguration] = {}

    def observe(self, call: ProviderCall, response: ProviderResponse, now: Instant) -> None:
        if not (response.setup_fault or self._faults):
            return
        attempt, asked = call.attempt, call.attempt.instruction
        kind = (asked.action, asked.account, asked.currency, asked.method, asked.vaulted, call.card)
        if response.setup_fault is None:
            if response.outcome in ("approved", "pending", "requires_action"):
                self._faults.pop(kind, None)
            return
        known = self._faults.pop(kind, None)
        fault = self._faults[kind] = Misconfiguration(
            code=response.code,
            advice=ADVICE[response.setup_fault],
            action=asked.action,
            account=asked.account,
            currency=asked.currency,
            card_brand=call.card.brand if call.card else None,
            attempt_id=attempt.id,
            last_at=now,
        )
        if len(self._faults) > _MOST_REMEMBERED:
            del self._faults[next(iter(self._faults))]
        if known is None or known.code != fault.code:
            log.warning("provider_misconfigured", provider=attempt.provider, **fault._asdict())

    def current(self, now: Instant) -> tuple[Misconfiguration, ...]:
        if not self._faults:
            return ()
        faults = self._faults.items()
        self._faults = {kind: f for kind, f in faults if now < f.last_at + _REMEMBERED_FOR}
        return tuple(self._faults.values())
