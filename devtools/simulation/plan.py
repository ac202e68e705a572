"""What a seed decides before its run begins: the installation, and which faults can strike it.

Each run has only some kinds of fault. With all at once every run would look alike, and one fault
would keep the service from ever getting far enough to meet another.
"""

from collections.abc import Set
from dataclasses import dataclass, replace
from random import Random

from devtools.sandbox.registry import NAMES

PROVIDER_FAULTS = (
    *("down", "drop_request", "drop_response", "hang", "late"),
    *("error_500", "bad_gateway", "rate_limit", "decline"),
    *("error_500_before", "error_500_midway", "misconfigured"),
)
"""The sandbox's own modes."""
MISHAPS = ("dispute", "dashboard_refund", "hold_expired", "capture_failed", "refund_failed")
_ANYWHERE = (
    *(f"provider_{mode}" for mode in PROVIDER_FAULTS),
    *("provider_unreachable", "lookup_failed"),
    *MISHAPS,
    *("webhook_lost", "webhook_repeated", "webhook_reordered", "webhook_delayed"),
    *("crash", "power_cut", "pause", "clock_jump", "clock_skew", "days_pass"),
    *("commit_unclear_applied", "commit_unclear_lost", "commit_unclear_late", "database_down"),
    *("files_overlap", "imports_at_once", "line_wrong"),
)
_IN_A_PAIR = (
    *("stream_down", "stream_ack_lost", "stream_expired", "witness_down", "database_clock_jump"),
    *("regions_split", "region_cut_off", "region_down", "promotion", "promotion_crash"),
)
LOSSES = ("restore", "lossy_promotion")
"""A run has at most one: the first in a lone region, the second in a pair."""
AT_THE_BANK = ("bank_rejects", "bank_returns", "bank_delays", "bank_repeats")
_BY_SHOPPERS = ("redirect_paid_late", "redirect_paid_twice", "debit_returned")
"""These come with `bank_methods`."""
FAULTS = (*_ANYWHERE, *_IN_A_PAIR, *LOSSES, *AT_THE_BANK, *_BY_SHOPPERS)


@dataclass(frozen=True, kw_only=True)
class Plan:
    faults: frozenset[str]
    providers: tuple[str, ...] = NAMES
    paired: bool = False
    """There is a standby region, a stream and a witness."""
    shards: int = 1
    processes: int = 1
    """In each region."""
    merchants: int = 2
    payments: int = 10
    files: int = 2
    """How often some provider closes a batch while the faults last."""
    payout_runs: int = 0
    """How often payouts are exported while the faults last. With any, merchants have banks."""
    blows: int = 6
    """How often a fault is set off."""
    seconds: float = 8
    """For how long payments begin and faults strike."""
    latency: float = 0.002
    cache: int = 50_000
    batch_commands: int = 512
    max_retries: int = 12
    calls_per_second: int = 1_000
    files_first: bool = True
    """The operator imports the latest files before settling an attempt by hand."""
    bank_methods: bool = False
    """Most shoppers pay by iDEAL, Bancontact or SEPA Direct Debit."""
    marketplace: bool = False
    """A platform splits payments and moves money between its sellers, and the first day ends."""
    bank_accounts: bool = False
    """Payouts leave as pain.001 and NACHA, and the bank's answers and statements are imported."""
    multiple_captures: bool = False
    """The providers' accounts take several captures of one hold, and most payments ask for it."""

    @property
    def has_loss(self) -> bool:
        return not self.faults.isdisjoint(LOSSES)

    @property
    def loses_webhooks(self) -> bool:
        """Those that a lost database had acknowledged are never sent again."""
        return self.has_loss or "webhook_lost" in self.faults


def plan_of(seed: int, random: Random) -> Plan:
    """A marketplace and a bank each have their own generator, and so change no other seed's run."""
    plan = _perhaps_a_marketplace(_plain_plan(random), Random(f"marketplace {seed}"))
    plan = _perhaps_in_parts(plan, Random(f"captures {seed}"))
    plan = replace(plan, bank_methods=Random(f"bank methods {seed}").random() < 0.2)
    return _perhaps_with_a_bank(plan, Random(f"bank {seed}"))


def _perhaps_with_a_bank(plan: Plan, own: Random) -> Plan:
    if own.random() >= 0.2:
        return plan
    faults = plan.faults.union(name for name in AT_THE_BANK if own.random() < 0.6)
    if own.random() < 0.15:
        faults = _with_loss(faults, plan.paired)
    plan = replace(plan, faults=faults, payments=min(plan.payments, 6))
    return replace(plan, bank_accounts=True, payout_runs=own.randint(1, 2))


def _perhaps_in_parts(plan: Plan, own: Random) -> Plan:
    if own.random() >= (0.35 if plan.marketplace else 0.12):
        return plan
    if own.random() < 0.15:
        plan = replace(plan, faults=_with_loss(plan.faults, plan.paired), payout_runs=1)
    if plan.batch_commands == 1:
        # These orders take more requests than a slow writer without batches gets through.
        plan = replace(plan, latency=min(plan.latency, 0.005))
    return replace(plan, multiple_captures=True, payments=min(plan.payments, 5))


def _perhaps_a_marketplace(plan: Plan, own: Random) -> Plan:
    if own.random() >= 0.2:
        return plan
    if own.random() < 0.15:
        plan = replace(plan, faults=_with_loss(plan.faults, plan.paired), payout_runs=1)
    plan = replace(plan, merchants=own.randint(2, 4), payments=own.randint(2, 6))
    return replace(plan, marketplace=True, shards=2, files=own.randint(1, 3))


def _with_loss(faults: Set[str], paired: bool) -> frozenset[str]:
    # The check of a loss lists ten minutes at a time, so days would take most of a run.
    return frozenset({*faults, LOSSES[paired]} - {"days_pass", "promotion", "promotion_crash"})


def _plain_plan(random: Random) -> Plan:
    paired = random.random() < 0.25
    share = random.choice((0.1, 0.2, 0.4, 0.7))
    faults = {name for name in _ANYWHERE if random.random() < share}
    if paired:
        faults |= {name for name in _IN_A_PAIR if random.random() < 0.55}
    has_loss = random.random() < (0.2 if paired else 0.08)
    return Plan(
        faults=_with_loss(faults, paired) if has_loss else frozenset(faults),
        providers=random.choice(
            (NAMES, NAMES, ("alpha", "gamma"), NAMES[:2], ("alpha",), NAMES[2:])
        ),
        paired=paired,
        shards=1 if paired else random.choice((1, 1, 2)),
        processes=random.choice((1, 1, 2) if paired else (1, 2, 2, 3)),
        merchants=random.randint(1, 3),
        payments=random.randint(3, 10),
        files=random.randint(0, 3),
        payout_runs=random.randint(has_loss, 2),
        blows=random.randint(3, 14),
        seconds=random.choice((2, 5, 8)),
        latency=random.choice((0.001, 0.005, 0.03)),
        cache=random.choice((4, 50_000, 50_000)),
        batch_commands=random.choice((1, 3, 512)),
        max_retries=random.choice((1, 12)),
        calls_per_second=random.choice((8, 1_000, 1_000)),
    )
