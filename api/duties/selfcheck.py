from api.service import Service
from infra.workers import Duty
from reconciliation.selfcheck import SelfCheck


def shard_duties(service: Service) -> dict[str, Duty]:
    return {"self-check": SelfCheck(service.database, service.clock, service.number).run}
