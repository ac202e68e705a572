"""A direct debit can come back, so nobody gets its money before the platform's delay has ended."""

from collections.abc import Iterator, Sequence

from devtools.simulation.model.evidence import Evidence, Violation
from devtools.simulation.model.log import Entry, events
from devtools.simulation.model.losses import changed_in


def check(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    charges = (each for books in evidence.providers.values() for each in books.charges)
    debits = {x["reference"]: x["payment_id"] for x in charges if x.get("method") == "sepa_debit"}
    collected_at: dict[str, int] = {}
    for row, approval in events(evidence.log, "attempt.approved.v1") if debits else ():
        if row["stream"] in debits:
            collected_at.setdefault(debits[row["stream"]], approval["at"])
    # What a lost log had released was dated by an approval that is lost with it.
    lost = changed_in(evidence.loss)
    for entry in entries:
        since = collected_at.get(entry.payment_id or "")
        is_early = since is not None and entry.effective_at < since + evidence.debit_delay
        if entry.kind == "release" and is_early and entry.payment_id not in lost:
            yield Violation("P3", f"{entry.book} got the debit {entry.payment_id} before its time")
