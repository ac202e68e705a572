"""A shop with one product, whose checkout takes a card, a bank redirect or a SEPA debit.

    CHECKOUT_API_KEY=<a merchant's key> python examples/checkout/shop.py --api http://127.0.0.1:8000

It keeps no state: an order's id finds its payments, and with their count makes the idempotency key.
The card comes from a list of test cards. A real shop gets one from its provider's card form.
"""

import argparse
import json
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from html import escape
from typing import Any

from aiohttp import ClientError, ClientSession, web

PRICE = {"amount": 8400, "currency": "EUR"}
PROVIDERS = ("alpha", "beta", "gamma")
CARDS = ("pm_card_threeDSecure2Required", "pm_card_visa", "pm_card_chargeDeclined")
WALLETS = ("apple_pay", "google_pay")
DEBIT = {"account_holder": "Ada Lovelace", "iban": "AT61 1904 3002 3457 3201"}
MANDATE = (
    "By paying with SEPA Direct Debit, you authorise the Teapot Shop and its payment provider to "
    "instruct your bank to debit your account, and your bank to follow that instruction. You can "
    "claim a refund from your bank, under its terms, within eight weeks of the debit."
)
ORDER = "{order:[0-9a-f]{32}}"
SHOPPER = {
    "email": "ada@example.com",
    "billing_street": "Damrak",
    "billing_house_number": "1",
    "billing_postal_code": "1012 LG",
    "billing_city": "Amsterdam",
    "billing_country": "NL",
}
DESCRIBE_BROWSER = """<script>
document.forms[0].browser.value = JSON.stringify({
  color_depth: screen.colorDepth, java_enabled: false, language: navigator.language,
  screen_height: screen.height, screen_width: screen.width, user_agent: navigator.userAgent,
  time_zone_offset: new Date().getTimezoneOffset(),
});
</script>"""

API = web.AppKey("api", ClientSession)
OWN_URL = web.AppKey("own_url", str)
routes = web.RouteTableDef()


@routes.get("/")
async def basket(request: web.Request) -> web.Response:
    # The order's id is in the form, so a double click or a reload pays once.
    return page("One teapot, 84.00 EUR", await payment_form(request, secrets.token_hex(16)))


async def payment_form(request: web.Request, order: str) -> str:
    offered = (await call(request, "GET", "/v1/payment_methods", params=PRICE))["data"]
    # A wallet needs its own JavaScript, which this page does not load.
    methods = "".join(
        f'<option value="{escape(each["type"])}">{escape(each["name"])}</option>'
        for each in offered
        if each["type"] not in WALLETS
    )
    return (
        f'<form method="post" action="/orders/{order}">'
        f'<label>Method <select name="method">{methods}</select></label> '
        f"{menu('provider', PROVIDERS)} {menu('card', CARDS)} {inputs(SHOPPER)}"
        f"<fieldset><legend>For a debit</legend>{inputs(DEBIT)}<p>{MANDATE}</p></fieldset>"
        f'<p><input type="hidden" name="browser"><button>Pay</button></form>{DESCRIBE_BROWSER}'
    )


@routes.post(f"/orders/{ORDER}")
async def pay(request: web.Request) -> web.Response:
    order = request.match_info["order"]
    form = {name: str(value) for name, value in (await request.post()).items()}
    choice = {name: form.get(name, "") for name in ("method", "provider", "card")}
    payments = await payments_of(request)
    last = payments[0] if payments else None
    if last and last["status"] == "requires_action" and last["metadata"] != choice:
        # The shopper has gone back from the bank's page. An order admits one open payment.
        last = await call(request, "POST", f"/v1/payments/{last['id']}/cancel")
    if last is None or last["status"] in ("failed", "canceled"):
        number = len(payments)
        body = {
            **PRICE,
            "order_id": order,
            "payment_method": payment_method(request, form),
            "metadata": choice,
            "return_url": f"{request.app[OWN_URL]}/orders/{order}/return/{number}",
            "shopper": shopper(request, form),
        }
        key = {"Idempotency-Key": f"{order}-{number}"}
        await call(request, "POST", "/v1/payments", json=body, headers=key)
    raise web.HTTPSeeOther(f"/orders/{order}")


def payment_method(request: web.Request, form: dict[str, str]) -> dict[str, Any]:
    kind, provider = form.get("method", "card"), form.get("provider", "")
    if kind == "card":
        return {"provider_tokens": {provider: form.get("card", "")}}
    method: dict[str, Any] = {"type": kind, "providers": [provider]}
    if kind == "sepa_debit":
        mandate = {"ip_address": request.remote, "user_agent": request.headers.get("User-Agent")}
        return method | {name: form.get(name) for name in DEBIT} | {"mandate": mandate}
    # The shopper's bank is in the method's own country, wherever the bill goes.
    return method | {"country": {"ideal": "NL", "bancontact": "BE"}.get(kind)}


