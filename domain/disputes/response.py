"""A response to a dispute. It is part of the Payment aggregate."""

from typing import Literal, NamedTuple

from domain.core.values import Instant

ResponseKind = Literal["evidence", "accept"]
ResponseStatus = Literal["pending", "succeeded", "failed"]


class DisputeResponse(NamedTuple):
    kind: ResponseKind
    at: Instant
    round: int
    """The round of the dispute that it answers."""
    evidence_id: str | None
    """A keyed hash of the evidence, under which that is stored outside the log."""
    due_at: Instant | None
    """When it is next tried."""

    status: ResponseStatus = "pending"
    code: str | None = None
    """Why it failed or, while it is pending, why the last try did."""
    file_refs: tuple[str, ...] | None = None
    """Set once its files are at the provider, with their ids there if they have any."""
    tries: int = 0
    unanswered: int = 0
    """How many of its submissions may have been carried out."""

    @property
    def is_uploading(self) -> bool:
        return self.kind == "evidence" and self.file_refs is None
