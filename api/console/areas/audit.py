"""Pages for the audit and for the state of the regions."""

from api.console import audit_run
from api.console.request import ConsoleRequest
from api.console.routing import Area, Done, View
from finance.audit.records import last_verification, open_findings
from infra.regions.status import status
from infra.regions.takeover import loss_sentence
from projections import console_queries
from service.operations import read_health

area = Area("audit")


@area.page("/audit")
async def audit_page(request: ConsoleRequest) -> View:
    # The run is read first: once it has ended, the results that are read next are its own.
    run = await audit_run.latest(request.service)
    verifications, findings = [], []
    for shard in request.service.shards:
        async with shard.database.pooled() as connection:
            verifications.append(await last_verification(connection))
            findings += await open_findings(connection)
    context = {
        "run": run,
        "verifications": verifications,
        "findings": findings,
        "snapshot": await read_health(request.service),
    }
    return View("audit", context)


@area.action("/audit/run", "audit.run", "Run the audit", role="finance")
async def run_audit(request: ConsoleRequest) -> Done:
    await audit_run.start(request.service, request.me.actor)
    return Done("The audit has started.", "/console/audit")


@area.page("/regions")
async def regions_page(request: ConsoleRequest) -> View:
    service = request.service
    found, writers = await read_health(service), {}
    for number in (shard.number for shard in found.shards):
        async with service.shards[number].database.pooled() as connection:
            writers[number] = await console_queries.writer(connection)
    pair = await status(service.region.shards) if service.region else None
    promotion = pair and pair["promotion"]
    context = {
        "snapshot": found,
        "writers": writers,
        "domain": service.settings.region.domain,
        "pair": pair,
        "losses": list(map(loss_sentence, promotion["loss"] if promotion else ())),
        "section": "regions",
    }
    return View("regions", context)
