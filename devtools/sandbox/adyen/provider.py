"""The simulated Adyen API's credentials, routes and idempotency."""

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import TypeVar

from devtools.sandbox.adyen import disputes, modifications, requests
from devtools.sandbox.adyen.account import (
    EXPONENTS,
    MERCHANT_ACCOUNT,
    MERCHANT_ACCOUNTS,
    Account,
    Settings,
)
from devtools.sandbox.adyen.errors import error, invalid
from devtools.sandbox.adyen.methods import NAMES, MethodPayment, Methods, names_a_method
from devtools.sandbox.adyen.payments import Payments
from devtools.sandbox.adyen.report import DOWNLOADS, Batches
from devtools.sandbox.adyen.specification import Specification
from devtools.sandbox.backend import Backend
from devtools.sandbox.books import Charge, Dispute, Outcome, Refund
from devtools.sandbox.money import Pricing
from devtools.sandbox.provider import Call, IdempotencyRecord, Kind, Provider
from devtools.sandbox.wire import Json, Refusal, Request, Response, json_response
from devtools.sandbox.world import DAY_SECONDS, World

_Body = TypeVar("_Body", bound=requests.Body)
_VERSION = "v72"
_KEY_LENGTH_MAX = 64
_FORBIDDEN = error(403, "010", "Not allowed", "security")
_PAYMENT_METHODS = {
    "paymentMethods": [{"brands": ["mc", "visa"], "name": "Cards", "type": "scheme"}]
    + [{"name": name, "type": kind} for kind, name in NAMES.items()]
}


