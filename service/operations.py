"""Builds the parts of `operations` from a service, for HTTP, the console and the command line."""

import asyncio

from domain.routing.platform import ProviderMode, SetProviderMode
from infra.event_store.routing import RetryingCommandBus
from infra.inbox.controls import InboxControls, Operator
from infra.inbox.dead_letters import DeadLetters
from infra.security.credentials import Credentials
from infra.security.sign_in_links import SignInLinks
from operations.health import HealthReader, HealthSnapshot
from operations.operators import OperatorAccounts
from operations.status import StatusBoard
from operations.unknowns import UnknownOutcomes
from operations.waiting_work import switched_on
from service.parts import Service
from service.siblings import state_of_all


def inbox_controls(service: Service) -> InboxControls:
    return InboxControls([each.database for each in service.shards], service.clock)


def dead_letters_of(service: Service) -> DeadLetters:
    return DeadLetters(
        inbox_controls(service), service.bus, [each.reads for each in service.shards]
    )


async def set_provider_mode(
    service: Service, provider: str, mode: ProviderMode, *, actor: str, why: str
) -> None:
    command = SetProviderMode(actor=actor, provider=provider, mode=mode, why=why)
    # Each shard's writer decides from its own copy of the modes.
    for each in service.shards:
        await RetryingCommandBus(each.shard).submit(command)


def credentials_of(service: Service) -> Credentials:
    house = service.shards[0]
    return Credentials(house.database, house.clock, service.installation.key("console"))


def links_of(service: Service) -> SignInLinks:
    house = service.shards[0]
    return SignInLinks(credentials_of(service), house.reads, house.clock)


def operator_accounts(service: Service) -> OperatorAccounts:
    house = service.shards[0]
    return OperatorAccounts(
        service.bus, house, credentials_of(service), links_of(service), service.region
    )


def unknown_outcomes(service: Service, by: Operator) -> UnknownOutcomes:
    return UnknownOutcomes(service.bus, service.shards, service.providers, service.policy, by)


def status_board(service: Service) -> StatusBoard:
    shards, writers = service.shards, [each.shard for each in service.shards]
    settings = service.settings.payments
    return StatusBoard(shards, writers, service.region, settings, service.policy, service.clock)


async def read_health(service: Service) -> HealthSnapshot:
    kafka, region = service.settings.kafka, service.region
    automatic = switched_on(service.settings)
    has_accounts = bool(service.settings.bank_accounts)
    reader = HealthReader(
        kafka, region, service.traffic, service.policy, service.clock, automatic, has_accounts
    )
    health, state = await asyncio.gather(reader.read(service.shards), state_of_all(service))
    # Only a process that calls a provider can see that it is slow or refuses calls.
    health.providers = [
        own._replace(alerts=tuple(kind for name, kind in sorted(state.alerts) if name == own.name))
        for own in health.providers
    ]
    return health
