"""Builds the inbox's parts from a service."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from infra.inbox.references import ProjectedReferences
from infra.inbox.router import InboxRouter, ShardInbox
from infra.inbox.spool import PostgresSpool
from infra.inbox.store import PostgresInbox

if TYPE_CHECKING:
    from service.parts import Service


def inbox_of(service: "Service") -> PostgresInbox:
    return PostgresInbox(service.database)


def references_in(shards: Sequence["Service"]) -> ProjectedReferences:
    return ProjectedReferences([(each.reads, each.guard) for each in shards])


def router_for(shards: Sequence["Service"]) -> InboxRouter:
    inboxes = [
        ShardInbox(inbox_of(x), PostgresSpool(x.database), x.guard, x.shard.replicate_tables)
        for x in shards
    ]
    return InboxRouter(
        inboxes, references_in(shards), shards[0].clock, shards[0].last_usable_shards
    )
