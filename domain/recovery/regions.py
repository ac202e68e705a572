"""The rules for which region may write, and what a change of home would lose.

A home that is cut off cannot be told that it has been replaced, so it has to stop by itself. It
writes only under a lease, which either the witness or the standby renews. A promotion makes both
stop renewing, and then waits for the lease to expire. Each renewal leaves a trace at its grantor,
so the time for which the standby has seen the same traces counts towards that wait.

A batch is released once Kafka has it, so the standby can get everything that was acknowledged. A
home that cannot reach Kafka must first have the witness record that it is exposed, meaning that a
failover could lose data. A promotion reads that record in the step that raises the epoch.
"""

from typing import Literal, NamedTuple

from domain.core.refusals import conflict
from domain.core.values import SECOND, Duration

Role = Literal["alone", "home", "standby", "deposed"]

LossReason = Literal[
    # The witness allowed the home to acknowledge what Kafka did not have.
    "exposed",
    # The standby lacks something that the stream no longer holds.
    "gap",
    "stream_unreachable",
    # The witness is a new one, and so knows nothing of the old home.
    "no_witness",
]


class ShardPosition(NamedTuple):
    """How far a shard has got: its last event, and its last batch of changes to other tables."""

    position: int = 0
    batch: int = 0

    def covers(self, other: "ShardPosition") -> bool:
        return self.position >= other.position and self.batch >= other.batch

    def join(self, other: "ShardPosition") -> "ShardPosition":
        return ShardPosition(max(self.position, other.position), max(self.batch, other.batch))


class Renewal(NamedTuple):
    """A home's request to renew its lease, with a report of what it has released."""

    epoch: int
    home: str
    lease: Duration
    stamp: tuple[int, int] = (0, 0)
    """The writer's term and a count, so that a delayed report cannot undo a later one."""
    released: ShardPosition = ShardPosition()
    exposed: bool | None = None
    """None leaves the record as it is."""


class WitnessRecord(NamedTuple):
    """The witness's record of one shard: its home, its epoch and the home's last report."""

    epoch: int
    home: str
    lease: Duration = 0
    """The longest lease that was granted in the epoch of `report`."""
    report: Renewal | None = None

    def is_of(self, renewal: Renewal) -> bool:
        return (self.epoch, self.home) == (renewal.epoch, renewal.home)

    def has_recorded(self, renewal: Renewal) -> bool:
        """Only such a renewal extends the lease, or a promotion could take the home for silent."""
        return self.is_of(renewal) and self.report_of(self.epoch).stamp == renewal.stamp

    def report_of(self, epoch: int) -> Renewal:
        if self.report and self.report.epoch == epoch:
            return self.report
        return Renewal(epoch, self.home, self.lease, exposed=False)


def renew_at_witness(record: WitnessRecord, renewal: Renewal) -> WitnessRecord:
    """The lease is granted if the returned record has recorded this renewal."""
    if not record.is_of(renewal):
        return record
    last = record.report_of(record.epoch)
    if renewal.stamp > last.stamp:
        exposed = last.exposed if renewal.exposed is None else renewal.exposed
        last = renewal._replace(released=renewal.released.join(last.released), exposed=exposed)
    # An epoch's home begins only when the leases of all earlier epochs have ended.
    is_first = record.report is not None and record.report.epoch < record.epoch
    lease = renewal.lease if is_first else max(record.lease, renewal.lease)
    return record._replace(lease=lease, report=last)


def standby_renews(following: int, promised: int, renewal: Renewal) -> bool:
    """`promised` is the highest epoch that a promotion has begun to take."""
    return following == promised == renewal.epoch


def raise_epoch(record: WitnessRecord, following: int, standby: str) -> WitnessRecord:
    """Safe to repeat. The old home's last report stays, for the promotion to read."""
    if (record.epoch, record.home) == (following + 1, standby):
        return record
    if record.home == standby:
        detail = f"The witness has {standby!r} as the home already. Two regions may share the name."
        raise conflict("same_name", detail)
    if record.epoch != following:
        detail = (
            f"This standby follows epoch {following}, but {record.home!r} is the home at epoch "
            f"{record.epoch}. It has to catch up with that one first."
        )
        raise conflict("stale_standby", detail)
    return record._replace(epoch=following + 1, home=standby)


def next_epoch(record: WitnessRecord, region: str) -> int:
    """The epoch that promoting this region takes. An unfinished promotion keeps its own."""
    has_written = record.report is not None and record.report.epoch == record.epoch
    return record.epoch if record.home == region and not has_written else record.epoch + 1


def take_back(record: WitnessRecord, epoch: int, region: str) -> WitnessRecord:
    """As `raise_epoch`, for a region that has not followed the last home. Safe to repeat."""
    if next_epoch(record, region) > epoch:
        detail = f"{record.home!r} has taken epoch {record.epoch} meanwhile. Run the command again."
        raise conflict("stale_standby", detail)
    return record._replace(epoch=epoch, home=region)


def fencing_wait(lease: Duration) -> Duration:
    """The margin is for clocks that run at different rates."""
    return lease + max(lease // 10, SECOND // 10)


def last_renewals(record: WitnessRecord, asked_of_standby: int) -> str:
    """Changes with every renewal by the witness or the standby, and never changes back."""
    report = record.report or Renewal(0, "", 0)
    return " ".join(map(str, (report.epoch, *report.stamp, asked_of_standby)))


class Silence(NamedTuple):
    """How long the standby has watched `last_renewals` stay the same."""

    since: str | None = None
    length: Duration = 0

    def proven(self, renewals_now: str) -> Duration:
        return self.length if self.since == renewals_now else 0


class Exposure(NamedTuple):
    """The home's own record of what it has released that Kafka may not have."""

    owed: ShardPosition
    """What may have been released without Kafka. A new writer must assume that everything was."""
    alone: bool = False
    """The witness has recorded exposure, and nothing that could clear it has been sent since."""

    def may_release(self, wanted: ShardPosition, streamed: ShardPosition) -> bool:
        return self.alone or streamed.covers(wanted)

    def releasing(self, mark: ShardPosition) -> "Exposure":
        return self._replace(owed=self.owed.join(mark)) if self.alone else self

    def exposure(self, streamed: ShardPosition, *, wants_to_go_alone: bool) -> bool | None:
        """What to tell the witness."""
        if wants_to_go_alone or self.alone:
            return True
        return False if streamed.covers(self.owed) else None

    def answered(self, renewal: Renewal, record: WitnessRecord) -> "Exposure":
        """Only one report may be under way at a time."""
        recorded = record.has_recorded(renewal)
        return self._replace(alone=True) if recorded and renewal.exposed else self

    def waiting_again(self) -> "Exposure":
        return self._replace(alone=False)


class Drained(NamedTuple):
    """What the standby holds after reading Kafka to its end."""

    held: ShardPosition
    gap: bool = False
    stream_reached: bool = True
    final: ShardPosition | None = None
    """Where the old home ended, if it could be asked after it had stopped."""


def loss_reasons(last: Renewal | None, drained: Drained) -> list[LossReason]:
    """Why acknowledged data may be missing. An empty list means that nothing is."""
    if drained.final is not None and drained.held.covers(drained.final):
        return []
    found: dict[LossReason, object] = {
        "no_witness": last is None,
        "exposed": last and last.exposed,
        "gap": drained.gap or (last and not drained.held.covers(last.released)),
        "stream_unreachable": not drained.stream_reached,
    }
    return [reason for reason, holds in found.items() if holds]
