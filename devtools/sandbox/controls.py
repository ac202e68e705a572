"""The routes under /control, by which tests read the books and make things go wrong."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Annotated, TypeVar
from urllib.parse import parse_qs

import orjson
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from yarl import URL

from devtools.sandbox.adyen.account import Settings
from devtools.sandbox.adyen.provider import AdyenProvider
from devtools.sandbox.books import (
    DISPUTE_FEE,
    RESPOND_IN_SECONDS,
    Charge,
    Dispute,
    ImpossibleError,
    Outcome,
    Refund,
)
from devtools.sandbox.faults import Fault
from devtools.sandbox.methods import Wallet
from devtools.sandbox.money import SettlementTerms
from devtools.sandbox.outbox import Endpoint
from devtools.sandbox.provider import Provider
from devtools.sandbox.wire import Json, Refusal, Request, Response, json_response

_Found = TypeVar("_Found")
_Body = TypeVar("_Body", bound=BaseModel)
_Amount = Annotated[int, Field(ge=1, lt=10**15)]
_Share = bool | Annotated[float, Field(ge=0, le=1)]


def _on_loopback(url: str) -> str:
    # The webhook client uses the same parser, so the host checked here is the host it calls.
    parsed = URL(url)
    try:
        loopback = parsed.host == "localhost" or ipaddress.ip_address(parsed.host or "").is_loopback
    except ValueError:
        loopback = False
    if not loopback or parsed.scheme != "http":
        raise ValueError("must be an http URL on loopback")
    return url


class ControlRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


class _Registration(ControlRequest):
    name: str = Field(pattern=r"^[^/]{1,200}$")
    url: Annotated[str, AfterValidator(_on_loopback)]
    types: list[str] = []


class _Delivery(ControlRequest):
    paused: bool = False
    drop: _Share = False
    duplicate: _Share = False
    shuffle: bool = False


class _RefusedReads(ControlRequest):
    count: int = Field(ge=0)


class _NewWalletToken(ControlRequest):
    wallet: Wallet
    card: str = "pm_card_visa"


class _Offers(ControlRequest):
    reference: str | None = None


class _DashboardRefund(ControlRequest):
    amount: _Amount | None = None


class _NewDispute(ControlRequest):
    amount: _Amount | None = None
    fee: int = Field(default=DISPUTE_FEE, ge=0, lt=10**15)
    respond_in_seconds: int = Field(default=RESPOND_IN_SECONDS, gt=-(10**8), lt=10**8)


class _Failure(ControlRequest):
    final: bool = False


class _Retry(ControlRequest):
    new_reference: bool = False


class _CaptureFailure(_Failure):
    capture: str | None = None


class _CaptureRetry(_Retry):
    capture: str | None = None


class _RefundFailure(_Failure):
    reversed: bool = False


class _DisputeDecision(ControlRequest):
    outcome: Outcome


def control(providers: Mapping[str, Provider], request: Request) -> Response:
    try:
        match request.method, request.path.split("/")[1:]:
            case "GET", ["control", "providers"]:
                return json_response({"data": [_describe(*each) for each in providers.items()]})
            case _, ["control", name, *route]:
                provider = _found(providers.get(name), f"provider {name}")
                provider.backend.world.run_due()
                if request.method == "POST" and route == ["settle"]:
                    return _settle(provider, request.query)
                return json_response(_control_provider(provider, request, route))
            case _:
                raise refusal(404, f"there is no route {request.method} {request.path}")
    except Refusal as refused:
        return refused.response
    except ImpossibleError as error:
        return refusal(409, str(error)).response


def _control_provider(provider: Provider, request: Request, route: list[str]) -> Json:
    backend = provider.backend
    books, outbox = backend.books, backend.outbox
    match request.method, route:
        case "POST", ["faults"]:
            backend.faults.replace(read_body(Fault, request))
            return backend.faults.current.model_dump()
        case "GET", ["faults"]:
            return backend.faults.current.model_dump() | {"struck": backend.faults.injected}
        case "GET" | "POST", ["account"] if isinstance(provider, AdyenProvider):
            if request.method == "POST":
                provider.configure(read_body(Settings, request))
            return provider.describe_account()
        case "GET" | "POST", ["settlement"]:
            if request.method == "POST":
                books.agree(read_body(SettlementTerms, request))
            return books.terms.model_dump()
        case "POST", ["rate_limit_reports"]:
            provider.reports_to_refuse = read_body(_RefusedReads, request).count
            return {"count": provider.reports_to_refuse}
        case "POST", ["wallet_tokens"]:
            wanted = read_body(_NewWalletToken, request)
            card = _found(backend.tokens.get(wanted.card), f"card {wanted.card}").card
            return {"token": backend.wallets.issue(wanted.wallet, card, provider.protocol)}
        case "POST", ["offers", "close"]:
            return {"closed": provider.close_offers(read_body(_Offers, request).reference)}
        case "GET", ["charges"]:
            return {"data": [_charge_row(charge) for charge in books.charges.values()]}
        case "GET", ["refunds"]:
            return {"data": [_refund_row(refund) for refund in books.refunds.values()]}
        case "GET", ["disputes"]:
            return {"data": [_dispute_row(dispute) for dispute in books.disputes.values()]}
        case "GET", ["requests"]:
            return {str(kind): count for kind, count in provider.received.items()}
        case "GET", ["webhooks"]:
            rows = [_endpoint_row(endpoint) for endpoint in outbox.endpoints.values()]
            return {"data": rows, "pending": sum(row["pending"] for row in rows)}
        case "POST", ["webhooks"]:
            return _endpoint_row(_register(provider, read_body(_Registration, request)))
        case "DELETE", ["webhooks", name]:
            return _endpoint_row(_found(outbox.endpoints.pop(name, None), f"endpoint {name}"))
        case "POST", ["delivery"]:
            changes = read_body(_Delivery, request).model_dump(exclude_unset=True)
            outbox.set_faults(replace(outbox.faults, **changes))
            return asdict(outbox.faults)
        case "POST", ["charges", charge_id, action]:
            charge = _found(provider.find_charge(charge_id), f"charge {charge_id}")
            return _control_charge(provider, request, charge, action)
        case "POST", ["refunds", refund_id, "fail"]:
            refund = _found(books.refunds.get(refund_id), f"refund {refund_id}")
            failure = read_body(_RefundFailure, request)
            provider.fail_refund(refund, returned=failure.reversed, final=failure.final)
            return _refund_row(refund)
        case "POST", ["refunds", refund_id, "retry"]:
            refund = _found(books.refunds.get(refund_id), f"refund {refund_id}")
            provider.retry_refund(refund, new_reference=read_body(_Retry, request).new_reference)
            return _refund_row(refund)
        case "POST", ["disputes", dispute_id]:
            dispute = _found(books.disputes.get(dispute_id), f"dispute {dispute_id}")
            return _dispute_row(
                provider.decide_dispute(dispute, read_body(_DisputeDecision, request).outcome)
            )
        case _:
            raise refusal(404, f"there is no route {request.method} {request.path}")


def _control_charge(provider: Provider, request: Request, charge: Charge, action: str) -> Json:
    match action:
        case "collect" | "fail":
            provider.end_debit(charge, collected=action == "collect")
        case "return":
            return _dispute_row(provider.return_debit(charge))
        case "dispute" | "fail_capture" if charge.token.method != "card":
            raise ImpossibleError(f"that does not happen to a payment by {charge.token.method}")
        case "refund":
            amount = read_body(_DashboardRefund, request).amount or charge.refundable
            return _refund_row(provider.refund_from_dashboard(charge, amount))
        case "dispute":
            body = read_body(_NewDispute, request)
            amount = body.amount or charge.captured
            provider.backend.books.respond_in_seconds = body.respond_in_seconds
            try:
                return _dispute_row(provider.open_dispute(charge, amount, body.fee))
            finally:
                provider.backend.books.respond_in_seconds = RESPOND_IN_SECONDS
        case "expire":
            provider.expire(charge)
        case "fail_capture":
            failure = read_body(_CaptureFailure, request)
            provider.fail_capture(charge, failure.capture, final=failure.final)
        case "retry_capture":
            retry = read_body(_CaptureRetry, request)
            provider.retry_capture(charge, retry.capture, new_reference=retry.new_reference)
        case _:
            raise refusal(404, f"a charge has no action {action}")
    return _charge_row(charge)


def _register(provider: Provider, registration: _Registration) -> Endpoint:
    types = frozenset(() if "*" in registration.types else registration.types)
    for event_type in sorted(types):
        if not re.fullmatch(provider.event_type_pattern, event_type):
            raise refusal(400, f"types: {event_type} is no {provider.protocol} event type")
    return provider.backend.outbox.register(registration.name, registration.url, types)


def _settle(provider: Provider, query: str) -> Response:
    report_format = parse_qs(query).get("format", provider.report_formats)[0]
    if report_format not in provider.report_formats:
        raise refusal(400, f"format: must be one of {', '.join(provider.report_formats)}")
    return Response(200, provider.settle(report_format).encode(), "text/csv; charset=utf-8")


def read_body(model: type[_Body], request: Request) -> _Body:
    """Null fields are treated as omitted, and an empty body as an empty object."""
    try:
        given = orjson.loads(request.body or b"{}")
        if not isinstance(given, dict):
            raise refusal(400, "the body must be a JSON object")
        return model.model_validate({k: v for k, v in given.items() if v is not None})
    except orjson.JSONDecodeError as error:
        raise refusal(400, f"the body is not JSON: {error}") from error
    except ValidationError as error:
        problems = (f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise refusal(400, "; ".join(problems)) from error


def _found(thing: _Found | None, name: str) -> _Found:
    if thing is None:
        raise refusal(404, f"there is no {name}")
    return thing


def refusal(status: int, message: str) -> Refusal:
    return Refusal(json_response({"error": message}, status))


def _describe(name: str, provider: Provider) -> Json:
    pricing = provider.backend.books.pricing
    return {
        "name": name,
        "protocol": provider.protocol,
        "url": provider.url,
        "api_key": provider.api_key,
        "report_api_key": provider.report_api_key,
        "webhook_secret": provider.webhook_secret,
        "account": provider.merchant_account,
        "fee": {"percent": pricing.percent, "fixed": pricing.fixed},
    }


def _charge_row(charge: Charge) -> Json:
    return {
        "id": charge.id,
        "payment_id": charge.metadata.get("payment_id"),
        "reference": charge.reference,
        "payment_intent": charge.intent_id,
        "method": charge.token.wallet or charge.token.method,
        "status": charge.status,
        "currency": charge.currency,
        "amount": charge.amount,
        "captured": charge.captured,
        "held": charge.held * charge.is_held,
        "captures": [
            {"id": each.source_id, "reference": each.reference, "amount": each.gross}
            for each in charge.captures
        ],
        "refunded": charge.refunded,
        "charged_back": charge.charged_back,
        "capture_failures": charge.capture_failures,
    }


def _refund_row(refund: Refund) -> Json:
    failures = sum(movement.gross > 0 for movement in refund.movements)
    return _claim_row(refund) | {"reference": refund.reference, "failures": failures}


def _dispute_row(dispute: Dispute) -> Json:
    return _claim_row(dispute) | {
        "fee": dispute.fee,
        "accepted": dispute.accepted,
        "submissions": dispute.submissions,
        "evidence": dict(dispute.evidence),
        "files": [{"type": kind, **file._asdict()} for kind, file in dispute.files],
    }


def _claim_row(claim: Refund | Dispute) -> Json:
    return {
        "id": claim.id,
        "charge_id": claim.charge.id,
        "payment_id": claim.charge.metadata.get("payment_id"),
        "status": claim.status,
        "currency": claim.charge.currency,
        "amount": claim.amount,
    }


def _endpoint_row(endpoint: Endpoint) -> Json:
    return {
        "name": endpoint.name,
        "url": endpoint.url,
        "types": sorted(endpoint.types) or None,
        "pending": endpoint.pending,
        "delivered": endpoint.delivered,
    }
