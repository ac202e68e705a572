"""The lease and promotion protocol, on the real decisions, in any order and with any delay.

Messages wait in flight for as long as Hypothesis likes, or for ever. That stands for crashes,
pauses and cut links alike.
"""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from domain.core.refusals import RefusalError
from domain.core.values import SECOND
from domain.recovery import regions
from domain.recovery.regions import (
    Drained,
    Exposure,
    Renewal,
    ShardPosition,
    Silence,
    WitnessRecord,
)

LEASE = 5 * SECOND
SETTINGS = settings(max_examples=200, stateful_step_count=30)


class Domain(RuleBasedStateMachine):
    """The old home's clock may run slow by 5%, which makes its lease last longer than it should."""

    def __init__(self):
        super().__init__()
        self.now = 0
        self.record = WitnessRecord(1, "a")
        self.in_flight = []
        # The home.
        self.term, self.count, self.lease_until = 1, 0, 0
        self.committed = self.acknowledged = self.released = self.streamed = 0
        self.cover, self.awaited = Exposure(ShardPosition()), None
        # The stream keeps only what lies past `expired`.
        self.expired = 0
        # The standby, and its promotion.
        self.promised, self.granted, self.held = 1, 0, 0
        self.read = self.fenced_at = self.cut = None
        self.loss_reasons = []
        self.renewals, self.watched, self.silence, self.credit = 0, (None, 0), Silence(), 0
        self.renew_at_witness(stuck=False, fate="answered")

    @rule(seconds=st.sampled_from([1, 2.55, 5.6]))
    def time_passes(self, seconds):
        self._time_silence()
        self.now += int(seconds * SECOND)
        self._time_silence()

    @rule(stream=st.booleans())
    def write(self, stream):
        if self.now < self.lease_until:
            self.committed += 1
        if stream:
            self.streamed = self.committed
        self.release()

    @rule()
    def release(self):
        wanted = ShardPosition(self.committed)
        if (
            self.cover.may_release(wanted, ShardPosition(self.streamed))
            and self.now < self.lease_until
        ):
            self.cover = self.cover.releasing(wanted)
            self.acknowledged = self.released = self.committed

    @rule(stuck=st.booleans(), fate=st.sampled_from(["answered", "answer_late", "request_late"]))
    def renew_at_witness(self, stuck, fate):
        exposed = self.cover.exposure(ShardPosition(self.streamed), wants_to_go_alone=stuck)
        # To ask again is to give up on the last answer.
        self.awaited = renewal = self._renewal(exposed)
        self._send(partial(self._witness_hears, renewal, self.now), fate)

    @rule(fate=st.sampled_from(["answered", "answer_late", "request_late"]))
    def renew_at_standby(self, fate):
        self._send(partial(self._standby_hears, self._renewal(None), self.now), fate)

    @precondition(lambda self: self.in_flight)
    @rule(data=st.data())
    def a_late_message_arrives(self, data):
        self.in_flight.pop(data.draw(st.integers(0, len(self.in_flight) - 1)))()

    @precondition(lambda self: self.cover.alone)
    @rule()
    def wait_on_the_stream_again(self):
        self.cover, self.awaited = self.cover.waiting_again(), None
        self.renew_at_witness(stuck=False, fate="answered")

    @rule()
    def the_home_restarts(self):
        self.term, self.count, self.released = self.term + 1, 0, 0
        self.cover, self.awaited = Exposure(ShardPosition(self.committed)), None

    @rule(expire=st.booleans())
    def the_stream_is_read_or_expires(self, expire):
        if expire:
            self.expired = self.streamed
        elif self.cut is None and self.held >= self.expired:
            self.held = self.streamed

    @precondition(lambda self: self.cut is None)
    @rule(steps=st.integers(1, 2))
    def begin_promotion(self, steps):
        """Again from the start, as after a crash, and perhaps to crash again."""
        self.record = regions.raise_epoch(self.record, 1, "b")
        self.read, self.fenced_at = self.record, None
        if steps == 2:
            self.promised, self.fenced_at = 2, self.now
            self.credit = self.silence.proven(regions.last_renewals(self.read, self.renewals))

    @precondition(lambda self: self.fenced_at is not None and self.cut is None)
    @rule(stream_reached=st.sampled_from([True, True, False]))
    def finish_promotion(self, stream_reached):
        lease = max(self.read.lease, self.granted)
        self.now = max(self.now, self.fenced_at + regions.fencing_wait(lease) - self.credit)
        gap = self.held < self.expired
        if stream_reached and not gap:
            self.held = self.streamed
        drained = Drained(ShardPosition(self.held), gap and stream_reached, stream_reached)
        self.cut, self.loss_reasons = (
            self.held,
            regions.loss_reasons(self.read.report_of(1), drained),
        )

    @invariant()
    def there_are_never_two_writers(self):
        assert self.cut is None or self.now >= self.lease_until, "two writers"

    @invariant()
    def a_promotion_without_doubts_has_all_that_was_acknowledged(self):
        assert self.cut is None or self.loss_reasons or self.cut >= self.acknowledged, (
            "a silent loss"
        )

    def _time_silence(self):
        last = regions.last_renewals(self.record, self.renewals)
        if last != self.watched[0]:
            self.watched = last, self.now
        else:
            self.silence = Silence(last, self.now - self.watched[1])

    def _renewal(self, exposed):
        self.count += 1
        return Renewal(
            1, "a", LEASE, (self.term, self.count), ShardPosition(self.released), exposed
        )

    def _send(self, hears, fate):
        if fate == "request_late":
            self.in_flight.append(lambda: hears()())
        elif fate == "answer_late":
            self.in_flight.append(hears())
        else:
            hears()()

    def _witness_hears(self, renewal, asked_at):
        record = self.record = regions.renew_at_witness(self.record, renewal)

        def answer():
            if renewal is self.awaited:
                self.cover = self.cover.answered(renewal, record)
            self._extend(record.has_recorded(renewal), asked_at)

        return answer

    def _standby_hears(self, renewal, asked_at):
        self.granted, self.renewals = max(self.granted, renewal.lease), self.renewals + 1
        return partial(self._extend, regions.standby_renews(1, self.promised, renewal), asked_at)

    def _extend(self, granted, asked_at):
        if granted:
            self.lease_until = max(self.lease_until, asked_at + LEASE * 105 // 100)


def test_there_are_never_two_writers_and_nothing_is_lost_unannounced():
    run_state_machine_as_test(Domain, settings=SETTINGS)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "found"),
    [
        (regions, "fencing_wait", lambda lease: lease, "two writers"),
        (regions, "standby_renews", lambda *_: True, "two writers"),
        (Silence, "proven", lambda silence, _: silence.length, "two writers"),
        (Exposure, "may_release", lambda *_: True, "a silent loss"),
        (Exposure, "answered", lambda cover, *_: cover._replace(alone=True), "a silent loss"),
    ],
)
def test_the_machine_finds_a_broken_rule(monkeypatch, owner, name, broken, found):
    monkeypatch.setattr(owner, name, broken)
    seeking = settings(
        SETTINGS, max_examples=2_000, phases=["generate"], report_multiple_bugs=False
    )
    with pytest.raises(AssertionError, match=found):
        run_state_machine_as_test(Domain, settings=seeking)


