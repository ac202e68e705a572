"""The Stripe adapter. After an ambiguous error it reads the object to learn the outcome."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import orjson
import structlog
from pydantic import ValidationError

from domain.core.values import HOUR, SECOND, Instant
from domain.payments.provider_events import undone_by
from domain.payments.providers import (
    KEY_TAKEN,
    AttemptEvent,
    Instruction,
    ProviderEvent,
    ProviderResponse,
)
from infra.providers import findings
from infra.providers.amounts import AmountError
from infra.providers.connection import Connection
from infra.providers.instructions import auth_failure, mismatch, rejected, unknown, validation_error
from infra.providers.stripe import responses, setups, webhooks
from infra.providers.stripe.disputes import StripeDisputes
from infra.providers.stripe.events import report
from infra.providers.stripe.finder import MARGIN_BEFORE_SECONDS, IntentFinder, clock_skew
from infra.providers.stripe.methods import METHODS
from infra.providers.stripe.objects import (
    UNITS,
    Charge,
    Dispute,
    ErrorReply,
    Intent,
    Listed,
    Page,
    Refund,
    SetupIntent,
)
from infra.providers.stripe.reader import Reader, ReadError, parse
from infra.providers.stripe.requests import (
    WITH_CARD,
    WITH_CHARGE,
    Form,
    object_path,
    refunded,
    request,
)
from infra.providers.transport import (
    READ_TIMEOUT,
    Deadline,
    NoReplyError,
    Reply,
    deadline_in,
)
from infra.providers.vaulted import CardTransport
from infra.providers.wire import token
from orchestration.providers import Call, Finding, RawEvent, UnreadableWebhookError

API_VERSION = "2026-12-16.endive"
_URL = "https://api.stripe.com"
_FILES_URL = "https://files.stripe.com"
_FORM = "application/x-www-form-urlencoded"

# For each kind of object: its collection, and the link that a report needs expanded.
_COLLECTIONS: dict[type[Intent | Refund | Dispute], tuple[str, str | None]] = {
    Intent: ("payment_intents", "latest_charge"),
    Refund: ("refunds", None),
    Dispute: ("disputes", "payment_intent"),
}

_log = structlog.get_logger()


def open_transport(connection: Connection) -> CardTransport:
    headers = {"Authorization": f"Bearer {connection.api_key}", "Stripe-Version": API_VERSION}
    return CardTransport(connection.url or _URL, headers, connection)


class Stripe:
    has_lookup = True
    takes_checkout_details = False
    methods = METHODS
    credited_early = frozenset({"sepa_debit"})
    retries_failures = False
    has_final_capture = True
    # A setup intent gives no network transaction id, which later payments from the vault need.
    saves_vault_cards = False
    # Stripe keeps an idempotency key for 24 hours. One hour is a margin for clock skew and slow
    # resends.
    key_lifetime = 23 * HOUR

    def __init__(self, connection: Connection) -> None:
        _check_key(connection)
        self._connection = connection
        self._secrets = [secret.encode() for secret in connection.webhook_secrets]
        self._transport = open_transport(connection)
        self._reader = Reader(self._transport)
        self._finder = IntentFinder(self._reader)
        if self._transport.url.endswith("/v1"):
            raise ValueError("a Stripe URL is the part before /v1")
        self.endpoint = f"{self._transport.url}/v1@{API_VERSION}"
        self.account = connection.account
        # A sandbox or a proxy takes the files at its one address.
        files_url = _FILES_URL if self._transport.url == _URL else self._transport.url
        files = open_transport(replace(connection, url=files_url, vault=None))
        self.disputes = StripeDisputes(self._transport, files)

    def cannot_carry(self, amount: int, currency: str) -> str | None:
        return UNITS.cannot_carry(amount, currency)

    def cannot_charge(self, token: str | None, customer: str | None) -> str | None:
        return "encrypted_card_not_supported" if token is None else None

    async def send(self, call: Call) -> ProviderResponse:
        instruction = call.instruction
        if call.details is not None:
            # The shopper's browser has finished the challenge with Stripe: only read the result.
            response = await self.look_up(call)
            return unknown("not_found") if response.outcome == "absent" else response
        deadline = deadline_in(call.timeout)
        if problem := validation_error(instruction):
            return rejected(problem)
        try:
            path, body = request(instruction, call.checkout)
        except AmountError as error:
            return rejected(str(error))
        except UnicodeEncodeError:
            return rejected("bad_text")
        key = instruction.key or instruction.reference
        try:
            reply = await self._transport.post_function(call)(
                path, body, content_type=_FORM, key=key, deadline=deadline
            )
        except NoReplyError as error:
            return error.answer()
        try:
            if reply.status == 200:
                return await self._current_result(call, reply, deadline)
            return await self._refusal(call, reply, deadline)
        except ValidationError:
            return reply.unreadable()
        except AmountError:
            return mismatch(None)

    async def look_up(self, call: Call) -> ProviderResponse:
        if problem := validation_error(call.instruction):
            return unknown(problem)
        return await self._read_state(call, deadline_in(call.timeout))

    def verify(self, body: bytes, headers: Mapping[str, str], now: Instant) -> Sequence[RawEvent]:
        webhooks.check_signature(
            body,
            headers.get("stripe-signature", ""),
            self._secrets,
            now=now,
            tolerance_seconds=self._connection.webhook_tolerance_seconds,
        )
        return (webhooks.delivered(body),)

    def parse(self, raw_event: RawEvent) -> Sequence[ProviderEvent]:
        found = webhooks.object_in(raw_event, live=self._connection.live)
        if isinstance(found, SetupIntent):
            return (setups.report(found),)
        return (_report_or_poison(found),) if found else ()

    async def confirm(self, raw_event: RawEvent) -> Sequence[ProviderEvent]:
        claimed = webhooks.object_in(raw_event, live=self._connection.live)
        if claimed is None:
            return ()
        if isinstance(claimed, SetupIntent):
            path = object_path("setup_intents", claimed.id)
            return (setups.report(await self._reader.one(SetupIntent, path, WITH_CARD)),)
        collection, link = _COLLECTIONS[type(claimed)]
        path = object_path(collection, claimed.id)
        reply = await self._reader.fetch(path, {"expand[0]": link})
        if reply.status == 404 and b'"resource_missing"' in reply.body:
            raise UnreadableWebhookError(f"this API key's account has no {claimed.id}")
        found = parse(type(claimed), reply)
        event = _report_or_poison(found)
        if isinstance(event, AttemptEvent) and await self._is_refunded_surplus(found):
            return (event.model_copy(update={"answer": event.answer.as_refunded_surplus()}),)
        return (event,)

    async def list_events(self, since: Instant, until: Instant) -> AsyncIterator[RawEvent]:
        types = {f"types[{index}]": name for index, name in enumerate(webhooks.WEBHOOK_TYPES)}
        query = {**_window(since, until), **types}
        async for page in self._reader.pages(Page[dict[str, Any]], "/v1/events", query):
            for event in page:
                raw_event = webhooks.as_raw_event(event, orjson.dumps(event))
                if raw_event is None:
                    # Failing here would hide the older events from every later backfill too.
                    _log.warning("stripe_event_unreadable", id=token(event.get("id")))
                else:
                    yield raw_event

    async def list_objects(self, since: Instant, until: Instant) -> AsyncIterator[ProviderEvent]:
        for model, (collection, link) in _COLLECTIONS.items():
            query = {**_window(since, until), "expand[0]": link and f"data.{link}"}
            async for page in self._reader.pages(Page[dict[str, Any]], f"/v1/{collection}", query):
                for item in page:
                    try:
                        yield report(model.model_validate(item))
                    except (ValidationError, AmountError):
                        # One unreadable object, perhaps another program's, must not hide the older
                        # ones.
                        _log.warning("stripe_object_unreadable", id=token(item.get("id")))

    async def check(self) -> Sequence[Finding]:
        url = self._transport.url
        secrets = findings.webhook_secrets(self._connection)
        try:
            reply = await self._transport.get("/v1/events?limit=1", deadline_in(READ_TIMEOUT))
        except NoReplyError as error:
            return findings.unreachable(url, error), secrets
        collections = ["events", *(collection for collection, _ in _COLLECTIONS.values())]
        reads = [await self._can_read(collection) for collection in collections]
        return findings.reached(url), *reads, *_clock(reply), secrets

    async def close(self) -> None:
        await self._finder.close()
        await self.disputes.close()
        await self._transport.close()

    async def _current_result(
        self, call: Call, reply: Reply, deadline: Deadline
    ) -> ProviderResponse:
        """Reads the intent's current state if Stripe replayed its response to an authorization.

        If the log lost the first send, the hold or challenge may have ended since, or the charge
        been refunded, and the webhook that reported it will not come again.
        """
        response = _result(call.instruction, reply)
        is_replay = reply.headers.get("Idempotent-Replayed")
        if not (is_replay and call.instruction.action == "authorize" and response.provider_ref):
            return response
        now = await self._read_state(call._replace(provider_ref=response.provider_ref), deadline)
        return response if now.outcome in ("unknown", "absent", "not_processed") else now

    async def _refusal(self, call: Call, reply: Reply, deadline: Deadline) -> ProviderResponse:
        error = ErrorReply.model_validate_json(reply.body).error
        code = error.code or f"http_{reply.status}"
        if error.type == "idempotency_error":
            # The key has been used, so the first send may have run.
            return unknown(error.code or KEY_TAKEN)
        if reply.status in (401, 403):
            return auth_failure(reply.status, code)
        if reply.status == 429 or (reply.status, code) == (400, "rate_limit"):
            return ProviderResponse(outcome="not_processed", code=code)
        if reply.status not in (400, 402, 404) or error.type == "api_error":
            outage, stored = reply.status >= 500, _is_stored(reply) or None
            return ProviderResponse(
                outcome="unknown", code=code, outage=outage, error_is_stored=stored
            )
        if call.instruction.action == "authorize":
            return responses.failed_authorization(call.instruction, error, reply.status)
        if reply.status == 404 or code == "resource_missing" or code.startswith("parameter_"):
            return rejected(code)
        # The object's state prevented the request, possibly because our earlier send succeeded.
        state = await self._read_state(call, deadline)
        if state.outcome == "absent":
            return ProviderResponse(outcome="declined", code=error.decline_code or code)
        return state

    async def _read_state(self, call: Call, deadline: Deadline) -> ProviderResponse:
        instruction = call.instruction
        try:
            if instruction.only_saves_card:
                return await setups.read_state(self._reader, call, deadline)
            if instruction.action == "refund":
                refund = await self._find_refund(call, deadline)
                return responses.of_refund(instruction, refund) if refund else _ABSENT
            intent_id = instruction.approval_ref
            if instruction.action == "authorize":
                intent_id = call.provider_ref or await self._finder.find(call, deadline)
            if intent_id is None:
                return _ABSENT
            path = object_path("payment_intents", intent_id)
            intent = await self._reader.one(Intent, path, WITH_CHARGE, deadline)
            response = responses.of_intent(instruction, intent)
            is_charge = (instruction.action, response.outcome) == ("authorize", "approved")
            if is_charge and await self._is_refunded_surplus(intent, deadline):
                return response.as_refunded_surplus()
            return response
        except ReadError as error:
            return error.answer
        except AmountError:
            return mismatch(None)

    async def _is_refunded_surplus(
        self, found: Intent | Refund | Dispute, deadline: Deadline | None = None
    ) -> bool:
        charge = found.latest_charge if isinstance(found, Intent) else None
        if not (isinstance(charge, Charge) and charge.amount_refunded and found.reference):
            return False
        query = {"payment_intent": found.id}
        pages = self._reader.pages(Page[Listed], "/v1/refunds", query, deadline)
        return found.reference in {undone_by(x.reference) async for page in pages for x in page}

    async def _find_refund(self, call: Call, deadline: Deadline) -> Refund | None:
        if call.provider_ref:
            path = object_path("refunds", call.provider_ref)
            return await self._reader.one(Refund, path, {}, deadline)
        query = refunded(call.instruction)
        async for page in self._reader.pages(Page[Refund], "/v1/refunds", query, deadline):
            for refund in page:
                if refund.reference == call.instruction.reference:
                    return refund
        return None

    async def _can_read(self, collection: str) -> Finding:
        check = f"key reads {collection}"
        try:
            await self._reader.one(Page[Listed], f"/v1/{collection}", {"limit": 1})
        except ReadError as error:
            return Finding(False, check, f"refused: {error.answer.code}")
        return Finding(True, check, f"API version {API_VERSION}")


_ABSENT = ProviderResponse(outcome="absent")


def _is_stored(reply: Reply) -> bool:
    """Whether Stripe will give this 500 to every resend under its key."""
    is_replay = reply.headers.get("Idempotent-Replayed") == "true"
    return reply.status == 500 and (
        is_replay or reply.headers.get("Stripe-Should-Retry") == "false"
    )


def _result(instruction: Instruction, reply: Reply) -> ProviderResponse:
    if instruction.action == "refund":
        return responses.of_refund(instruction, Refund.model_validate_json(reply.body))
    if instruction.only_saves_card:
        response = setups.of_setup(instruction, SetupIntent.model_validate_json(reply.body))
        return unknown("unexpected_status") if response.outcome == "absent" else response
    intent = Intent.model_validate_json(reply.body)
    response = responses.of_intent(instruction, intent)
    if response.outcome == "absent":
        return unknown("unexpected_status")
    if instruction.action == "capture" and response.code == "already_captured":
        return mismatch(intent.id)
    return response


def _report_or_poison(found: Intent | Refund | Dispute) -> ProviderEvent:
    try:
        return report(found)
    except AmountError as error:
        raise UnreadableWebhookError(f"{found.id}: {error}") from None


def _window(since: Instant, until: Instant) -> Form:
    """Stripe counts whole seconds, so both ends are rounded outward."""
    return {"created[gte]": since // SECOND, "created[lte]": until // SECOND}


def _clock(reply: Reply) -> Sequence[Finding]:
    if "Date" not in reply.headers:
        return ()
    skew = max(clock_skew(reply))
    return (Finding(skew < MARGIN_BEFORE_SECONDS, "clock", f"{skew} s from Stripe's"),)


def _check_key(connection: Connection) -> None:
    kind, _, rest = connection.api_key.partition("_")
    if kind in ("pk", "whsec"):
        raise ValueError("the API key must be a secret (sk_) or restricted (rk_) Stripe key")
    if connection.live and rest.startswith("test_"):
        raise ValueError("the provider is set to live, but its API key is a test key")
    if not connection.live and rest.startswith("live_"):
        raise ValueError("the API key is a live key, but the provider is not set to live")
