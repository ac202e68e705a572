"""Builds the `DisputeService`."""

from infra.security.evidence import PostgresEvidence
from operations.disputes import DisputeService
from service.parts import Service


def disputes_of(service: Service, actor: str = "system") -> DisputeService:
    return DisputeService(
        service.bus,
        service.shards,
        service.providers,
        PostgresEvidence(service.shards, service.installation.keyring),
        service.texts,
        service.clock,
        service.settings.payments.answer_wait_seconds,
        actor,
    )
