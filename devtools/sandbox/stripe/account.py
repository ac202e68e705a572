"""One Stripe account: its objects, their events, and the `expand` parameter."""

import hmac
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any

import orjson

from devtools.sandbox.backend import Backend
from devtools.sandbox.books import Charge, Dispute, Movement, Refund
from devtools.sandbox.cards import Token
from devtools.sandbox.evidence import File
from devtools.sandbox.outbox import Endpoint
from devtools.sandbox.stripe import objects
from devtools.sandbox.stripe.catalog import Catalog, Label
from devtools.sandbox.stripe.errors import invalid
from devtools.sandbox.stripe.records import Event, Intent, Payout, PayoutTransaction, SetupIntent
from devtools.sandbox.wire import Json

_TRANSACTION = {"balance_transaction": "balance_transaction"}
_PARENTS = {"charge": "charge", "payment_intent": "payment_intent"}
# By object: the fields that can be expanded, and the object that each becomes.
_EXPANDABLE: dict[str, dict[str, str]] = {
    "payment_intent": {"latest_charge": "charge", "payment_method": "payment_method"},
    "setup_intent": {"payment_method": "payment_method"},
    "charge": {"payment_intent": "payment_intent", **_TRANSACTION},
    "refund": {"failure_balance_transaction": "balance_transaction", **_TRANSACTION, **_PARENTS},
    "dispute": _PARENTS,
    "payout": _TRANSACTION,
    "balance_transaction": {"source": "source"},
    "source": _TRANSACTION | _PARENTS,
}
_EXPANSION_DEPTH_MAX = 4
# For copying an event's subject, which `dataclasses.replace` does several times slower.
_VALUES = {
    kind: attrgetter(*(field.name for field in fields(kind)))
    for kind in (Intent, SetupIntent, Charge, Refund, Dispute, Payout)
}


class Account:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.world = backend.world
        self.books = backend.books
        self.webhook_secret = self.world.new_id("whsec")
        self.intents: Catalog[Intent] = Catalog("payment_intent")
        self.setups: Catalog[SetupIntent] = Catalog("setup_intent")
        self.charges: Catalog[Charge] = Catalog("charge")
        self.refunds: Catalog[Refund] = Catalog("refund")
        self.disputes: Catalog[Dispute] = Catalog("dispute")
        self.files: dict[str, File] = {}
        self.transactions: Catalog[Movement | PayoutTransaction] = Catalog("balance_transaction")
        self.payouts: Catalog[Payout] = Catalog("payout")
        self.events: Catalog[Event] = Catalog("event")
        # The idempotency key of the current request, which its events include.
        self.idempotency_key: str | None = None
        self._opened = self.world.now()
        self._renderers: dict[type, Callable[[Any], Json]] = {
            Intent: objects.payment_intent,
            SetupIntent: objects.setup_intent,
            Charge: lambda charge: objects.charge(charge, self.intent_of(charge)),
            Refund: objects.refund,
            Dispute: lambda dispute: objects.dispute(dispute, self.world.now()),
            Movement: self._transaction,
            PayoutTransaction: self._transaction,
            Payout: objects.payout,
            Event: objects.event,
            Endpoint: objects.webhook_endpoint,
        }
        self._by_prefix: dict[str, Catalog[Any]] = {
            "pi": self.intents,
            "ch": self.charges,
            "py": self.charges,
            "re": self.refunds,
            "pyr": self.refunds,
            "dp": self.disputes,
            "txn": self.transactions,
            "po": self.payouts,
        }

    def record_charge(
        self,
        charge_id: str,
        intent: Intent,
        token: Token,
        decline_code: str | None,
        *,
        authenticated: bool = False,
        network_transaction_id: str | None = None,
        keeps_remainder: bool = False,
    ) -> Charge:
        """Book a charge, and make it the intent's latest."""
        charge = Charge(
            id=charge_id,
            created=self.world.now(),
            currency=intent.currency,
            amount=intent.amount,
            token=token,
            customer=intent.customer,
            reference=intent.metadata.get("reference"),
            metadata=intent.metadata,
            authenticated=authenticated,
            decline_code=decline_code,
            network_transaction_id=network_transaction_id,
            intent_id=intent.id,
            keeps_remainder=keeps_remainder,
        )
        self.books.record(charge)
        self.charges.add(charge, ("payment_intent", intent.id))
        intent.charge_id = charge.id
        return charge

    def intent_of(self, charge: Charge) -> Intent:
        return self.intents[charge.intent_id or ""]

    def _transaction(self, entry: Movement | PayoutTransaction) -> Json:
        return objects.balance_transaction(entry, self.world.now())

    def post(self, movement: Movement) -> None:
        """Records a movement in the books as a balance transaction."""
        self.transactions.add(
            movement,
            ("source", movement.source_id),
            ("type", objects.transaction_kind(movement)[0]),
            ("currency", movement.settled.currency.lower()),
        )

    def emit(
        self, event_type: str, subject: Intent | SetupIntent | Charge | Refund | Dispute | Payout
    ) -> None:
        event = Event(
            self.world.new_id("evt"),
            self.world.now(),
            event_type,
            self.idempotency_key,
            type(subject)(*_VALUES[type(subject)](subject)),
            self._renderers[type(subject)],
        )
        self.events.add(event, ("type", event_type))
        self.backend.outbox.publish(event_type, partial(self._render_webhook, event))

    def _render_webhook(self, event: Event) -> tuple[dict[str, str], bytes]:
        body = orjson.dumps(objects.event(event))
        sent = int(self.world.now())
        signature = hmac.digest(self.webhook_secret.encode(), b"%d.%b" % (sent, body), "sha256")
        headers = {
            "Content-Type": "application/json; charset=utf-8",
            "Stripe-Signature": f"t={sent},v1={signature.hex()}",
        }
        return headers, body

    def render(self, item: object, expand: Iterable[str] = ()) -> Json:
        document = self._renderers[type(item)](item)
        for path in expand:
            node = document
            for field in path.split("."):
                if isinstance(node.get(field), str):
                    node[field] = self._render_id(node[field])
                node = node.get(field) or {}
        return document

    def _render_id(self, object_id: str) -> Json:
        if token := self.backend.tokens.get(object_id):
            return objects.payment_method(token, self._opened)
        return self.render(self._by_prefix[object_id.partition("_")[0]][object_id])


def check_expansions(noun: str, paths: list[str] | None, *, listed: bool = False) -> list[str]:
    """Returns the paths as they apply to one object. Checked before any money moves."""
    checked = []
    for path in paths or ():
        steps = path.split(".")
        allowed = len(steps) <= _EXPANSION_DEPTH_MAX and (not listed or steps.pop(0) == "data")
        target = noun
        for field in steps:
            target = _EXPANDABLE.get(target, {}).get(field, "")
        if not (allowed and target and steps):
            raise invalid(f"This property cannot be expanded ({path}).", param="expand")
        checked.append(".".join(steps))
    return checked


def parent_labels(charge: Charge) -> tuple[Label, Label]:
    return ("charge", charge.id), ("payment_intent", charge.intent_id or "")


def metadata_label(key: str, value: str) -> Label:
    return f"metadata[{key}]", value
