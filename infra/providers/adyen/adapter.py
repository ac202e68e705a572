"""The Adyen adapter. Adyen has no lookup API, so results come only from responses and webhooks."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TypeVar

import orjson
from pydantic import ValidationError
from yarl import URL

from domain.core.values import DAY, HOUR, Instant
from domain.payments.providers import ProviderEvent, ProviderResponse
from infra.providers import findings
from infra.providers.adyen import events, payments, responses, webhooks
from infra.providers.adyen.disputes import AdyenDisputes, disputes_url
from infra.providers.adyen.methods import METHODS, TYPES, method_of
from infra.providers.adyen.objects import UNITS, MethodList, ServiceError
from infra.providers.adyen.requests import completion, request
from infra.providers.amounts import AmountError
from infra.providers.connection import Connection
from infra.providers.instructions import rejected, unknown, validation_error
from infra.providers.transport import READ_TIMEOUT, NoReplyError, Reply, Transport, deadline_in
from infra.providers.vaulted import CardTransport
from orchestration.providers import Call, Finding, RawEvent, UnreadableWebhookError

API_VERSION = "v72"
_JSON = "application/json"

Entry = TypeVar("Entry")


class Adyen:
    has_lookup = False
    takes_checkout_details = True
    methods = METHODS
    credited_early = frozenset[str]()
    retries_failures = True
    has_final_capture = False
    saves_vault_cards = True
    # Adyen keeps an idempotency key for at least 7 days. One hour is a margin for clock skew and
    # slow resends.
    key_lifetime = 7 * DAY - HOUR

    def __init__(self, connection: Connection) -> None:
        if not connection.account:
            raise ValueError("Adyen needs the name of a merchant account")
        self.account = connection.account
        self._connection = connection
        self._keys = [_hmac_key(secret) for secret in connection.webhook_secrets]
        headers = {"X-API-Key": connection.api_key}
        self._transport = CardTransport(connection.url or _own_url(connection), headers, connection)
        self.endpoint = self._transport.url
        _check_url(self.endpoint, live=connection.live)
        url = disputes_url(self.endpoint, live=connection.live)
        self.disputes = AdyenDisputes(Transport(url, headers, connection), self.account)

    def cannot_carry(self, amount: int, currency: str) -> str | None:
        return UNITS.cannot_carry(amount, currency)

    def cannot_charge(self, token: str | None, customer: str | None) -> str | None:
        return payments.cannot_charge(token, customer, live=self._connection.live)

    async def send(self, call: Call) -> ProviderResponse:
        instruction, live = call.instruction, self._connection.live
        if problem := validation_error(instruction) or payments.validation_error(call, live=live):
            return rejected(problem)
        try:
            made = request(call, instruction.account or self.account, live=live)
            sending = made if call.details is None else completion(made.key, call.details)
        except AmountError as error:
            return rejected(str(error))
        except orjson.JSONEncodeError:
            return rejected("bad_text")
        if sending is None:
            return rejected("no_challenge_result")
        path, body, key = sending
        try:
            reply = await self._transport.post_function(call)(
                path, body, content_type=_JSON, key=key, deadline=deadline_in(call.timeout)
            )
        except NoReplyError as error:
            return error.answer()
        try:
            response = responses.of_reply(call, reply)
        except ValidationError:
            return reply.unreadable()
        is_saved = instruction.save_for and response.outcome == "approved"
        if is_saved and not response.saved_token and payments.is_stored(instruction, live=live):
            # Adyen had the card already, so it was not asked to store it again.
            return response.model_copy(update={"saved_token": instruction.token})
        return response

    async def look_up(self, call: Call) -> ProviderResponse:
        return unknown("no_lookup")

    def verify(self, body: bytes, headers: Mapping[str, str], now: Instant) -> Sequence[RawEvent]:
        return webhooks.verified(body, headers, self._keys, live=self._connection.live)

    def parse(self, raw_event: RawEvent) -> Sequence[ProviderEvent]:
        if raw_event.type in events.WEBHOOK_TYPES and (
            problem := webhooks.untrusted_reason(raw_event)
        ):
            raise UnreadableWebhookError(f"the {raw_event.type} item is signed, but {problem}")
        return events.parse(raw_event)

    async def confirm(self, raw_event: RawEvent) -> Sequence[ProviderEvent]:
        return self.parse(raw_event)

    def list_events(self, since: Instant, until: Instant) -> AsyncIterator[RawEvent]:
        return _each(())

    def list_objects(self, since: Instant, until: Instant) -> AsyncIterator[ProviderEvent]:
        return _each(())

    async def check(self) -> Sequence[Finding]:
        secrets = findings.webhook_secrets(self._connection)
        body = orjson.dumps({"merchantAccount": self.account})
        deadline = deadline_in(READ_TIMEOUT)
        try:
            reply = await self._transport.post(
                "/paymentMethods", body, content_type=_JSON, key=None, deadline=deadline
            )
        except NoReplyError as error:
            return findings.unreachable(self.endpoint, error), secrets
        clock = findings.clock(reply, "Adyen's")
        account = self._credentials(reply), *self._enabled_methods(reply)
        return findings.reached(self.endpoint), *account, *clock, secrets

    async def close(self) -> None:
        await self.disputes.close()
        await self._transport.close()

    def _enabled_methods(self, reply: Reply) -> Sequence[Finding]:
        wanted = [each for each in TYPES if each != "card" and each in self._connection.methods]
        try:
            listed = MethodList.model_validate_json(reply.body).payment_methods
        except ValidationError:
            return ()
        enabled = {method_of(each.type) for each in listed}
        missing = [each for each in wanted if each not in enabled]
        detail = f"the account lacks {', '.join(missing)}" if missing else ", ".join(wanted)
        return (Finding(not missing, "payment methods", detail),) if wanted else ()

    def _credentials(self, reply: Reply) -> Finding:
        check = "key and merchant account"
        if reply.status == 200:
            return Finding(True, check, f"{self.account}, Checkout {API_VERSION}")
        try:
            cause = f", error {ServiceError.model_validate_json(reply.body).error_code}"
        except ValidationError:
            cause = ""
        return Finding(False, check, f"refused for {self.account}: HTTP {reply.status}{cause}")


async def _each(entries: Sequence[Entry]) -> AsyncIterator[Entry]:
    for entry in entries:
        yield entry


def _hmac_key(secret: str) -> bytes:
    if not re.fullmatch(r"([0-9A-Fa-f]{2})+", secret):
        raise ValueError("an Adyen HMAC key must be hexadecimal, as the Customer Area shows it")
    return bytes.fromhex(secret)


def _own_url(connection: Connection) -> str:
    if not connection.live:
        return f"https://checkout-test.adyen.com/{API_VERSION}"
    prefix = connection.live_prefix
    if not prefix:
        raise ValueError("a live Adyen provider needs its live URL prefix")
    if not re.fullmatch(r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*", prefix):
        raise ValueError("the live URL prefix must be only letters, digits and hyphens")
    return f"https://{prefix}-checkout-live.adyenpayments.com/checkout/{API_VERSION}"


def _check_url(url: str, *, live: bool) -> None:
    """Checks the URL against `live`. Adyen's hosts show the environment, but its keys do not."""
    host = URL(url).host or ""
    if live and host.endswith("-test.adyen.com"):
        raise ValueError("the provider is set to live, but its URL is Adyen's test platform")
    if not live and host.endswith(("-live.adyenpayments.com", "-live.adyen.com")):
        raise ValueError("the URL is Adyen's live platform, but the provider is not set to live")
    if not url.endswith(f"/{API_VERSION}"):
        raise ValueError(f"an Adyen URL must end in /{API_VERSION}, the version that is spoken")
