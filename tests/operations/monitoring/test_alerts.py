"""Each alert has a case that fires it and one that does not, run by Prometheus's own tool."""

import json
import os
import shutil
import subprocess

import pytest

from tests.operations.monitoring.support import ALERTS, FILES, GROUPS, MONITORING, ROOT

PROMTOOL = shutil.which("promtool") or shutil.which(ROOT / ".tools/bin/promtool")
needs_promtool = pytest.mark.skipif(
    not PROMTOOL and os.environ.get("COUNTERFOIL_TEST_PROMTOOL") != "1", reason="needs promtool"
)

MINUTES = 70


def series(name, values, instance="a", region="first", **labels):
    labels |= {"job": "counterfoil", "domain": "CASE", "region": region, "instance": instance}
    name = name if name == "up" else f"counterfoil_{name}"
    pairs = ",".join(f'{label}="{value}"' for label, value in labels.items())
    return [{"series": f"{name}{{{pairs}}}", "values": values}]


def gauge(name, value, **labels):
    return series(name, f"{value}+0x{MINUTES}", **labels)


def counter(name, per_minute, **labels):
    return series(name, f"0+{per_minute}x{MINUTES}", **labels)


def histogram(name, bound, within, of, **labels):
    within = counter(f"{name}_seconds_bucket", within, le=bound, **labels)
    return within + counter(f"{name}_seconds_count", of, **labels)


def acknowledged(within, of, **labels):
    return histogram("webhook_ack", "0.5", within, of, result="acknowledged", **labels)


def processed(within, of, result="done"):
    return histogram("webhook_processing", "60.0", within, of, result=result)


def own(within, of, route="/v1/payments"):
    return histogram("http_own", "0.2", within, of, route=route)


def paired(is_home, mode="protected", **place):
    return gauge("region_is_home", is_home, **place) + gauge("region_mode", 1, mode=mode, **place)


def resolved(quickly):
    counts = {"900.0": quickly, "3600.0": 10, "+Inf": 10}
    name = "unknown_resolution_seconds_bucket"
    return [each for le, n in counts.items() for each in counter(name, n, le=le, shard=0)]


def above(name, bad, good, **labels):
    """Two processes show the same figure, which must not be added up."""
    return [
        [gauge(name, value, **labels) + gauge(name, value, instance="b", **labels)]
        for value in (bad, good)
    ]


def at_the_home(name, bad, good, **labels):
    firing, quiet = above(name, bad, good, **labels)
    return [*firing, firing[0] + paired(1)], [*quiet, gauge(name, bad, **labels) + paired(0)]


def requests(**by_status):
    name, route = "http_requests_total", "/v1/payments"
    return [e for s, n in by_status.items() for e in counter(name, n, route=route, status=s[1:])]


SECOND = {"instance": "b", "region": "second"}
PAYING = counter("provider_calls_total", 1, kind="send", outcome="approved")
NOT_PAYING = counter("provider_calls_total", 0, kind="send", outcome="approved")
EXPECTED, SILENCE = gauge("webhooks_expected", 1), acknowledged(0, 0)
ONE_SLOW_AT_NIGHT = [
    *series("webhook_ack_seconds_count", "0+0x65 1+0x5", result="acknowledged"),
    *counter("webhook_ack_seconds_bucket", 0, result="acknowledged", le="0.5"),
]
SLOW_BUT_OVER = [
    *counter("webhook_ack_seconds_count", 1000, result="acknowledged"),
    *series("webhook_ack_seconds_bucket", "0+0x20 1000+1000x50", result="acknowledged", le="0.5"),
]
UNCHECKED = gauge("self_check_lag_events", 9, shard=0)

