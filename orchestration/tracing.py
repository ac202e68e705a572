"""The request that the running code serves, if it serves one."""

from contextvars import ContextVar

ID_HEADER = "x-request-id"


class Trace:
    __slots__ = ("id", "relayed", "waited")

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        self.waited = 0.0
        """Seconds spent waiting for providers and the fraud vendor, which are not our latency."""
        self.relayed = False
        """Another region or domain gave the answer, and has counted the request."""


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def note_wait(seconds: float) -> None:
    if trace := TRACE.get():
        trace.waited += seconds


def note_relayed() -> None:
    if trace := TRACE.get():
        trace.relayed = True


def id_header() -> dict[str, str]:
    """For a call that carries the request on to another of our processes."""
    trace = TRACE.get()
    return {ID_HEADER: trace.id} if trace else {}
