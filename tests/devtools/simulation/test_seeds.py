"""The quick, fixed set of runs, and what it must reach."""

import ast
import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from api.cli import build_app, simulate
from devtools.simulation import model
from devtools.simulation.campaign import campaign
from devtools.simulation.node import Node
from devtools.simulation.plan import AT_THE_BANK, FAULTS, Plan
from devtools.simulation.run import Run
from devtools.simulation.tally import PATHS
from domain.ledger.funds import Funds
from reconciliation.importing.line_poster import LinePoster
from tests.devtools.simulation.support import runs

SEEDS = range(70)

_MARKET = {"marketplace": True, "shards": 2, "payments": 4, "seconds": 2}

# What takes several faults at once, so that a few dozen seeds may well miss it.
_AIMED = [
    (
        {"promotion_refused", "promotion_crash"},
        "regions_split promotion promotion_crash",
        {"paired": True},
    ),
    ({"restore", "export_lost", "charge_recalled"}, "restore", {"payout_runs": 1}),
    ({"lossy_promotion", "thawed"}, "lossy_promotion", {"paired": True, "payout_runs": 1}),
    ({"share_voided", "held_for_sellers"}, "restore", _MARKET | {"payout_runs": 1}),
    (
        {"share_chargeback", "share_reversed", "share_refund_released", "dispute_fee"},
        "dispute capture_failed refund_failed",
        _MARKET | {"providers": ("gamma",), "blows": 12},
    ),
    ({"seller_cannot_pay", "reserve_drawn", "reserve_released"}, "", _MARKET),
    (
        {"redirect_paid_late", "redirect_paid_twice", "debit_returned", "debit_credited_early"},
        "crash",
        {"bank_methods": True},
    ),
    (
        {*AT_THE_BANK, "payout_returned"},
        " ".join(AT_THE_BANK),
        {"bank_accounts": True, "payout_runs": 2, "payments": 4, "seconds": 2},
    ),
    (
        {"statement_gap"},
        "bank_delays",
        {"bank_accounts": True, "payout_runs": 4, "payments": 2, "seconds": 10},
    ),
    ({"gap_closed"}, "stream_expired", {"paired": True}),
    ({"capture_failed", "capture_reversed"}, "capture_failed", {"providers": ("gamma",)}),
    ({"refund_failed", "refund_reversed"}, "refund_failed", {}),
    (
        {path for path in PATHS if "retried" in path or path.startswith("retry_")},
        "capture_failed refund_failed webhook_delayed days_pass",
        {"providers": ("gamma",), "payments": 6, "blows": 16, "seconds": 4, "files": 3},
    ),
    (
        {"new_key", "unconfirmed_intent", "provider_misconfigured"},
        "provider_error_500_before provider_error_500_midway provider_misconfigured",
        {},
    ),
    ({"surplus_charge", "surplus_refund", "attempt_abandoned"}, "provider_late", {}),
    (
        {"surplus_charge_reversed"},
        "capture_failed webhook_lost",
        {"providers": ("gamma",), "payments": 6, "blows": 10, "seconds": 2, "files_first": False},
    ),
    ({"dead_letter", "operator_acted"}, "provider_rate_limit", {"max_retries": 1}),
    (
        {"line_before_its_webhook", "line_placed_again", "approved_by_settlement", "line_missed"},
        "dispute webhook_delayed files_overlap",
        {"blows": 14},
    ),
]


def test_the_seeds_keep_every_promise_and_reach_every_fault_and_rare_path():
    report = campaign(SEEDS)
    assert report["violations"] == []
    reached = Counter(report["faults"] | report["paths"])
    for wanted, faults, plan in _AIMED:
        more = runs(faults, **plan)
        while not all(reached[name] for name in wanted) and (played := next(more, None)):
            assert played[1].violations == []
            reached.update(played[1].faults | played[1].paths)
    assert [name for name in (*FAULTS, *PATHS) if not reached[name]] == []


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
def test_a_payment_survives_a_crash_at_every_await_from_its_first_commit_to_its_answer(provider):
    plan = Plan(faults=frozenset(), providers=(provider,), merchants=1, payments=1, seconds=0.05)

    def crashing_after(steps, seed):
        run = Run(seed, plan)

        def light_the_fuse(process):
            if run.site.databases["east"][0].log.position > 2 and not lit:
                lit.append(process)
                stop = partial(run.nemesis.stop, "crash", run.site.by_name[process.name])
                process.after_steps(steps, stop)

        lit, run.scene.on_work = [], light_the_fuse
        return run, run.play()

    def first_answer(run):
        return run.evidence.calls[0].answer.get("status")

    seed = next(n for n in range(50) if first_answer(crashing_after(10**6, n)[0]) == "captured")
    cut_short = 0
    for steps in range(1, 200):
        run, outcome = crashing_after(steps, seed)
        assert (outcome.violations, outcome.faults["crash"]) == ([], 1), steps
        if first_answer(run) == "captured":
            break
        cut_short += 1
    assert 5 < cut_short < 199