# The inputs that fire it, and those that do not.
CASES = {
    "WebhooksAcknowledgedSlowly": (
        [
            acknowledged(980, 1000),
            acknowledged(993, 1000),
            acknowledged(980, 980) + counter("webhook_ack_seconds_count", 20, result="failed"),
        ],
        [
            acknowledged(998, 1000),
            acknowledged(9, 9) + counter("webhook_ack_seconds_count", 900, result="refused"),
            ONE_SLOW_AT_NIGHT,
            SLOW_BUT_OVER,
        ],
    ),
    "WebhooksProcessedSlowly": (
        [processed(80, 100), processed(80, 80) + processed(20, 20, "dead")],
        [processed(98, 100)],
    ),
    "OwnLatencyHigh": (
        [own(60, 100), own(88, 100)],
        [own(94, 100), own(99, 100) + own(0, 100, "/v1/reports/journal")],
    ),
    "ObjectiveAtRisk": ([acknowledged(998, 1000), own(94, 100)], [own(96, 100)]),
    "ProcessDown": ([gauge("up", 0)], [gauge("up", 1)]),
    "ShardDown": ([gauge("shard_up", 0)], [gauge("shard_up", 1)]),
    "DiskFull": ([counter("disk_full_total", 1)], [gauge("disk_full_total", 7)]),
    "DiskFilling": ([gauge("disk_free_bytes", 10**9)], [gauge("disk_free_bytes", 10**10)]),
    "NoWriter": (
        [gauge("shard_lease_held", 0) + gauge("shard_lease_held", 0, instance="b")],
        [
            gauge("shard_lease_held", 0) + gauge("shard_lease_held", 1, instance="b"),
            gauge("shard_lease_held", 0) + paired(0),
        ],
    ),
    "WriterOverloaded": ([gauge("writer_backlog", 5000)], [gauge("writer_backlog", 500)]),
    "RequestsFailing": ([requests(_201=95, _503=5)], [requests(_201=950, _422=500, _500=1)]),
    "WorkerCrashing": (
        [counter("worker_restarts_total", 1)],
        [series("worker_restarts_total", "0+0x65 1+0x5")],
    ),
    "ProjectionsBehind": above("projection_lag_seconds", 20, 4),
    "LogLinesDropped": (
        [counter("log_lines_dropped_total", 1)],
        [gauge("log_lines_dropped_total", 7)],
    ),
    "BreakerOpen": (
        [
            gauge("breaker_state", 0, state="closed")
            + gauge("breaker_state", 1, state="closed", instance="b")
        ],
        [gauge("breaker_state", 1, state="closed") + gauge("breaker_state", 0, state="open")],
    ),
    "ProviderRefusingCalls": (
        [gauge("provider_alert", 1, kind="refusing_calls")],
        [gauge("provider_alert", 1, kind="slow")],
    ),
    "ProviderMisconfigured": (
        [gauge("provider_alert", 1, kind="misconfigured")],
        [gauge("provider_alert", 1, kind="slow")],
    ),
    "ProviderDegraded": (
        [gauge("provider_alert", 1, kind=kind) for kind in ("slow", "approvals_falling")],
        [gauge("provider_alert", 1, kind="breaker_open")],
    ),
    "UnknownsPilingUp": at_the_home("unfinished_attempts", 51, 40, status="unknown"),
    "UnknownUnresolved": at_the_home("unfinished_attempt_age_seconds", 4e3, 3e3, status="unknown"),
    "UnknownsResolvedSlowly": ([resolved(5)], [resolved(10), resolved(5) + paired(0)]),
    "QueueDeep": at_the_home("queue_depth", 11_000, 9_000),
    "QueueStalled": at_the_home("queue_age_seconds", 1000, 800),
    "DeadLetters": at_the_home("dead_letters", 1, 0),
    "DuplicateRefunds": (
        [series("duplicate_refunds_total", "0+0x60 1+0x10", shard=0)],
        [
            gauge("duplicate_refunds_total", 7, shard=0),
            # A shard comes back from an outage, and a process starts.
            series("duplicate_refunds_total", "7+0x30 stale _x20 7+0x20", shard=0),
            series("duplicate_refunds_total", "_x60 7+0x10", shard=0),
        ],
    ),
    "FraudBacklogOld": above("fraud_backlog_age_seconds", 2000, 1000),
    "DisputesDue": at_the_home("disputes_due", 1, 0),
    "FraudReviewsWaiting": at_the_home("fraud_review_age_seconds", 90_000, 80_000),
    "WebhooksStopped": (
        [PAYING + EXPECTED + SILENCE],
        [
            NOT_PAYING + EXPECTED + SILENCE,
            PAYING + EXPECTED + SILENCE + acknowledged(1, 1, instance="b"),
            PAYING + gauge("webhooks_expected", 0) + SILENCE,
        ],
    ),
    "WebhookSignaturesFailing": (
        [counter("webhook_ack_seconds_count", 2, result="refused")],
        [counter("webhook_ack_seconds_count", 0.5, result="refused") + acknowledged(99, 99)],
    ),
    "InboxBehind": at_the_home("inbox_lag_seconds", 90, 40),
    "WebhooksPaused": above("webhooks_unfinished_age_seconds", 90_000, 80_000, state="paused"),
    "FundsShortfall": at_the_home("funds_shortfall", 0.01, 0, currency="EUR"),
    "BooksDamaged": (
        [
            gauge("self_check_problems", 1) + gauge("audit_problems", 0),
            gauge("self_check_problems", 0) + gauge("audit_problems", 1),
        ],
        [gauge("self_check_problems", 0) + gauge("audit_problems", 0)],
    ),
    "SelfCheckStalled": (
        [UNCHECKED + counter("self_check_busy_seconds_total", 0, shard=0)],
        [UNCHECKED + counter("self_check_busy_seconds_total", 1, shard=0)],
    ),
    "TransfersOverdue": at_the_home("transfer_age_seconds", 400, 200),
    "ShopperChargedTwice": at_the_home("open_cases", 1, 0, kind="undo_failed"),
    "CasesAging": at_the_home("open_case_age_seconds", 700_000, 500_000),
    "FetchFailing": at_the_home("automatic_work_wait_seconds", 8e3, 7e3, work="fetch"),
    "CloseOverdue": at_the_home("automatic_work_wait_seconds", 5e5, 4e5, work="close"),
    "PayoutFilesNotWritten": at_the_home(
        "automatic_work_wait_seconds", 1000, 800, work="payout_files"
    ),
    "BankDetailsFlagged": at_the_home("flagged_payouts", 1, 0),
    "FrozenAfterLoss": at_the_home("frozen", 1, 0),
    "NoHome": (
        [paired(0) + paired(0, **SECOND), paired(0, **SECOND)],
        [paired(1) + paired(0, **SECOND), paired(0, "alone")],
    ),
    "RegionExposed": (
        [gauge("region_exposed", 1) + paired(1)],
        [gauge("region_exposed", 0) + paired(1), gauge("region_exposed", 1) + paired(1, "async")],
    ),
    "StandbyBehind": above("region_lag_seconds", 60, 20),
    "StandbyDiffers": above("region_differing_hours", 1, 0),
    "StreamBehind": above("relay_lag_seconds", 90, 40),
}


