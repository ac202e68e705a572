"""The bank's page for 3-D Secure, iDEAL and Bancontact: GET shows it, and a POST decides it."""

from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from urllib.parse import parse_qs, quote, urlencode

from devtools.sandbox.wire import Request, Response
from devtools.sandbox.world import World

PATH = "/challenge/"
_FORM = """<form method="post">
<button name="outcome" value="approve">Approve</button>
<button name="outcome" value="fail">Fail</button>
</form>"""


@dataclass(slots=True)
class Challenge:
    """A pending challenge.

    `finish` takes whether the shopper passed, and returns the parameters for the return URL.
    """

    amount: str
    return_url: str | None
    finish: Callable[[bool], dict[str, str]]
    result: dict[str, str] | None = None
    sends_money: bool = False
    """It is a bank redirect, which the shopper can still pay after a failure, or pay again."""
    is_paid: bool = False


class Challenges:
    def __init__(self, world: World, origin: str) -> None:
        self._world = world
        self._origin = origin
        self._by_path: dict[str, Challenge] = {}

    def open(self, challenge: Challenge) -> str:
        """Returns the page's URL."""
        path = PATH + self._world.new_id("tds")
        self._by_path[path] = challenge
        return self._origin + path

    def answer(self, request: Request) -> Response:
        challenge = self._by_path.get(request.path)
        if challenge is None:
            return _page(404, "There is no such challenge.")
        if request.method != "POST":
            return _page(200, f"Confirm your payment of {challenge.amount}.", _FORM)
        outcome = parse_qs(request.body.decode(errors="replace")).get("outcome", ["approve"])[0]
        is_again = outcome == "again" and challenge.sends_money
        if not (outcome in ("approve", "fail") or is_again) or request.body.startswith(b"{"):
            return _page(400, "Send the form field outcome, as approve or fail.")
        # Only the first submission counts, so a double click cannot charge twice.
        pays_after_all = challenge.sends_money and outcome == "approve" and not challenge.is_paid
        if challenge.result is None or pays_after_all or is_again:
            challenge.is_paid = outcome != "fail"
            challenge.result = challenge.finish(challenge.is_paid)
        if challenge.return_url is None:
            return _page(200, "Authentication is over. You can close this page.")
        return Response(303, headers=(("Location", _add(challenge.return_url, challenge.result)),))


def _add(url: str, parameters: dict[str, str]) -> str:
    address, mark, fragment = quote(url, safe="%/:?#[]@!$&'()*+,;=").partition("#")
    return f"{address}{'&' if '?' in address else '?'}{urlencode(parameters)}{mark}{fragment}"


def _page(status: int, message: str, form: str = "") -> Response:
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>3-D Secure</title>'
        f"<h1>Sandbox bank</h1><p>{escape(message)}</p>{form}</html>"
    )
    return Response(status, page.encode(), "text/html")
