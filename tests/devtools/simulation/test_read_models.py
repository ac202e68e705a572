"""The real read models, built in PostgreSQL from simulated logs, against those in memory."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

from devtools.simulation.model.judgement import judge
from devtools.simulation.plan import AT_THE_BANK
from devtools.simulation.scheduler import START, run_alone
from devtools.simulation.seams import BANK_QUERIES, QUERIES
from devtools.simulation.stores import bank, queries
from devtools.simulation.stores.models import MemoryModels
from domain.bank.entries import BankEntry
from domain.operations.cases import Case
from domain.payments.payment import Payment
from domain.routing.traffic import Priority
from domain.settlement.claims import ClaimedLine
from domain.settlement.files import ImportedFile
from infra.projector.rebuild import rebuild
from orchestration.recovery import TIMERS, WorkQuery
from projections import (
    bank_queries,
    cases,
    ledger,
    payment_queries,
    payout_queries,
    settlement_queries,
)
from projections.paging import PageRequest
from projections.settlement_queries import UnsettledItems
from tests.devtools.simulation.stores import real_stores
from tests.devtools.simulation.support import runs

_FAULTS = "dispute dashboard_refund refund_failed files_overlap line_wrong provider_hang"
_END = 2**62
_IN_ORDER = ("lines_in_state", "case_amounts")
_CASE_COLUMNS = ("id", "position", "opened_at", "is_open", "kind", "subject", "amount", "evidence")


async def _due(connection, queries):
    if hasattr(connection, "models"):
        return connection.models.work.due(queries, _END, ())
    return await payment_queries.due_payments(connection, queries, _END, ())


async def _attempts(connection, provider, refs):
    if hasattr(connection, "models"):
        return [(r, found) for (p, r), found in connection.models.refs.items() if p == provider]
    return (await payment_queries.attempts_by_ref(connection, provider, refs)).items()


async def answers(connection, models, providers, *, real):
    """Each query's answers. What it is asked about comes from `models`, for both alike."""
    said = {}

    async def ask(name, *arguments, on=None, **named):
        owner = UnsettledItems if on else cases if hasattr(cases, name) else settlement_queries
        query = getattr(owner if real else queries, name)
        rows = await query(*([on] if on else []), connection, *arguments, **named)
        rows = list(rows.items() if isinstance(rows, dict) else rows)
        shown = [[r[c] for c in _CASE_COLUMNS] if isinstance(r, dict) else r for r in rows]
        said.setdefault(name, []).extend(shown if name in _IN_ORDER else sorted(shown))
        return rows

    refs = [ref for _, ref in (*models.refs, *models.dispute_refs)]
    payments = [payment.id for payment in models.all(Payment)]
    names = list(dict.fromkeys([*refs, *payments, *models.refs.values(), "unheard-of"]))
    case_ids = [case.id for case in models.all(Case)]
    await ask("providers_knowing", refs[:2])
    await ask("known_lines", ["lin_0", *(line.id for line in models.all(ClaimedLine)[::2])])
    await ask("cases_by_id", case_ids[::2])
    await ask("shard_history")
    await ask("open_among", case_ids)
    await ask("cases_on_evidence", [case.opened.evidence or "" for case in models.all(Case)])
    for file in models.all(ImportedFile)[:2]:
        await ask("importers", file.received.sha256)
    for provider in providers:
        for thorough in (False, True):
            await ask("targets", provider, names, thorough=thorough)
        for state in ("claimed", "case"):
            await ask("lines_in_state", provider, state, after=0, before=_END, most=3)
        await ask("lines_with_cases", provider)
        await ask("batch_parts", provider, 0, [])
        await ask("payments_with_held_lines", provider)
        for batch in sorted(await ask("unreconciled_batches", provider)):
            await ask("case_amounts", provider, batch)
        items, moment = UnsettledItems(provider, payments[:1]), START + 2_000_000
        await ask("older", moment, 99, on=items)
        for currency in ("USD", "EUR", "JPY"):
            await ask("around", currency, moment, 990, on=items)
            await ask("passed_over", currency, (moment, _END), 99, on=items)
        found = await _attempts(connection, provider, refs)
        said.setdefault("attempts_by_ref", []).extend(sorted(found))
    asks = [
        WorkQuery(queue, priority, 2) for queue in (TIMERS, *providers) for priority in Priority
    ]
    return said | {"due_payments": await _due(connection, asks)}


def moments_of(run, wanted):
    """The places in its log where some query that has had no rows so far has some."""
    log, models = run.site.databases["east"][0].log.rows, MemoryModels()
    unfinished = set()
    for row in log:
        (unfinished.discard if row.ends_commit else unfinished.add)(row.book)
        is_news = row.topic.startswith(("line.", "case.")) or row is log[-1]
        if is_news and not unfinished:
            models.project(log[models.position : row.position])
            asking = answers(
                SimpleNamespace(models=models, log=SimpleNamespace(epoch=1)),
                models,
                run.providers.by_name,
                real=False,
            )
            said = run_alone(asking)
            if found := wanted & {name for name, rows in said.items() if rows}:
                wanted -= found
                yield row.position, models, said


