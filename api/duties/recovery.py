from api.service import Service
from infra.reading.reads import ProjectedWork
from infra.workers import Duty
from orchestration.recovery import RecoveryWorker


def shard_duties(service: Service) -> dict[str, Duty]:
    work = ProjectedWork(service.database, service.reads)
    worker = RecoveryWorker(service.books, work, service.traffic, service.policy, service.clock)
    return {"recovery": worker.run}
