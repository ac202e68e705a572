"""A short way to the two routes that every payment takes: its own, and its provider's webhook.

They are declared, documented and guarded like the others. This only spares them FastAPI's routing
and dependency solving, which cost more than deciding the payment does.
"""

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from api.http.guard import admit
from api.http.payment_schemas import NewPayment
from api.http.problems import EXPECTED, problem_for
from api.http.routes.payments import take_payment
from api.http.routes.webhooks import receive_webhook


class ExpressLayer:
    def __init__(self, app: ASGIApp, providers: frozenset[str]) -> None:
        self._app = app
        self._routes = {f"/webhooks/{name}": _webhook for name in providers}
        self._routes["/v1/payments"] = _payment

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(scope["path"]) if scope.get("method") == "POST" else None
        if route is None:
            await self._app(scope, receive, send)
            return
        try:
            response = await route(Request(scope, receive))
        except EXPECTED as error:
            response = problem_for(error)
        await response(scope, receive, send)


async def _payment(request: Request) -> Response:
    request = await admit(request, ("merchant",), takes_query=False, takes_json=True)
    try:
        body = NewPayment.model_validate(await request.json())
    except ValidationError as error:
        faults = [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(faults) from None
    return await take_payment(request, body)


async def _webhook(request: Request) -> Response:
    request.scope["path_params"] = {"provider": request.scope["path"].rpartition("/")[2]}
    return await receive_webhook(request)