async def _rebuilt(stores, lease, rows):
    if rows:
        await lease.append(rows)
    await rebuild(stores.database)
    return stores.database.pooled()


def test_each_query_of_the_workers_and_the_importer_has_the_same_answer(postgres):
    wanted = {"attempts_by_ref", "due_payments", *(n for names in QUERIES.values() for n in names)}

    async def compare(run, position, models, expected):
        async with real_stores(postgres) as stores:
            rows = run.site.databases["east"][0].log.rows[:position]
            async with await _rebuilt(stores, await stores.take(), rows) as connection:
                assert (
                    await answers(connection, models, run.providers.by_name, real=True) == expected
                )

    for run, _ in runs(_FAULTS, blows=8, files=5, seconds=4, providers=("alpha", "gamma")):
        for moment in moments_of(run, wanted):
            asyncio.run(compare(run, *moment))
        if not wanted:
            return
    raise AssertionError(f"No run gave these any rows: {wanted}")


def test_the_model_accepts_what_the_real_read_models_make_of_a_simulated_log(postgres):
    run = next(
        run
        for run, outcome in runs(_FAULTS, blows=14)
        if outcome.faults["dispute"] and any(m.payouts for m in run.evidence.merchants.values())
    )
    page, everything = PageRequest(limit=100), payment_queries.PaymentFilter()

    async def shown(connection, book, merchant):
        payments = await payment_queries.payments(connection, book, everything, page)
        paid_out = await payout_queries.payouts(connection, book, None, page)
        return merchant._replace(
            payments=[row["document"] for row in reversed(payments.rows)],
            balances=[balance._asdict() for balance in await ledger.balances(connection, book)],
            payouts=[
                payout_queries.payout_document(row | {"held_for": None})
                for row in paid_out.rows[::-1]
            ],
        )

    async def rebuilt():
        async with real_stores(postgres) as stores:
            rows = run.site.databases["east"][0].log.rows
            async with await _rebuilt(stores, await stores.take(), rows) as connection:
                merchants = run.evidence.merchants.items()
                return {book: await shown(connection, book, each) for book, each in merchants}

    assert judge(replace(run.evidence, rebuilt=asyncio.run(rebuilt()))) == []


async def bank_answers(owner, connection, models):
    cut_overs = {("bank:usd", "USD"): _END}
    entries = [entry.id.partition("-")[0] for entry in models.all(BankEntry)]
    asked = [
        *(("links", account) for account in ("usd", "eur", "jpy")),
        ("cash_accounts",),
        ("open_items", cut_overs, "UTC"),
        ("earlier_totals", cut_overs),
        ("unreceived_batches", "UTC"),
        ("changed_batches",),
        ("overturned_payouts",),
        ("unpaid_batches",),
        ("sent_batches", [1, 2]),
        ("owners", entries[::2]),
        ("open_cases", "statement_gap", "unmatched_bank_entry"),
    ]
    said = {name: [] for name, *_ in asked}
    for name, *arguments in asked:
        rows = await getattr(owner, name)(connection, *arguments)
        said[name] += sorted(rows.items()) if isinstance(rows, dict) else rows
    waiting = await owner.waiting_entries(connection, "case", after=0, most=9)
    return said | {"waiting_entries": waiting}


def test_each_query_of_the_banks_importer_has_the_same_answer(postgres):
    # These three have rows only after a notification, a correction or a changed report.
    wanted = set(BANK_QUERIES) - {"explanations", "overturned_payouts", "changed_batches"}

    async def compare(rows, models, expected):
        async with (
            real_stores(postgres) as stores,
            await _rebuilt(stores, await stores.take(), rows) as connection,
        ):
            assert await bank_answers(bank_queries, connection, models) == expected

    plan = {"bank_accounts": True, "payout_runs": 2, "payments": 5, "seconds": 2}
    for run, _ in runs(" ".join(AT_THE_BANK), **plan):
        log, models = run.site.databases["east"][0].log.rows, MemoryModels()
        # A statement's receipt is a commit of its own.
        for row in (each for each in log if each.topic == "bank_statement.received.v1"):
            models.project(log[models.position : row.position])
            said = run_alone(bank_answers(bank, SimpleNamespace(models=models), models))
            if found := wanted & {name for name, rows in said.items() if rows}:
                wanted -= found
                asyncio.run(compare(log[: row.position], models, said))
        if not wanted:
            return
    raise AssertionError(f"No run gave these any rows: {wanted}")
