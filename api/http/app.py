"""The application: its routes, and the layers around them."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from api.http.domains import DomainLayer
from api.http.express import ExpressLayer
from api.http.openapi import DESCRIPTION, DescribedApi
from api.http.problems import answer_errors_with_problems
from api.http.regions import RegionLayer
from api.http.routes import (
    beneficiaries,
    cases,
    console,
    dead_letters,
    disputes,
    endpoints,
    events,
    fraud,
    health,
    incidents,
    journal_entries,
    keys,
    ledger,
    merchants,
    metrics,
    pay_runs,
    payment_methods,
    payments,
    payouts,
    redactions,
    reports,
    reserves,
    settlement,
    shares,
    status,
    transfers,
    vault,
    webhooks,
)
from service.parts import Service

# Routes are matched in order, so the busiest go first.
ROUTERS = (
    *ledger.routers,
    *payments.routers,
    *beneficiaries.routers,
    *cases.routers,
    *console.routers,
    *dead_letters.routers,
    *disputes.routers,
    *endpoints.routers,
    *events.routers,
    *fraud.routers,
    *health.routers,
    *incidents.routers,
    *journal_entries.routers,
    *keys.routers,
    *merchants.routers,
    *metrics.routers,
    *pay_runs.routers,
    *payment_methods.routers,
    *payouts.routers,
    *redactions.routers,
    *reports.routers,
    *reserves.routers,
    *settlement.routers,
    *shares.routers,
    *status.routers,
    *transfers.routers,
    *vault.routers,
    *webhooks.routers,
)
ROUTES = [route for router in ROUTERS for route in router.routes if isinstance(route, APIRoute)]

_EXPRESS = (
    payments.take_payment,
    payments.get_payment,
    ledger.get_balances,
    webhooks.receive_webhook,
)


def create_app(service: Service | None) -> FastAPI:
    """Without a service, the app is good only for its OpenAPI document."""
    app = DescribedApi(
        title="Counterfoil",
        version=version("counterfoil"),
        description=DESCRIPTION,
        generate_unique_id_function=lambda route: route.name,
        # The stock documentation pages load scripts from another host.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # FastAPI would otherwise look for OpenTelemetry providers on every request.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.service = service
    answer_errors_with_problems(app)
    for router in ROUTERS:
        app.include_router(router)
    return app


def layered(app: FastAPI, service: Service) -> ASGIApp:
    """Wrap the app from outside, so that the express routes skip FastAPI's own middleware."""
    layer: ASGIApp = ExpressLayer(app, (r for r in ROUTES if r.endpoint in _EXPRESS))
    if service.region:
        layer = RegionLayer(layer, service, service.region)
    return DomainLayer(layer, service) if service.other_domains else layer


def route_templates() -> list[str]:
    return ["/openapi.json", *(route.path for route in ROUTES)]