def test_a_late_report_cannot_clear_an_exposure_that_came_after_it():
    cleared = Renewal(1, "a", LEASE, (1, 7), exposed=False)
    exposed = Renewal(1, "a", LEASE, (2, 1), exposed=True)
    record = regions.renew_at_witness(
        regions.renew_at_witness(WitnessRecord(1, "a"), exposed), cleared
    )
    assert regions.loss_reasons(record.report_of(1), Drained(ShardPosition())) == ["exposed"]


def test_a_renewal_that_leaves_no_trace_at_the_witness_extends_no_lease():
    record = regions.renew_at_witness(WitnessRecord(1, "a"), Renewal(1, "a", LEASE, (2, 9)))
    for stamp in ((1, 12), (2, 8), (2, 10), (3, 1)):
        renewal = Renewal(1, "a", LEASE, stamp)
        after = regions.renew_at_witness(record, renewal)
        is_seen = regions.last_renewals(after, 0) != regions.last_renewals(record, 0)
        assert after.has_recorded(renewal) == is_seen == (stamp > (2, 9))


def test_a_longer_lease_is_waited_for_until_the_next_home_has_begun():
    record = WitnessRecord(1, "a")
    for count, lease in enumerate([LEASE, SECOND], 1):
        record = regions.renew_at_witness(record, Renewal(1, "a", lease, (1, count)))
    record = regions.raise_epoch(record, 1, "b")
    assert regions.renew_at_witness(record, Renewal(1, "a", SECOND, (1, 3))).lease == LEASE
    assert regions.renew_at_witness(record, Renewal(2, "b", SECOND, (1, 1))).lease == SECOND


@pytest.mark.parametrize(
    ("record", "code"),
    [(WitnessRecord(3, "a"), "stale_standby"), (WitnessRecord(1, "b"), "same_name")],
)
def test_only_the_standby_of_the_present_home_can_be_promoted(record, code):
    with pytest.raises(RefusalError) as refused:
        regions.raise_epoch(record, 1, "b")
    assert refused.value.code == code


@given(st.lists(st.tuples(st.sampled_from("ab"), st.booleans()), max_size=8))
def test_regions_that_take_the_seat_in_turns_never_write_under_one_epoch(turns):
    """Each promotion is repeated, and may end before its region has written."""
    record, writers = (
        regions.renew_at_witness(WitnessRecord(1, "a"), Renewal(1, "a", LEASE, (1, 1))),
        [1],
    )
    for region, writes in turns:
        epoch = regions.next_epoch(record, region)
        before, record = record, regions.take_back(record, epoch, region)
        assert regions.take_back(record, epoch, region) == record
        assert record.report == before.report
        if writes:
            record = regions.renew_at_witness(record, Renewal(epoch, region, LEASE, (1, 1)))
            assert epoch > writers[-1]
            writers.append(epoch)
            with pytest.raises(RefusalError):
                regions.take_back(record, epoch, "b" if region == "a" else "a")