def test_a_run_ends_only_after_a_slow_sweep_has_posted_the_lines_that_were_left(monkeypatch):
    post, sweep, swept = LinePoster.submit_to_merchants, Node.sweep_settlement, []

    async def post_only_in_a_sweep(poster, lines, **options):
        return await post(poster, lines, **options) if swept else []

    async def sweep_slowly(node):
        await asyncio.sleep(10)
        swept.append(node)
        await sweep(node)

    monkeypatch.setattr(LinePoster, "submit_to_merchants", post_only_in_a_sweep)
    monkeypatch.setattr(Node, "sweep_settlement", sweep_slowly)
    monkeypatch.setattr(Node, "_keep_sweeping", lambda _: asyncio.Event().wait())
    plan = Plan(faults=frozenset(), providers=("alpha",), payments=4, files=1, payout_runs=0)
    for seed in range(20):
        assert Run(seed, plan).play().violations == []
        if swept:
            break
    assert swept


def test_a_run_waits_for_the_case_of_a_debits_refund_whose_refusal_was_lost():
    assert Run(752931).play().violations == []


def test_a_canceled_payment_whose_only_charge_was_refunded_comes_back_at_the_thaw():
    run = Run(752310)
    assert run.play().violations == []
    assert any(row["topic"] == "attempt.stray_charge_found.v1" for row in run.evidence.log)


def _command(*arguments, hash_seed):
    command = [sys.executable, "-P", "-m", "api.cli", "simulate", *arguments, "--json"]
    changes = {"PYTHONHASHSEED": hash_seed, "COUNTERFOIL_PAYMENTS__MAX_RETRIES": hash_seed}
    ran = subprocess.run(command, env=os.environ | changes, capture_output=True, check=True)
    return json.loads(ran.stdout)


def test_a_seed_gives_the_same_run_in_any_process_whatever_ran_before_it():
    seeds = ["--seed", "1", "--runs", "6"]
    report = _command(*seeds, hash_seed="1")
    assert report == _command(*seeds, "--jobs", "2", hash_seed="2")
    assert (report["runs"], report["violations"]) == (6, [])
    assert campaign(range(1, 2))["digest"] != campaign(range(2, 3))["digest"]


def test_a_violation_names_its_seed_and_promise_exits_with_1_and_can_be_traced(monkeypatch):
    monkeypatch.setattr(Funds, "limit", lambda *_: 10**9)
    monkeypatch.setattr(simulate, "spare_the_collector", lambda: None)
    run = partial(CliRunner().invoke, build_app("simulate"))
    seed = next(seed for seed in range(50) if campaign(range(seed, seed + 1))["violations"])

    plain = run(["simulate", "--seed", str(seed), "--json"])
    report = json.loads(plain.stdout)
    assert plain.exit_code == 1
    assert {(each["seed"], each["promise"]) for each in report["violations"]} == {(seed, "P3")}
    traced = run(["simulate", "--seed", str(seed), "--trace"]).stdout
    assert "payout.requested.v1" in traced
    assert report["digest"][:16] in traced
    assert run(["simulate", "--seed", "1", "--runs", "2", "--trace"]).exit_code == 2


def test_the_model_imports_nothing_but_itself_and_the_standard_library():
    imported = {
        getattr(node, "module", None) or node.names[0].name
        for path in Path(model.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    foreign = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert foreign
    assert all(name.startswith("devtools.simulation.model") for name in foreign)