def promtool(*words):
    done = subprocess.run([PROMTOOL, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def expect(selector, count):
    query = f'count(ALERTS{{{selector}, alertstate="firing"}})'
    samples = [{"labels": "{}", "value": count}] if count else []
    return {"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": samples}


def test_every_alert_has_both_kinds_of_case():
    assert CASES.keys() == ALERTS.keys()
    assert all(firing and quiet for firing, quiet in CASES.values())


@needs_promtool
def test_the_rules_and_the_sample_configuration_are_valid(tmp_path):
    promtool("check", "rules", "--lint-fatal", *(MONITORING / name for name in FILES))
    copy = shutil.copytree(MONITORING, tmp_path / "monitoring")
    (copy / "metrics-key").write_text("key")
    promtool("check", "config", copy / "prometheus.yml")


@needs_promtool
def test_each_alert_fires_once_when_it_should_and_not_otherwise(tmp_path):
    """Each case is a residency domain of its own, so none may hide or raise another's alert."""
    inputs, expected = [], []
    for alert, (loud, quiet) in CASES.items():
        for number, case in enumerate(loud + quiet):
            domain = f"{alert}-{number}"
            inputs += [each | {"series": each["series"].replace("CASE", domain)} for each in case]
            expected.append(
                expect(f'alertname="{alert}", domain="{domain}"', int(number < len(loud)))
            )
    tests = [
        {"interval": "1m", "input_series": inputs, "promql_expr_test": expected},
        {"interval": "1m", "promql_expr_test": [expect('alertname="ProcessDown"', 1)]},
    ]
    files = [str(MONITORING / name) for name in FILES]
    order = [group["name"] for group in GROUPS]
    cases = tmp_path / "cases.json"
    cases.write_text(json.dumps({"rule_files": files, "group_eval_order": order, "tests": tests}))
    promtool("test", "rules", cases)
