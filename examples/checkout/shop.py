"""A shop with one product, whose checkout completes a 3-D Secure challenge.

    CHECKOUT_API_KEY=<a merchant's key> python examples/checkout/shop.py --api http://127.0.0.1:8000

It keeps no state: an order's id is its idempotency key, and finds its payment again. The card
comes from a list of the sandbox's tokens. A real shop gets one from its provider's card form.
"""

import argparse
import os
import secrets
import socket
from collections.abc import AsyncIterator
from html import escape
from typing import Any

from aiohttp import ClientError, ClientSession, web

PRICE = {"amount": 8400, "currency": "EUR"}
PROVIDERS = ("alpha", "beta", "gamma")
CARDS = ("pm_card_threeDSecure2Required", "pm_card_visa", "pm_card_chargeDeclined")
ORDER = "{order:[0-9a-f]{32}}"

API = web.AppKey("api", ClientSession)
OWN_URL = web.AppKey("own_url", str)
routes = web.RouteTableDef()


@routes.get("/")
async def basket(request: web.Request) -> web.Response:
    # The order's id is in the form, so a double click or a reload pays once.
    return page(
        "One teapot, 84.00 EUR",
        f'<form method="post" action="/orders/{secrets.token_hex(16)}">'
        f"{menu('provider', PROVIDERS)} {menu('card', CARDS)} <button>Pay</button></form>",
    )


@routes.post(f"/orders/{ORDER}")
async def pay(request: web.Request) -> web.Response:
    order, form = request.match_info["order"], await request.post()
    body = {
        **PRICE,
        "order_id": order,
        "payment_method": {"provider_tokens": {str(form.get("provider")): str(form.get("card"))}},
        "return_url": f"{request.app[OWN_URL]}/orders/{order}/return",
    }
    await call(request, "POST", "/v1/payments", json=body, headers={"Idempotency-Key": order})
    raise web.HTTPSeeOther(f"/orders/{order}")


@routes.route("*", f"/orders/{ORDER}/return")
async def back_from_the_bank(request: web.Request) -> web.Response:
    """What the browser brings proves nothing. Counterfoil asks the provider what it means."""
    payment = await payment_of(request)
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
            return page("Not paid", '<p>You were not charged. <a href="/">Try again</a>.</p>')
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
    waiting = page("Confirming your payment", "<p>This page will update by itself.</p>")
    waiting.headers["Refresh"] = "1"
    return waiting


async def payment_of(request: web.Request) -> Any:
    query = {"order_id": request.match_info["order"]}
    found = (await call(request, "GET", "/v1/payments", params=query))["data"]
    if not found:
        raise web.HTTPNotFound(text="There is no such order.")
    return found[0]


async def call(request: web.Request, method: str, path: str, **options: Any) -> Any:
    try:
        async with request.app[API].request(method, path, **options) as response:
            answer = await response.json()
    except (ClientError, TimeoutError):
        raise web.HTTPBadGateway(text="No answer came. Reload: you cannot pay twice.") from None
    if not response.ok:
        raise web.HTTPBadGateway(text=answer["detail"])
    return answer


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
