"""A short way to the busiest routes: a payment, its provider's webhook, and the two usual reads.

They are declared, documented and guarded like the others. This only spares them FastAPI's routing
and dependency solving, which cost more than deciding a payment does.
"""

from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from api.http.guard import admit
from api.http.payment_schemas import NewPayment
from api.http.problems import EXPECTED, problem_for
from api.http.routes.ledger import BalanceQuery, get_balances
from api.http.routes.payments import get_payment, take_payment
from api.http.routes.webhooks import receive_webhook

Model = TypeVar("Model", bound=BaseModel)


class ExpressLayer:
    def __init__(self, app: FastAPI, providers: frozenset[str]) -> None:
        self._app = app
        self._routes = {("POST", f"/webhooks/{name}"): _webhook for name in providers} | {
            ("POST", "/v1/payments"): _take_payment,
            ("GET", "/v1/balances"): _get_balances,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope.get("method", ""), scope["path"]
        route = self._routes.get((method, path))
        if method == "GET" and path.startswith("/v1/payments/pay_") and path.count("/") == 3:
            route = _get_payment
        if route is None:
            await self._app(scope, receive, send)
            return
        scope["app"] = self._app
        try:
            response = await route(Request(scope, receive))
        except EXPECTED as error:
            response = problem_for(error)
        await response(scope, receive, send)


def _validated(model: type[Model], where: str, given: object) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        faults = [each | {"loc": (where, *each["loc"])} for each in error.errors()]
        raise RequestValidationError(faults) from None


def _last_part(request: Request) -> str:
    path: str = request.scope["path"]
    return path.rpartition("/")[2]


async def _take_payment(request: Request) -> Response:
    request = await admit(request, ("merchant",), takes_query=False, takes_json=True)
    return await take_payment(request, _validated(NewPayment, "body", await request.json()))


async def _get_payment(request: Request) -> Response:
    await admit(request, ("merchant",), takes_query=False, takes_json=False)
    return await get_payment(request, _last_part(request))


async def _get_balances(request: Request) -> Response:
    await admit(request, ("merchant",), takes_query=True, takes_json=False)
    query = dict(request.query_params) if request.scope["query_string"] else {}
    return await get_balances(request, _validated(BalanceQuery, "query", query))


async def _webhook(request: Request) -> Response:
    request.scope["path_params"] = {"provider": _last_part(request)}
    return await receive_webhook(request)
