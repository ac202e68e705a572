"""Sends a run's requests to the product's own HTTP application, with no socket between."""

from collections.abc import Mapping
from functools import cache

import orjson
import structlog
from starlette.datastructures import Headers
from starlette.types import Message

from api.http.app import create_app
from devtools.simulation.model.evidence import PLATFORM, Call, Json
from devtools.simulation.node import Node

log = structlog.get_logger()

_ROUTES = {
    "pay": "POST /v1/payments",
    "capture": "POST /v1/payments/{}/captures",
    "refund": "POST /v1/payments/{}/refunds",
    "cancel": "POST /v1/payments/{}/cancel",
    "complete": "POST /v1/payments/{}/complete",
    "payout": "POST /v1/payouts",
    "get_payment": "GET /v1/payments/{}",
    "get_balances": "GET /v1/balances",
    "transfer": "POST /v1/transfers",
    "reversal": "POST /v1/transfers/{}/reversals",
    "hold": "POST /v1/merchants/{}/reserves",
    "release": "POST /v1/reserves/{}/releases",
    "update": "PATCH /v1/merchants/{}",
}
# Every simulated process shares one application, and each request names its own service.
_application = cache(create_app)


async def _request(
    node: Node, route: str, headers: Mapping[str, str], body: bytes
) -> tuple[int, bytes]:
    method, path = route.split()
    scope = {"type": "http", "method": method, "path": path, "query_string": b""}
    response: Message = {}

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        response.update(message)

    try:
        own = {"headers": Headers(headers).raw, "service": node.service}
        await _application(None)(scope | own, receive, send)
    except Exception:
        # The application has answered with a 500, and leaves the logging to its server.
        log.exception("request_crashed")
    if "idempotent-replayed" in Headers(raw=response["headers"]):
        node.site.scene.tally.path("replayed")
    return response["status"], response["body"]


async def answer(node: Node, call: Call) -> tuple[int, Json]:
    headers = {"Authorization": f"Bearer {call.merchant}", "Content-Type": "application/json"}
    if call.body.keys() & {"splits", "allow_negative"}:
        headers |= {"Authorization": f"Bearer {PLATFORM}", "Counterfoil-Account": call.merchant}
    if call.key:
        headers["Idempotency-Key"] = call.key
    route = _ROUTES[call.kind].format(call.payment_id)
    status, body = await _request(node, route, headers, orjson.dumps(call.body))
    if status >= 500:
        return status, {}
    document = orjson.loads(body)
    if status >= 400:
        node.site.scene.tally.path(document["code"])
        return status, {"code": document["code"]}
    return status, document


async def deliver_webhook(node: Node, name: str, headers: Mapping[str, str], body: bytes) -> int:
    status, _ = await _request(node, f"POST /webhooks/{name}", headers, body)
    return status
