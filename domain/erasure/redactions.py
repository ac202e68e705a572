"""The log's record of a redaction.

The request hides the data at once. It is complete when the keys and rows beside the log are gone,
which waits until no request to a provider needs them.
"""

from typing import Any, NamedTuple

from domain.core.events import Change
from domain.core.values import Instant


class Redaction(NamedTuple):
    at: Instant
    completed: bool = False


class RedactionRequested(Change[Any]):
    """Recorded on a payment or a merchant. A stream's consumers should erase their copies too."""

    topic = "redaction.requested.v1"

    subject: str
    """The id of that payment or merchant, or of the dispute whose evidence it is about."""
    at: Instant

    def apply(self, owner: Any) -> Any:
        return owner._replace(redactions={**owner.redactions, self.subject: Redaction(self.at)})


class RedactionCompleted(Change[Any]):
    topic = "redaction.completed.v1"

    subject: str

    def apply(self, owner: Any) -> Any:
        completed = owner.redactions[self.subject]._replace(completed=True)
        return owner._replace(redactions={**owner.redactions, self.subject: completed})
