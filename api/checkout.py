"""The fraud step, between a merchant's request and the command that takes the payment."""

import time
from dataclasses import replace

from prometheus_client import Counter, Histogram

from api.http.shopper_schema import ShopperDetails
from api.service import Service
from domain.payments.commands import TakePayment
from infra.fraud.store import PostgresChecks
from orchestration.fraud.ports import Shopper

_CHECKS = Counter("counterfoil_fraud_checks", "Checks at checkout: scored, or why not", ["result"])
_SECONDS = Histogram(
    "counterfoil_fraud_step_seconds",
    "What the fraud step adds to checkout",
    buckets=(0.01, 0.05, 0.1, 0.2, 0.3, 0.305, 0.31, 0.32, 0.35, 0.5, 0.505, 0.51, 0.52, 1),
)


async def screened(
    service: Service, command: TakePayment, details: ShopperDetails | None
) -> TakePayment:
    if service.fraud is None:
        return command
    began_at = time.perf_counter()
    screener, keys = service.fraud
    checks = PostgresChecks(service.database, keys, service.policy.risk.rules)
    shopper = Shopper(**dict(details or ()))
    evidence = await screener.evidence(service.books, checks, command, shopper)
    if evidence is None:
        return command
    _CHECKS.labels(evidence.miss or "scored").inc()
    _SECONDS.observe(time.perf_counter() - began_at)
    return replace(command, evidence=evidence)
