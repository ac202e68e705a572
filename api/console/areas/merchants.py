"""Merchants: their balances at any date, keys and payouts."""

from datetime import date
from typing import Any, get_args
from zoneinfo import ZoneInfo

from api.console.areas.payments import find_payments
from api.console.merchant_search import merchants_named
from api.console.request import ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from api.http.downloads import report_slot
from api.http.seller_schemas import revealed, seller_document
from domain.core.ids import HOUSE, is_id, is_merchant_id
from domain.core.money import EXPONENTS, format_money, major_units
from domain.core.refusals import conflict, invalid, not_found
from domain.core.values import to_datetime
from domain.merchants.keys import IssueKey
from domain.merchants.merchant import Merchant, patched
from domain.merchants.payout_schedule import WEEKDAYS, Interval
from domain.operations.consequences import Consequences
from finance.reports.calendar import parse_day
from finance.reports.statements import balances_on
from infra.security.api_keys import new_key
from operations.api_keys import revoke_and_list_issued
from operations.merchants import change_merchant
from projections import ledger, merchants, payout_queries
from projections.paging import PageRequest
from service import finance

area = Area("merchants")

_FEW = 8
# A form may have only so many fields.
_MOST_MINIMUMS = 20
_FOLLOWS = {
    ("payments", False): "Its new payments, and new splits that name it, are refused.",
    ("payments", True): "It can take payments again.",
    ("payouts", False): "Its new payouts are refused, and those not yet exported are held.",
    ("payouts", True): "Its held payouts go out with the next payout batches.",
}


async def _merchant(request: ConsoleRequest) -> Merchant:
    book = request.params["merchant_id"]
    async with request.service.at(book).reads.fresh() as connection:
        found = await merchants.merchant(connection, book) if is_merchant_id(book) else None
    if found is None:
        raise not_found("merchant")
    return await request.service.texts.with_name(found)


@area.page("/merchants")
async def merchants_page(request: ConsoleRequest) -> View:
    text = request.line("q")
    page = await merchants_named(request.service, text, request.page())
    for row in page.rows:
        async with request.service.at(row["id"]).database.pooled() as connection:
            row["balances"] = await ledger.balances(connection, row["id"])
    return View("merchants", {"page": page, "text": text})


@area.page("/merchants/{merchant_id}")
async def merchant_page(request: ConsoleRequest) -> View:
    service, merchant, day = request.service, await _merchant(request), request.line("date")
    book = merchant.id
    async with service.at(book).reads.fresh() as connection:
        context: dict[str, Any] = {
            "balances": await ledger.balances(connection, book),
            "keys": await merchants.keys(connection, book, request.page("keys", _FEW)),
            "payouts": await payout_queries.payouts(
                connection, book, None, request.page("payouts", _FEW)
            ),
        }
    if day:
        async with report_slot(HOUSE), finance.snapshot_of(service) as snapshot:
            context["balances"] = await balances_on(snapshot, book, parse_day(day, "date"))
    payout_service, page = finance.payout_service_of(service), context["payouts"]
    context |= {
        "payouts": page._replace(
            rows=await payout_queries.with_holds(payout_service.connect, page.rows)
        ),
        "merchant": merchant,
        "day": day,
        "beneficiaries": await payout_service.beneficiaries(book),
        "payments": await find_payments(request, PageRequest(_FEW), book=book),
        "names": await request.merchant_names(filter(None, [merchant.parent_id])),
    }
    schedule = merchant.profile.payout_schedule
    minimum = schedule.minimum if schedule else {}
    used = [each.currency for each in context["balances"]]
    used += [each["currency"] for each in context["beneficiaries"]]
    context["minimums"] = {
        code: f"{major_units(minimum[code], code):f}" if code in minimum else ""
        for code in sorted({*minimum, *used})[:_MOST_MINIMUMS]
    }
    context["next_payout"] = schedule and schedule.next_after(_today(request))
    (context["seller"],) = await revealed(service.texts, [seller_document(merchant.profile)])
    return View("merchant", context)


