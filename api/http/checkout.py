"""The steps between a merchant's request and the command that takes the payment."""

import time
from dataclasses import fields, replace

from prometheus_client import Counter, Histogram

from api.http.payment_schemas import NewPayment
from api.http.shopper_schema import ShopperDetails
from domain.core.ids import book_of
from domain.core.refusals import invalid
from domain.payments.authorizing import sends_details
from domain.payments.commands import TakePayment
from domain.payments.request import Mandate, MethodChoice, PaymentRequest
from infra.risk.store import PostgresChecks
from infra.security import checkout_details
from orchestration.checkout_details import BankAccount, CheckoutDetails
from orchestration.risk.ports import Shopper
from service.parts import Service

_CHECKS = Counter("counterfoil_fraud_checks", "Checks at checkout: scored, or why not", ["result"])
_SECONDS = Histogram(
    "counterfoil_fraud_step_seconds",
    "What the fraud step adds to checkout",
    buckets=(0.01, 0.05, 0.1, 0.2, 0.3, 0.305, 0.31, 0.32, 0.35, 0.5, 0.505, 0.51, 0.52, 1),
)


async def with_method(
    service: Service, payment_id: str, request: PaymentRequest, body: NewPayment
) -> PaymentRequest:
    """Add a method other than a card. One that needs no token may go to any provider."""
    given, mandate = body.payment_method, None
    country = given.country or (body.shopper.billing_country if body.shopper else None)
    if given.iban and given.mandate:
        texts = {"last4": given.iban[-4:], "account_holder": given.account_holder}
        texts |= given.mandate.model_dump(exclude={"accepted_at"})
        sealed = await service.texts.seal_all(payment_id, [*texts.values()], "payment_method")
        fields = {
            "fingerprint": service.texts.digest(book_of(payment_id), given.iban),
            "accepted_at": given.mandate.accepted_at,
        }
        mandate = Mandate.model_validate(fields | dict(zip(texts, sealed, strict=True)))
        country = given.iban[:2]
    elif given.flow == "debit":
        # A saved account was checked when it was given, and may be in any country of the scheme.
        country = given.country
    allowed = tuple(sorted(set(given.providers))) if given.providers else None
    method = MethodChoice(type=given.type, providers=allowed, country=country, mandate=mandate)
    tokens = request.tokens
    if method.needs_no_token:
        names = [*(allowed or service.policy.providers)]
        if request.save_for and request.customers:
            names = [name for name in names if name in request.customers]
        tokens = dict.fromkeys(names, given.type)
    return request.model_copy(update={"method": method, "tokens": tokens})


async def screened(
    service: Service, command: TakePayment, details: ShopperDetails | None
) -> TakePayment:
    if service.fraud is None:
        return command
    began_at = time.perf_counter()
    screener, keys = service.fraud
    checks = PostgresChecks(service.database, keys, service.policy.risk.rules)
    shopper = _for_fraud_check(details) if details else Shopper()
    evidence = await screener.evidence(service.bus, checks, command, shopper)
    if evidence is None:
        return command
    _CHECKS.labels(evidence.miss or "scored").inc()
    _SECONDS.observe(time.perf_counter() - began_at)
    return replace(command, evidence=evidence)


def _for_fraud_check(details: ShopperDetails) -> Shopper:
    known = {field.name: getattr(details, field.name) for field in fields(Shopper)}
    if details.browser_info and not details.user_agent:
        known["user_agent"] = details.browser_info.user_agent[:1024]
    return Shopper(**known)


async def with_details(service: Service, command: TakePayment, body: NewPayment) -> TakePayment:
    """Store the details that a provider needs but the event log must not contain."""
    method, request = body.payment_method, command.request
    cards, wallets = method.encrypted_cards or {}, method.wallet_tokens or {}
    if not (cards or wallets or body.shopper):
        return command
    terms = service.policy.providers
    takers = [n for n in request.tokens if n in terms and sends_details(terms[n], request)]
    for name in cards.keys() & takers:
        own = service.settings.providers.get(name)
        if cards[name].is_for_testing and own and own.live:
            detail = f"{name} is a live account, which takes no `test_` values."
            raise invalid("card_not_encrypted", detail, "payment_method.encrypted_cards")
    details = body.shopper.for_providers() if body.shopper else CheckoutDetails()
    encrypted = {name: cards[name].fields() for name in takers if name in cards}
    encrypted |= {name: {"token": wallets[name]} for name in takers if name in wallets}
    account = None
    if method.iban and method.account_holder and method.mandate:
        holder, acceptance = method.account_holder, dict(method.mandate)
        account = BankAccount(iban=method.iban, account_holder=holder, **acceptance)
    details = details.model_copy(update={"cards": encrypted, "bank_account": account})
    if not takers or details == CheckoutDetails():
        return command
    details_id = await checkout_details.store(
        service.at(command.payment_id).database,
        service.installation.keyring,
        command.payment_id,
        details,
        service.clock(),
    )
    return replace(command, request=request.model_copy(update={"details_id": details_id}))
