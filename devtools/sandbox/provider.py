"""The steps of every provider request: validation, fault injection, idempotency check, work."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal, get_args

from devtools.sandbox import challenges
from devtools.sandbox.backend import Backend
from devtools.sandbox.books import DISPUTE_FEE, Charge, Dispute, ImpossibleError, Outcome, Refund
from devtools.sandbox.wire import Refusal, Reply, Request, Response

Kind = Literal["authorize", "details", "capture", "cancel", "refund", "dispute"]
_BAD_GATEWAY = Response(
    502, b"<html><title>502 Bad Gateway</title><h1>502 Bad Gateway</h1></html>", "text/html"
)


@dataclass(slots=True)
class Call:
    """A validated request. It has a `kind` if it moves money."""

    work: Callable[[], Response]
    kind: Kind | None = None
    key: str | None = None
    first_step: Callable[[], object] | None = None
    """The part of the work that moves no money. `error_500_midway` does only this part."""


@dataclass(slots=True)
class IdempotencyRecord:
    """The first request with an idempotency key, and its response."""

    path: str
    body: bytes
    response: Response
    responded_at: float


class Provider(ABC):
    """A simulated provider. Each protocol's subclass adds its routes and error responses."""

    protocol: ClassVar[str]
    key_life_seconds: ClassVar[int]
    report_formats: ClassVar[tuple[str, ...]]
    event_type_pattern: ClassVar[str]
    server_error: ClassVar[Response]
    misconfigured: ClassVar[Response]
    rate_limited: ClassVar[Response]
    key_in_use: ClassVar[Response]

    url: str
    api_key: str
    webhook_secret: str
    merchant_account: str | None = None
    report_api_key: str | None = None
    reports_to_refuse = 0

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.received: dict[Kind, int] = dict.fromkeys(get_args(Kind), 0)
        self._idempotency_records: dict[str, IdempotencyRecord] = {}

    def receive(self, request: Request) -> Reply:
        self.backend.world.run_due()
        if self.backend.faults.down:
            return Reply(None)
        if request.path.startswith(challenges.PATH):
            return Reply(self.backend.challenges.answer(request))
        try:
            call = self.admit(request)
        except Refusal as refusal:
            return Reply(refusal.response)
        if call.kind is None:
            return Reply(self._once(request, call))
        self.received[call.kind] += 1
        return self._handle_with_faults(request, call)

    def _handle_with_faults(self, request: Request, call: Call) -> Reply:
        if self._in_flight(self._idempotency_record(call)):
            return Reply(self.key_in_use)
        seconds = self.backend.faults.current.seconds
        match self.backend.faults.inject_request_fault(authorizes=call.kind == "authorize"):
            case "drop_request":
                return Reply(None)
            case "drop_response":
                self._once(request, call)
                return Reply(None)
            case "hang":
                return Reply(self._once(request, call, busy_seconds=seconds), seconds)
            case "late":
                self.backend.world.later(seconds, partial(self._once, request, call))
                return Reply(None)
            case "error_500":
                response = self._once(request, call, instead=self.server_error)
                return Reply(response if response.status == 500 else self.server_error)
            case "error_500_before":
                return self._fail(request, call, self.server_error)
            case "error_500_midway":
                return self._fail(request, call, self.server_error, call.first_step)
            case "misconfigured":
                return self._fail(request, call, self.misconfigured)
            case "bad_gateway":
                self._once(request, call)
                return Reply(_BAD_GATEWAY)
            case "rate_limit":
                return Reply(self.rate_limited)
            case _:
                return Reply(self._once(request, call))

    def _fail(
        self,
        request: Request,
        call: Call,
        response: Response,
        after: Callable[[], object] | None = None,
    ) -> Reply:
        """Skips the work, and stores the error under the request's idempotency key."""

        def work() -> Response:
            if after:
                after()
            return response

        return Reply(self._once(request, replace(call, work=work)))

    def _once(
        self, request: Request, call: Call, busy_seconds: float = 0, instead: Response | None = None
    ) -> Response:
        """Does the work once per idempotency key, and stores the response, even an error."""
        first = self._idempotency_record(call)
        if first is not None:
            return self.key_in_use if self._in_flight(first) else self.replay(first, request)
        try:
            response = call.work()
        except Refusal as refusal:
            response = refusal.response
        if self.backend.books.to_dispute:
            self._dispute_test_charges()
        response = instead or response
        if call.key is not None:
            responded_at = self.backend.world.now() + busy_seconds
            self._idempotency_records[call.key] = IdempotencyRecord(
                request.path, request.body, response, responded_at
            )
        return response

    def _dispute_test_charges(self) -> None:
        books = self.backend.books
        for charge in [each for each in books.to_dispute if each.status == "captured"]:
            self.open_dispute(charge, charge.captured, DISPUTE_FEE)
        books.to_dispute = [each for each in books.to_dispute if each.status == "authorized"]

    def _idempotency_record(self, call: Call) -> IdempotencyRecord | None:
        first = None if call.key is None else self._idempotency_records.get(call.key)
        if first and self.backend.world.now() < first.responded_at + self.key_life_seconds:
            return first
        return None

    def _in_flight(self, first: IdempotencyRecord | None) -> bool:
        return first is not None and self.backend.world.now() < first.responded_at

    def limit_reports(self) -> None:
        """Faults strike only requests that move money, so reading reports has a 429 of its own."""
        if self.reports_to_refuse:
            self.reports_to_refuse -= 1
            raise Refusal(self.rate_limited)

    def find_charge(self, charge_id: str) -> Charge | None:
        return self.backend.books.charges.get(charge_id)

    def end_debit(self, charge: Charge, *, collected: bool) -> None:
        raise ImpossibleError(f"{self.protocol} reports a failed debit only as a return")

    def close_offers(self, reference: str | None) -> int:
        raise ImpossibleError(f"{self.protocol} has no offers")

    @abstractmethod
    def return_debit(self, charge: Charge) -> Dispute: ...

    def retry_capture(self, charge: Charge, capture_id: str | None, *, new_reference: bool) -> None:
        raise ImpossibleError(f"{self.protocol} does not retry a failed capture")

    def retry_refund(self, refund: Refund, *, new_reference: bool) -> None:
        raise ImpossibleError(f"{self.protocol} does not retry a failed refund")

    @abstractmethod
    def admit(self, request: Request) -> Call:
        """Checks credentials, route and parameters. A refusal here leaves the key unused."""

    @abstractmethod
    def replay(self, first: IdempotencyRecord, request: Request) -> Response:
        """The response to a request whose idempotency key has been used before."""

    @abstractmethod
    def refund_from_dashboard(self, charge: Charge, amount: int) -> Refund: ...

    @abstractmethod
    def expire(self, charge: Charge) -> None: ...

    @abstractmethod
    def fail_capture(self, charge: Charge, capture_id: str | None, *, final: bool) -> None: ...

    @abstractmethod
    def fail_refund(self, refund: Refund, *, returned: bool, final: bool) -> None: ...

    @abstractmethod
    def open_dispute(self, charge: Charge, amount: int, fee: int) -> Dispute: ...

    @abstractmethod
    def decide_dispute(self, dispute: Dispute, outcome: Outcome) -> Dispute:
        """Returns the current dispute, which is a new one after a second chargeback at Stripe."""

    @abstractmethod
    def settle(self, report_format: str) -> str:
        """Closes the batch, pays it out and returns its CSV."""