def _today(request: ConsoleRequest) -> date:
    zone = ZoneInfo(request.service.settings.finance.time_zone)
    return to_datetime(request.service.clock()).astimezone(zone).date()


async def _change(
    request: ConsoleRequest, merchant: Merchant, patch: dict[str, Any], *notes: str
) -> Done | Preview:
    if request.is_preview:
        return Preview(Consequences(notes))
    await change_merchant(request.service.bus, request.me.actor, merchant.id, patch)
    return Done.saying("Saved.", Consequences(notes))


@area.action(
    "/merchants/{merchant_id}/suspension",
    "merchant.suspend",
    "Suspend or resume a merchant",
    role="admin",
    audited_fields=("payments", "payouts"),
    previews=True,
)
async def suspend(request: ConsoleRequest) -> Done | Preview:
    merchant, patch, notes = await _merchant(request), {}, []
    for what in ("payments", "payouts"):
        enabled = request.choice(what, ("enabled", "suspended")) == "enabled"
        if enabled != (getattr(merchant.profile, f"{what}_enabled") is not False):
            patch[f"{what}_enabled"] = enabled
            notes.append(_FOLLOWS[what, enabled])
    if not patch:
        raise conflict("nothing_changed", "Choose what to suspend or resume.")
    return await _change(request, merchant, patch, *notes)


@area.action(
    "/merchants/{merchant_id}/schedule",
    "merchant.schedule",
    "Change a payout schedule",
    role="admin",
    audited_fields=("interval", "weekday", "day_of_month"),
    previews=True,
)
async def change_schedule(request: ConsoleRequest) -> Done | Preview:
    merchant, patch = await _merchant(request), {"payout_schedule": _schedule(request)}
    schedule = patched(merchant.profile, patch, request.service.clock()).payout_schedule
    if schedule is None:
        return await _change(request, merchant, patch, "It is paid only when it asks.")
    today = _today(request)
    first = "today" if schedule.latest(today) == today else schedule.next_after(today)
    notes = [f"Its next payout day is {first}."]
    notes += [f"Less than {format_money(x, code)} waits." for code, x in schedule.minimum.items()]
    return await _change(request, merchant, patch, *notes)


def _schedule(request: ConsoleRequest) -> dict[str, Any]:
    interval = request.choice("interval", ("manual", *get_args(Interval)))
    schedule: dict[str, Any] = {"interval": interval}
    if interval == "weekly":
        schedule["weekday"] = request.choice("weekday", WEEKDAYS)
    elif interval == "monthly":
        schedule["day_of_month"] = int(request.choice("day_of_month", [*map(str, range(1, 32))]))
    for code in EXPONENTS if interval != "manual" else ():
        if (field := f"minimum_{code}") in request.form:
            if (least := request.amount(field, code) or 0) < 0:
                raise invalid("invalid_request", f"{field}: must not be negative", field)
            schedule.setdefault("minimum", {})[code] = least or None
    return schedule


@area.action(
    "/merchants/{merchant_id}/keys",
    "key.issue",
    "Issue an API key",
    role="admin",
    audited_fields=("label",),
)
async def issue_key(request: ConsoleRequest) -> View:
    service, merchant = request.service, await _merchant(request)
    key = new_key(service.settings.region.domain, "merchant", merchant.id)
    await service.bus.submit(
        IssueKey(
            actor=request.me.actor,
            book=merchant.id,
            role="merchant",
            digest=key.digest,
            label=request.line("label") or None,
        )
    )
    advice = "Give it to the merchant privately. It cannot be shown again."
    title = f"New API key for {merchant.profile.name}"
    return View("secret", {"title": title, "secret": key.secret, "advice": advice})


@area.action("/keys/{key_id}/revoke", "key.revoke", "Revoke an API key", role="admin")
async def revoke_key(request: ConsoleRequest) -> Done:
    if not is_id(key_id := request.params["key_id"], "key"):
        raise not_found("key")
    service = request.service
    await revoke_and_list_issued(service.bus, service.shards, request.me.actor, key_id)
    return Done("Revoked. The key no longer works.")
