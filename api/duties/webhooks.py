from functools import partial

from api.service import Service
from infra.inbox.store import PostgresInbox, ProjectedReferences
from infra.shard import Duty
from orchestration.webhooks.examiner import Examiner
from orchestration.webhooks.hearing import Hearing
from orchestration.webhooks.processor import Processor

# Where there is a lookup, events seldom say anything new, so large batches matter more than speed.
_GATHER_SECONDS = {True: 0.1, False: 0.005}


def duties(service: Service) -> dict[str, Duty]:
    inbox, references = PostgresInbox(service.database), ProjectedReferences(service.reads)
    rules, clock = service.settings.webhooks.retry_rules(), service.clock
    processors = {}
    for name, provider in service.providers.items():
        hearing = Hearing(name, service.books, references, service.sealer)
        examiner = Examiner(name, provider, hearing, service.traffic, rules, clock)
        gather_seconds = _GATHER_SECONDS[provider.has_lookup]
        processors[name] = Processor(name, inbox, examiner, clock, gather_seconds=gather_seconds)
    work: dict[str, Duty] = {f"webhooks:{name}": each.run for name, each in processors.items()}
    return work | {"webhook_arrivals": partial(_wake_on_arrival, inbox, processors)}


async def _wake_on_arrival(inbox: PostgresInbox, processors: dict[str, Processor]) -> None:
    async for provider in inbox.arrivals():
        if provider in processors:
            processors[provider].wake()
