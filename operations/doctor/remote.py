"""Checks the providers, the vault, Kafka, the witness and the other region."""

import asyncio
from contextlib import aclosing

from confluent_kafka import KafkaException, Producer
from pydantic import BaseModel, ValidationError

from domain.core.values import SECOND
from infra.kafka.cluster import Cluster, reason
from infra.kafka.feeds import inbound, outbound
from infra.postgres.database import Database, bounded
from infra.providers.transport import NoReplyError, deadline_in
from infra.providers.vaulted import VaultClient
from infra.regions.peer import Peer, PeerRefusedError
from infra.regions.witness import Witness
from infra.settings.base import Secret
from infra.settings.database import read_url
from infra.settings.installation import Installation
from infra.settings.vault import VaultSettings
from operations.doctor.database import durability
from operations.doctor.findings import SET_THE_CLOCK, Findings, fault, ok

_SECONDS = 5

_PROVIDER_CURES = {
    "address": "Check its `url` and `ca_file`, DNS and the firewall, and the provider's status.",
    "clock": SET_THE_CLOCK,
    "webhook secret": "Add the endpoint's signing secret to its `webhook_secrets`.",
}
_KEY_CURE = "Check its `api_key`, `account` and `live`, and the key's permissions at the provider."
_VAULT_CURES = {
    "unauthorized": "`vault.key` must be the vault's service.key: run `counterfoil vault link`.",
    "wrong_domain": "The vault's `domain` must be this region's.",
}


def checks(installation: Installation) -> dict[str, Findings]:
    settings = installation.settings
    named = {f"provider {name}": _provider(installation, name) for name in settings.providers}
    if settings.vault:
        named["vault"] = _vault(installation, settings.vault)
    kafka = settings.kafka
    for name, brokers in {
        "": kafka,
        ".inbound": kafka.inbound,
        ".reporting": kafka.reporting,
    }.items():
        if brokers and brokers.servers:
            named[f"kafka{name}"] = _kafka(installation, name)
    if settings.region.witness:
        named["witness"] = _witness(installation, settings.region.witness)
        named["peer"] = _peer(installation)
    return named


async def _provider(installation: Installation, name: str) -> Findings:
    for passed, check, detail in await installation.check_provider(name):
        cure = _PROVIDER_CURES.get(check, _KEY_CURE)
        yield ok(check, detail) if passed else fault(check, detail, cure)


class _VaultRefusal(BaseModel):
    code: str


async def _vault(installation: Installation, settings: VaultSettings) -> Findings:
    """A "no such token" reply proves the key, the domain and the vault's database."""
    client = VaultClient(
        settings.address(installation.folder, installation.settings.region.domain), 1
    )
    question = {"merchant": f"mer_{'0' * 12}", "token": "none"}
    try:
        reply = await client.ask("describe", question, deadline_in(_SECONDS * SECOND))
        code = _VaultRefusal.model_validate_json(reply.body).code
    except NoReplyError as error:
        code = error.code
    except ValidationError:
        code = "unreadable_answer"
    finally:
        await client.close()
    if code == "unknown_token":
        yield ok("address", f"{settings.url} answers, and takes our key.")
    else:
        cure = "See that `counterfoil vault` and its database run, and check `vault.url`."
        detail = f"{settings.url} cannot be used: {code}"
        yield fault("address", detail, _VAULT_CURES.get(code, cure))


async def _kafka(installation: Installation, section: str) -> Findings:
    reporting = installation.settings.kafka.reporting
    if reporting and section == ".reporting":
        cluster = Cluster(reporting, installation.folder)
    else:
        cluster = (inbound if section else outbound)(installation)
    cluster.check()
    said: list[object] = []
    client = Producer(cluster.config({}, {"error_cb": said.append}))
    servers = ", ".join(cluster.brokers.servers)
    try:
        # No topic is named, since to name one may create it.
        metadata = await asyncio.to_thread(
            client.list_topics, timeout=min(cluster.timeout_seconds, _SECONDS)
        )
    except KafkaException as error:
        client.poll(0)
        # The first error is the cause, such as a refused password. The last is only a summary.
        why = reason(Exception(said[0]) if said else error)
        cure = "See that the brokers run, and check `servers` and the `client` settings."
        yield fault("brokers", f"{servers} cannot be used: {why}", cure)
    else:
        yield ok("brokers", f"{servers} answers, and knows of {len(metadata.brokers)}.")


async def _witness(installation: Installation, url: Secret) -> Findings:
    for shard in range(installation.settings.database.shard_count):
        async with aclosing(Witness(installation, shard)) as witness:
            record = await witness.read()
        if record:
            yield ok(
                "seat", f"The home of shard {shard} is {record.home!r}, in epoch {record.epoch}."
            )
        else:
            detail = f"It has no record of shard {shard}, so no region may write to it."
            yield fault("seat", detail, "Run `counterfoil region pair` at the home.")
    database = Database(read_url(url, installation.folder), "public")
    async with database.own_connection() as connection:
        with bounded(connection, _SECONDS):
            found = await durability(connection)
    for finding in found:
        yield finding


async def _peer(installation: Installation) -> Findings:
    settings = installation.settings
    if not settings.kafka.servers:
        yield fault(
            "stream", "The two regions have no Kafka to replicate through.", "Set `kafka.servers`."
        )
    peer = Peer(installation)
    try:
        state = await peer.state()
    except PeerRefusedError as refusal:
        cure = "Both regions need the same `secret` and `region.domain`. Finish any upgrade first."
        yield fault("address", str(refusal), cure)
        return
    finally:
        await peer.close()
    if state.name == settings.region.name:
        detail = f"What answers at {peer.url} is also named {state.name!r}."
        yield fault(
            "address", detail, "Check `region.peer_url`, and give each region its own name."
        )
    elif len(state.shards) != settings.database.shard_count:
        detail = f"{state.name!r} has {len(state.shards)} shards."
        yield fault("shards", detail, "List as many [[database.more_shards]] in both regions.")
    else:
        yield ok("address", f"{state.name!r} answers, as the {state.shards[0].role}.")