def shopper(request: web.Request, form: dict[str, str]) -> dict[str, Any]:
    """What 3-D Secure needs at Adyen. A debit needs the email address."""
    details: dict[str, Any] = {name: form[name] for name in SHOPPER if form.get(name)}
    with suppress(ValueError, TypeError):
        accepts = {"accept_header": request.headers.get("Accept", "*/*")}
        details["browser_info"] = json.loads(form.get("browser", "")) | accepts
    return details | {"ip_address": request.remote}


@routes.route("*", f"/orders/{ORDER}/return/{{number:[0-9]{{1,4}}}}")
async def back_from_the_bank(request: web.Request) -> web.Response:
    """What the browser brings proves nothing. Counterfoil asks the provider what it means."""
    payment = await payment_of(request, int(request.match_info["number"]))
    details = {**request.query, **{name: str(v) for name, v in (await request.post()).items()}}
    await call(request, "POST", f"/v1/payments/{payment['id']}/complete", json={"details": details})
    raise web.HTTPSeeOther(f"/orders/{request.match_info['order']}")


@routes.get(f"/orders/{ORDER}")
async def progress(request: web.Request) -> web.Response:
    payment = await payment_of(request)
    match payment["status"], payment["next_action"]:
        case "captured", _:
            return page("Paid", f"<p>Thank you. Your receipt is {escape(payment['id'])}.</p>")
        case "failed" | "canceled", _:
            again = await payment_form(request, request.match_info["order"])
            refund = "If your bank still sends the money, you will get it back."
            return page("Not paid", f"<p>You were not charged. {refund} Try again.</p>{again}")
        case "requires_action", {"type": "redirect", "method": "GET", "url": url}:
            raise web.HTTPSeeOther(url)
        case "requires_action", {"type": "redirect", "url": url}:
            fields = "".join(
                f'<input type="hidden" name="{escape(name)}" value="{escape(value)}">'
                for name, value in payment["next_action"].get("data", {}).items()
            )
            form = f'<form method="post" action="{escape(url)}">{fields}<button>Go</button></form>'
            return page("Confirm with your bank", form)
        case "requires_action", _:
            return page("Not paid", "<p>This card needs the provider's own JavaScript.</p>")
    # It may yet be charged, so never offer to pay again here.
    note = escape(payment["shopper_message"] or "")
    waiting = page("Confirming your payment", f"<p>{note} This page will update by itself.</p>")
    waiting.headers["Refresh"] = "1"
    return waiting


async def payments_of(request: web.Request) -> Any:
    """The order's payments, newest first."""
    query = {"order_id": request.match_info["order"], "limit": 100}
    return (await call(request, "GET", "/v1/payments", params=query))["data"]


async def payment_of(request: web.Request, number: int = -1) -> Any:
    try:
        return (await payments_of(request))[::-1][number]
    except IndexError:
        raise web.HTTPNotFound(text="There is no such order.") from None


async def call(request: web.Request, method: str, path: str, **options: Any) -> Any:
    try:
        async with request.app[API].request(method, path, **options) as response:
            answer = await response.json()
    except (ClientError, TimeoutError):
        raise web.HTTPBadGateway(text="No answer came. Reload: you cannot pay twice.") from None
    if not response.ok:
        raise web.HTTPBadGateway(text=answer["detail"])
    return answer


def inputs(values: dict[str, str]) -> str:
    return "".join(
        f"<p><label>{'IBAN' if name == 'iban' else name.replace('_', ' ').capitalize()} "
        f'<input name="{name}" value="{value}" size="34"></label>'
        for name, value in values.items()
    )


def menu(name: str, options: tuple[str, ...]) -> str:
    items = "".join(f"<option>{option}</option>" for option in options)
    return f'<label>{name.title()} <select name="{name}">{items}</select></label>'


def page(title: str, body: str) -> web.Response:
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
    return web.Response(text=f"{head}<h1>{title}</h1>{body}</html>", content_type="text/html")


def main() -> None:
    parser = argparse.ArgumentParser(description="An example checkout, on loopback.")
    parser.add_argument("--api", default="http://127.0.0.1:8000", help="Counterfoil's address")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one")
    options = parser.parse_args()
    key = os.environ.get("CHECKOUT_API_KEY")
    if not key:
        parser.error("set CHECKOUT_API_KEY to a merchant's API key")

    async def api_client(app: web.Application) -> AsyncIterator[None]:
        async with ClientSession(options.api, headers={"Authorization": f"Bearer {key}"}) as api:
            app[API] = api
            yield

    listener = socket.create_server(("127.0.0.1", options.port))
    app = web.Application()
    app[OWN_URL] = f"http://127.0.0.1:{listener.getsockname()[1]}"
    app.cleanup_ctx.append(api_client)
    app.add_routes(routes)
    print(app[OWN_URL], flush=True)
    web.run_app(app, sock=listener, print=None)


if __name__ == "__main__":
    main()
