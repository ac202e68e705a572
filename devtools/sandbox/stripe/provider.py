"""The simulated Stripe API's credentials, routes and idempotency."""

from base64 import b64encode
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from devtools.sandbox.backend import Backend
from devtools.sandbox.books import Charge, Dispute, ImpossibleError, Outcome, Refund
from devtools.sandbox.money import Pricing
from devtools.sandbox.provider import Call, IdempotencyRecord, Kind, Provider
from devtools.sandbox.stripe import (
    disputes,
    forms,
    intents,
    methods,
    reads,
    refunds,
    reports,
    requests,
    setups,
)
from devtools.sandbox.stripe.account import Account, check_expansions
from devtools.sandbox.stripe.catalog import Catalog, T
from devtools.sandbox.stripe.errors import error, invalid, no_such
from devtools.sandbox.stripe.records import EXPONENTS, Intent
from devtools.sandbox.wire import Json, Request, Response, json_response
from devtools.sandbox.world import DAY_SECONDS, World

_Given = TypeVar("_Given", bound=requests.Expandable)
_KEY_LENGTH_MAX = 255


class StripeProvider(Provider):
    protocol = "stripe"
    key_life_seconds = DAY_SECONDS
    report_formats = tuple(reports.COLUMNS)
    event_type_pattern = r"[a-z_]+(\.[a-z_]+)+"
    server_error = error(500, "api_error", "An unknown error occurred.").with_header(
        "Stripe-Should-Retry", "false"
    )
    misconfigured = error(
        402,
        "invalid_request_error",
        "Sending credit card numbers directly to the Stripe API is generally unsafe.",
    )
    rate_limited = error(
        429, "invalid_request_error", "Too many requests.", code="rate_limit"
    ).with_header("Stripe-Rate-Limited-Reason", "global-rate")
    key_in_use = error(
        409,
        "invalid_request_error",
        "Another request with this idempotency key is still in progress.",
        code="idempotency_key_in_use",
    ).with_header("Stripe-Should-Retry", "true")

    def __init__(self, world: World, origin: str, pricing: Pricing) -> None:
        super().__init__(Backend(world, origin, pricing, EXPONENTS))
        account = self._account = Account(self.backend)
        self.url = origin
        self.api_key = world.new_id("sk_test")
        self.webhook_secret = account.webhook_secret
        basic = b64encode(f"{self.api_key}:".encode()).decode()
        self._credentials = (f"Bearer {self.api_key}", f"Basic {basic}")
        self._collections: dict[str, tuple[Catalog[Any], type[requests.Listing]]] = {
            "payment_intents": (account.intents, requests.ListIntents),
            "setup_intents": (account.setups, requests.ListIntents),
            "charges": (account.charges, requests.ListCharges),
            "refunds": (account.refunds, requests.ListByCharge),
            "disputes": (account.disputes, requests.ListByCharge),
            "events": (account.events, requests.ListEvents),
            "balance_transactions": (account.transactions, requests.ListTransactions),
            "payouts": (account.payouts, requests.ListPayouts),
        }

    def admit(self, request: Request) -> Call:
        if request.headers.get("authorization") not in self._credentials:
            raise invalid("Invalid API Key provided.", status=401)
        if (request.method, request.path) == ("POST", "/v1/files"):
            return Call(partial(disputes.upload, self._account, request))
        form = forms.decode(request.query.encode(errors="replace") + b"&" + request.body)
        route = request.path.split("/")[1:]
        if request.method == "GET" and (document := self._get(route, request.path, form)):
            return Call(partial(json_response, document))
        key = request.headers.get("idempotency-key") or None
        if key and (len(key) > _KEY_LENGTH_MAX or not key.isprintable()):
            raise invalid(f"An idempotency key is text of up to {_KEY_LENGTH_MAX} characters.")
        if request.method == "POST" and (call := self._post(route, form, key)):
            return call
        raise invalid(f"Unrecognized request URL ({request.method}: {request.path}).", status=404)

    def _get(self, route: list[str], path: str, form: Json) -> Json | None:
        account = self._account
        if route[1:2] in (["balance_transactions"], ["payouts"]):
            self.limit_reports()
        match route:
            case ["v1", "payment_intents", "search"]:
                return reads.search(account, forms.check(requests.Search, form))
            case ["v1", "balance"]:
                check_expansions("balance", forms.check(requests.Expandable, form).expand)
                return reads.balance(account)
            case ["v1", "webhook_endpoints"]:
                return reads.webhook_endpoints(account, path, forms.check(requests.Page, form))
            case ["v1", name] if name in self._collections:
                catalog, model = self._collections[name]
                return reads.listing(account, catalog, path, forms.check(model, form))
            case ["v1", name, item_id] if name in self._collections:
                catalog = self._collections[name][0]
                paths = forms.check(requests.Expandable, form).expand
                return account.render(
                    _find(catalog, item_id), check_expansions(catalog.noun, paths)
                )
        return None

    def _post(self, route: list[str], form: Json, key: str | None) -> Call | None:
        account = self._account

        def on_intent(
            intent_id: str,
            kind: Kind,
            model: type[_Given],
            act: Callable[[Account, Intent, _Given], Intent],
        ) -> Call:
            given = forms.check(model, form)
            work = partial(act, account, _find(account.intents, intent_id), given)
            return self._call(work, "payment_intent", given, kind, key)

        match route:
            case ["v1", "payment_intents"]:
                intent = forms.check(requests.CreateIntent, form)
                create = partial(intents.create, account, intent)
                kind: Kind | None = "authorize" if intent.confirm else None
                call = self._call(create, "payment_intent", intent, kind, key)
                call.first_step = partial(intents.create_unconfirmed, account, intent)
                return call
            case ["v1", "payment_intents", intent_id, "confirm"]:
                return on_intent(intent_id, "authorize", requests.ConfirmIntent, intents.confirm)
            case ["v1", "payment_intents", intent_id, "capture"]:
                return on_intent(intent_id, "capture", requests.CaptureIntent, intents.capture)
            case ["v1", "payment_intents", intent_id, "cancel"]:
                return on_intent(intent_id, "cancel", requests.CancelIntent, intents.cancel)
            case ["v1", "setup_intents"]:
                setup = forms.check(requests.CreateSetup, form)
                kind = "authorize" if setup.confirm else None
                call = self._call(
                    partial(setups.create, account, setup), "setup_intent", setup, kind, key
                )
                call.first_step = partial(setups.create_unconfirmed, account, setup)
                return call
            case ["v1", "setup_intents", setup_id, "cancel"]:
                why = forms.check(requests.CancelSetup, form)
                cancel = partial(setups.cancel, account, _find(account.setups, setup_id), why)
                return self._call(cancel, "setup_intent", why, "cancel", key)
            case ["v1", "refunds"]:
                refund = forms.check(requests.CreateRefund, form)
                work = partial(refunds.create, account, refund)
                return self._call(work, "refund", refund, "refund", key)
            case ["v1", "disputes", dispute_id]:
                changes = forms.check(disputes.UpdateDispute, form)
                update = partial(disputes.update, account, _find(account.disputes, dispute_id))
                return self._call(partial(update, changes), "dispute", changes, "dispute", key)
            case ["v1", "disputes", dispute_id, "close"]:
                close = partial(disputes.close, account, _find(account.disputes, dispute_id))
                closing = forms.check(requests.Expandable, form)
                return self._call(close, "dispute", closing, "dispute", key)
            case ["v1", "customers"]:
                customer = forms.check(requests.CreateCustomer, form)
                return Call(partial(self._create_customer, customer), key=key)
        return None

    def _call(
        self,
        act: Callable[[], object],
        noun: str,
        given: requests.Expandable,
        kind: Kind | None,
        key: str | None,
    ) -> Call:
        expand = check_expansions(noun, given.expand)

        def work() -> Response:
            self._account.idempotency_key = key
            try:
                return json_response(self._account.render(act(), expand))
            finally:
                self._account.idempotency_key = None

        return Call(work, kind, key)

    def _create_customer(self, given: requests.CreateCustomer) -> Response:
        # Customers are not stored. Any customer id is accepted, so tests need not create one.
        world = self.backend.world
        return json_response(
            {
                "id": world.new_id("cus"),
                "object": "customer",
                "created": int(world.now()),
                "livemode": False,
                "metadata": given.metadata or {},
            }
        )

    def replay(self, first: IdempotencyRecord, request: Request) -> Response:
        if first.path == request.path and forms.decode(first.body) == forms.decode(request.body):
            return first.response.with_header("Idempotent-Replayed", "true")
        message = "This idempotency key was first used with other parameters."
        return error(400, "idempotency_error", message)

    def find_charge(self, charge_id: str) -> Charge | None:
        """Also takes a payment intent's id, for its latest charge."""
        intent = self._account.intents.get(charge_id)
        return super().find_charge((intent.charge_id or "") if intent else charge_id)

    def refund_from_dashboard(self, charge: Charge, amount: int) -> Refund:
        return refunds.issue(self._account, charge, amount, {}, "requested_by_customer")

    def expire(self, charge: Charge) -> None:
        intents.expire(self._account, charge)

    def end_debit(self, charge: Charge, *, collected: bool) -> None:
        methods.end_debit(self._account, charge, collected=collected)

    def return_debit(self, charge: Charge) -> Dispute:
        return methods.return_debit(self._account, charge)

    def fail_capture(self, charge: Charge, capture_id: str | None, *, final: bool) -> None:
        raise ImpossibleError("a card capture at Stripe does not fail later")

    def fail_refund(self, refund: Refund, *, returned: bool, final: bool) -> None:
        refunds.fail(self._account, refund)

    def open_dispute(self, charge: Charge, amount: int, fee: int) -> Dispute:
        return refunds.open_dispute(self._account, charge, amount, fee)

    def decide_dispute(self, dispute: Dispute, outcome: Outcome) -> Dispute:
        if outcome == "reversed":
            raise ImpossibleError("Stripe returns a dispute's money only once it is won")
        return refunds.decide_dispute(self._account, dispute, outcome)

    def settle(self, report_format: str) -> str:
        return reports.settle(self._account, report_format)


def _find(catalog: Catalog[T], item_id: str) -> T:
    item = catalog.get(item_id)
    if item is None:
        raise no_such(catalog.noun, item_id)
    return item
