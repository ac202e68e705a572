"""A merchant's reserves and debts, and the terms that give rise to them."""

import secrets
from typing import Any

from api.console.areas.journal import currency_of, entry_request, outcome_of
from api.console.request import ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from api.http.terms_schemas import ReserveTerms
from domain.core.ids import book_of, derive_id, is_id, is_merchant_id
from domain.core.money import format_money
from domain.core.refusals import invalid, not_found
from domain.ledger.funds import Funds
from domain.merchants.merchant import Merchant
from domain.merchants.pricing import MAX_RESERVE_DAYS
from domain.operations.consequences import Consequences
from domain.reserves.commands import RELEASE, HoldReserve, ReleaseReserve, ReserveReply
from domain.reserves.reserve import RESERVE
from finance.manual_entries import check_description
from operations.merchants import change_merchant
from projections import ledger, merchants, reserves
from service.finance import manual_entries_of

area = Area("merchants")


async def _merchant(request: ConsoleRequest, book: str) -> Merchant:
    reads = request.service.at(book).reads
    if is_merchant_id(book) and (found := await reads.query(merchants.merchant, book)):
        return await request.service.texts.with_name(found)
    raise not_found("merchant")


def _amount(request: ConsoleRequest, currency: str) -> int:
    if (amount := request.amount("amount", currency) or 0) <= 0:
        raise invalid("invalid_request", "amount: must be above zero", "amount")
    return amount


def _outcome(request: ConsoleRequest, headline: str, reply: ReserveReply) -> Done | Preview:
    if request.is_preview:
        return Preview(reply.follows)
    return Done.saying(f"{headline} Balance: {reply.follows.merchant_balances()}.", reply.follows)


@area.page("/reserves/{merchant_id}")
async def reserves_page(request: ConsoleRequest) -> View:
    service, merchant = request.service, await _merchant(request, request.params["merchant_id"])
    book, context = merchant.id, dict[str, Any]()
    async with service.at(book).reads.fresh() as connection:
        balances = await ledger.balances(connection, book)
        for kind in ("fixed", "rolling"):
            page = await reserves.reserves(
                connection, book, request.page(kind), status="held", kind=kind
            )
            context[kind] = page._replace(rows=list(map(reserves.reserve_document, page.rows)))
    context |= {
        "fixed": context["fixed"]._replace(rows=await service.texts.reveal(context["fixed"].rows)),
        "merchant": merchant,
        "balances": balances,
        "debts": {x.currency: Funds(x.pending, x.available, held=x.held).debt for x in balances},
        "write_offs": await manual_entries_of(service).page(request.page("write_offs"), book=book),
    }
    return View("reserves", context)


@area.action(
    "/reserves/{merchant_id}/hold",
    "reserve.hold",
    "Hold a fixed reserve",
    role="finance",
    audited_fields=("amount", "currency"),
    previews=True,
)
async def hold(request: ConsoleRequest) -> Done | Preview:
    service, merchant = request.service, await _merchant(request, request.params["merchant_id"])
    currency, text = currency_of(request), request.line("description") or None
    amount, reserve_id = _amount(request, currency), derive_id(RESERVE, merchant.id, _new_key())
    check_description(text)
    command = HoldReserve(
        actor=request.me.actor,
        reserve_id=reserve_id,
        amount=amount,
        currency=currency,
        description=await service.texts.seal(
            reserve_id, None if request.is_preview else text, "description"
        ),
        dry_run=request.is_preview,
    )
    return _outcome(request, "Held.", await service.bus.submit(command))


@area.action(
    "/reserves/{reserve_id}/release",
    "reserve.release",
    "Release a reserve",
    role="finance",
    audited_fields=("amount", "currency"),
    previews=True,
)
async def release(request: ConsoleRequest) -> Done | Preview:
    if not is_id(reserve_id := request.params["reserve_id"], RESERVE):
        raise not_found("reserve")
    book = (await _merchant(request, book_of(reserve_id))).id
    command = ReleaseReserve(
        actor=request.me.actor,
        reserve_id=reserve_id,
        release_id=derive_id(RELEASE, book, _new_key()),
        amount=_amount(request, currency_of(request)) if request.line("amount") else None,
        dry_run=request.is_preview,
    )
    return _outcome(request, "Released.", await request.service.bus.submit(command))


@area.action(
    "/reserves/{merchant_id}/write-off",
    "debt.write_off",
    "Write off a debt",
    role="finance",
    audited_fields=("amount", "currency"),
    previews=True,
)
async def write_off(request: ConsoleRequest) -> Done | Preview:
    merchant = await _merchant(request, request.params["merchant_id"])
    currency, entries = currency_of(request), manual_entries_of(request.service)
    amount = _amount(request, currency)
    result = await entries.write_off(entry_request(request), merchant.id, currency, amount)
    return outcome_of(request, result)


@area.action(
    "/merchants/{merchant_id}/rolling-reserve",
    "merchant.rolling_reserve",
    "Change a rolling reserve",
    role="admin",
    audited_fields=("percent", "days"),
    previews=True,
)
async def change_rolling_reserve(request: ConsoleRequest) -> Done | Preview:
    merchant = await _merchant(request, request.params["merchant_id"])
    try:
        days = request.line("days")
        terms = ReserveTerms(percent=request.line("percent"), days=int(days)).stored()
    except ValueError:
        detail = f"Give a percentage from 0 to 100, and from 1 to {MAX_RESERVE_DAYS} days."
        raise invalid("invalid_request", detail, "percent") from None
    note = f"{terms.percent}% of each new payment is held for {terms.days} days once it settles."
    if not terms.rate_ppm:
        note = "Nothing is held from new payments."
    patch = {"reserve": terms.model_dump() if terms.rate_ppm else None}
    return await _change_terms(request, merchant, patch, note)


@area.action(
    "/merchants/{merchant_id}/refund-and-dispute-fees",
    "merchant.refund_and_dispute_fees",
    "Change refund and dispute fees",
    role="admin",
    audited_fields=("on_refund", "dispute_fee", "currency"),
    previews=True,
)
async def change_fees(request: ConsoleRequest) -> Done | Preview:
    merchant = await _merchant(request, request.params["merchant_id"])
    keeps = request.choice("on_refund", ("return", "keep")) == "keep"
    pricing: dict[str, Any] = {"keep_fee_on_refund": keeps or None}
    notes = [f"A refund gives back {'none' if keeps else 'its share'} of the payment's fee."]
    if request.line("dispute_fee"):
        currency = currency_of(request)
        if (fee := request.amount("dispute_fee", currency) or 0) < 0:
            raise invalid("invalid_request", "dispute_fee: must not be negative", "dispute_fee")
        pricing["dispute_fee"] = {currency: fee}
        notes.append(f"A dispute in {currency} costs the merchant {format_money(fee, currency)}.")
    return await _change_terms(request, merchant, {"pricing": pricing}, *notes)


async def _change_terms(
    request: ConsoleRequest, merchant: Merchant, patch: dict[str, Any], *notes: str
) -> Done | Preview:
    follows = Consequences((*notes, "Earlier payments keep the terms that they were made on."))
    if request.is_preview:
        return Preview(follows)
    await change_merchant(request.service.bus, request.me.actor, merchant.id, patch)
    return Done.saying("Changed.", follows)


def _new_key() -> str:
    return secrets.token_hex(16)