class AdyenProvider(Provider):
    protocol = "adyen"
    key_life_seconds = 7 * DAY_SECONDS
    report_formats = ("default",)
    event_type_pattern = r"[A-Z_]+"
    server_error = error(500, "903", "Internal error", "internal")
    misconfigured = error(500, "905", "Payment details are not supported", "configuration")
    rate_limited = error(429, "000", "HTTP Status Response - Too Many Requests", "security")
    key_in_use = error(
        409, "704", "request already processed or in progress", "validation"
    ).with_header("transient-error", "true")

    def __init__(
        self,
        world: World,
        origin: str,
        pricing: Pricing,
        specification: Specification | None = None,
    ) -> None:
        super().__init__(Backend(world, origin, pricing, EXPONENTS))
        self._account = Account(self.backend)
        self._specification = specification
        self._changed_resends = 0
        self._payments = Payments(self._account)
        self._methods = Methods(self._account, self._payments)
        self._batches = Batches(self._account, origin)
        self.url = f"{origin}/{_VERSION}"
        self.api_key = world.new_id("AQE")
        self.report_api_key = f"AQE_{sha256(self.api_key.encode()).hexdigest()[:24]}"
        self.webhook_secret = self._account.hmac_key.hex().upper()
        self.merchant_account = MERCHANT_ACCOUNT

    def admit(self, request: Request) -> Call:
        given_key, is_download = (
            request.headers.get("x-api-key"),
            request.path.startswith(DOWNLOADS),
        )
        if given_key not in (self.api_key, self.report_api_key):
            raise Refusal(error(401, "000", "HTTP Status Response - Unauthorized", "security"))
        # Only the report user has the role for reports, and it has no other.
        if is_download != (given_key == self.report_api_key):
            raise Refusal(_FORBIDDEN)
        if is_download and request.method == "GET":
            return Call(partial(self._download, request.path.removeprefix(DOWNLOADS)))
        if request.path.startswith(disputes.PATH):
            return disputes.admit(self._account, request)
        key = request.headers.get("idempotency-key") or None
        if key and (len(key) > _KEY_LENGTH_MAX or not key.isprintable()):
            raise invalid(
                "702", f"An idempotency key is text of up to {_KEY_LENGTH_MAX} characters"
            )

        def call(kind: Kind | None, model: type[_Body], act: Callable[[_Body], Json]) -> Call:
            given = _read(model, request.body)
            if self._specification:
                self._specification.check(route, request.body)
            status = 201 if isinstance(given, requests.Modification) else 200

            def work() -> Response:
                response = json_response(act(given), status)
                return response.with_header("Idempotency-Key", key) if key else response

            return Call(work, kind, key)

        account = self._account
        version, *route = request.path[1:].split("/")
        match route if (request.method, version) == ("POST", _VERSION) else []:
            case ["payments"] if names_a_method(request.body):
                return call("authorize", MethodPayment, self._methods.start)
            case ["payments"]:
                return call("authorize", requests.Payment, self._payments.start)
            case ["payments", "details"]:
                return call("details", requests.PaymentDetails, self._methods.complete)
            case ["payments", psp, "captures"]:
                return call(
                    "capture", requests.Capture, partial(modifications.capture, account, psp)
                )
            case ["payments", psp, "cancels"]:
                cancel = partial(modifications.cancel, account, psp)
                return call("cancel", requests.Modification, cancel)
            case ["payments", psp, "refunds"]:
                return call("refund", requests.Refund, partial(modifications.refund, account, psp))
            case ["payments", psp, "reversals"]:
                reverse = partial(modifications.reverse, account, psp)
                return call("cancel", requests.Modification, reverse)
            case ["cancels"]:
                by_reference = partial(modifications.cancel_by_reference, account)
                return call("cancel", requests.StandaloneCancel, by_reference)
            case ["paymentMethods"]:
                return call(None, requests.PaymentMethods, lambda _: _PAYMENT_METHODS)
            case _:
                raise invalid("000", "HTTP Status Response - Not Found", 404)

    def _download(self, path: str) -> Response:
        self.limit_reports()
        merchant, _, name = path.partition("/")
        if not MERCHANT_ACCOUNTS.fullmatch(merchant):
            return _FORBIDDEN
        if (report := self._batches.download(merchant, name)) is None:
            raise invalid("000", "HTTP Status Response - Not Found", 404)
        return Response(200, report.encode(), "text/csv; charset=utf-8")

    def replay(self, first: IdempotencyRecord, request: Request) -> Response:
        """Adyen returns the first response even if the request differs, and does not mark it."""
        self._changed_resends += (first.path, first.body) != (request.path, request.body)
        return first.response

    def configure(self, settings: Settings) -> None:
        self._account.settings = settings

    def describe_account(self) -> Json:
        return self._account.settings.model_dump() | {
            "checks_openapi": self._specification is not None,
            "changed_resends": self._changed_resends,
        }

    def refund_from_dashboard(self, charge: Charge, amount: int) -> Refund:
        return modifications.refund_from_dashboard(self._account, charge, amount)

    def expire(self, charge: Charge) -> None:
        modifications.expire(self._account, charge)

    def close_offers(self, reference: str | None) -> int:
        return self._methods.close_offers(reference)

    def return_debit(self, charge: Charge) -> Dispute:
        return self._methods.return_debit(charge)

    def fail_capture(self, charge: Charge, capture_id: str | None, *, final: bool) -> None:
        modifications.fail_capture(self._account, charge, capture_id, final=final)

    def fail_refund(self, refund: Refund, *, returned: bool, final: bool) -> None:
        modifications.fail_refund(self._account, refund, returned=returned, final=final)

    def retry_capture(self, charge: Charge, capture_id: str | None, *, new_reference: bool) -> None:
        modifications.retry_capture(self._account, charge, capture_id, new_reference=new_reference)

    def retry_refund(self, refund: Refund, *, new_reference: bool) -> None:
        modifications.retry_refund(self._account, refund, new_reference=new_reference)

    def open_dispute(self, charge: Charge, amount: int, fee: int) -> Dispute:
        return modifications.open_dispute(self._account, charge, amount, fee)

    def decide_dispute(self, dispute: Dispute, outcome: Outcome) -> Dispute:
        modifications.decide_dispute(self._account, dispute, outcome)
        return dispute

    def settle(self, report_format: str) -> str:
        return self._batches.settle()


def _read(model: type[_Body], body: bytes) -> _Body:
    given = requests.read(model, body)
    if isinstance(given, requests.ForMerchant) and not MERCHANT_ACCOUNTS.fullmatch(
        given.merchant_account
    ):
        raise Refusal(error(403, "901", "Invalid Merchant Account", "security"))
    return given
