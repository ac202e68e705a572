"""Renders templates, serves static files, and formats values for display."""

import re
from collections.abc import Mapping
from datetime import datetime
from hashlib import sha256
from importlib.resources import files
from typing import Any

from fastapi import Request, Response
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from domain.core.ids import book_of
from domain.core.money import EXPONENTS, major_units
from domain.core.values import Instant, to_datetime, to_instant
from domain.operations import wording
from domain.operations.approvals import ACCOUNT
from operations.provider_codes import code_text
from operations.provider_failures import meaning_of, webhook_failure

_STATIC = "/console/static/"
_MEDIA_TYPES = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "mark.svg": "image/svg+xml",
}
_FILES = {name: (files("api.console") / "static" / name).read_bytes() for name in _MEDIA_TYPES}
_VERSION = sha256(b"".join(_FILES.values())).hexdigest()[:12]

_PAGES = {
    "trf": "transfers",
    "jnl": "journal",
    "pay": "payments",
    "mer": "merchants",
    "cas": "cases",
}
_TONES = {
    "good": "captured approved succeeded done paid closed matched booked exported home operational",
    "warn": "pending unknown requires_action half_open awaiting_approval open paused requested "
    "delayed on checking importing",
    "bad": "failed needs_attention dead refused off returned stopped deposed unavailable declined",
    "info": "authorized batched ready standby",
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words.split()}
_CODED_FIELD = r"\b(reason|outcome|account|decline): [a-z_]+"

Time = Instant | str | datetime


def static_file(request: Request) -> Response | None:
    name = request.scope["path"].removeprefix(_STATIC)
    if name not in _FILES or request.method == "POST":
        return None
    # During an upgrade, a new page may request a file from an old process. Do not cache that.
    is_ours = request.query_params.get("v") == _VERSION
    lasting = "public, max-age=31536000, immutable" if is_ours else "no-store"
    return Response(_FILES[name], headers={"Cache-Control": lasting}, media_type=_MEDIA_TYPES[name])


def _figure(amount: int, currency: str) -> str:
    # A currency may have left ISO 4217 since it was booked.
    figure = f"{major_units(amount, currency):,}" if currency in EXPONENTS else f"{amount:,} minor"
    return figure.replace("-", "\N{MINUS SIGN}")


def money(amount: int, currency: str) -> Markup:
    template = Markup('<span class="money">{} <small>{}</small></span>')
    return template.format(_figure(amount, currency), currency)


def instant(time: Time) -> Instant:
    if isinstance(time, int):
        return time
    return to_instant(datetime.fromisoformat(time) if isinstance(time, str) else time)


def when(time: Time, style: str = "minute") -> Markup:
    at = to_datetime(instant(time))
    text = {
        "minute": f"{at.day} {at:%b %Y, %H:%M}",
        "full": f"{at.day} {at:%b %Y, %H:%M:%S}",
        "short": f"{at.day} {at:%b, %H:%M}",
        "day": f"{at.day} {at:%b %Y}",
        "second": f"{at:%H:%M:%S}",
        "exact": f"{at:%H:%M:%S.%f}"[:-3],
    }[style]
    return Markup('<time datetime="{}" title="{} UTC">{} <small>UTC</small></time>').format(
        at.isoformat(timespec="milliseconds"), f"{at:%Y-%m-%d %H:%M:%S}", text
    )


def words(code: str) -> str:
    text = code.replace("_", " ")
    return text[:1].upper() + text[1:]


def _name(actor: str) -> str:
    kind, _, login = actor.partition(":")
    return f"{login} (command line)".lstrip() if kind == "cli" else actor.removeprefix(ACCOUNT)


def _who(actor: str) -> str | Markup:
    """Show a person by name, and any other actor as an id."""
    if (name := _name(actor)) != actor:
        return name
    return Markup('<span class="id" title="{}">{}</span>').format(actor, _short(actor))


def _signed(name: str) -> str | Markup:
    if name.startswith(ACCOUNT):
        return name.removeprefix(ACCOUNT)
    why = "Given on the command line or to the API, and not proved by signing in"
    template = Markup('<span class="badge plain" title="{}">Unverified name</span> <bdi>{}</bdi>')
    return template.format(why, name)


def _action_detail(detail: str) -> str:
    """The audit trail stores some of a form's fields as codes."""
    detail = detail.replace("mode: retired", "mode: no new payments")
    detail = re.sub(r"(?<=link made by: )\S+", lambda found: _name(found[0]), detail)
    return re.sub(_CODED_FIELD, lambda found: wording.spaced(found[0]), detail)


def _page_of(object_id: str) -> str | None:
    found = re.fullmatch(r"((jnl|trf|pay|mer|cas)_[0-9a-f]+)(-[\w-]+)?", object_id, re.ASCII)
    return f"/console/{_PAGES[found[2]]}/{found[1]}" if found else None


def _short(object_id: str) -> str:
    """Shorten an id to its end, because all ids in one book begin alike."""
    found = re.fullmatch(r"([a-z]{3}_)[0-9a-f]{22}([0-9a-f]{10}.*)", object_id)
    return f"{found[1]}…{found[2]}" if found else object_id


_templates = Environment(
    loader=PackageLoader("api.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals["static"] = lambda name: f"{_STATIC}{name}?v={_VERSION}"
_templates.filters |= {
    "account": wording.account_title,
    "action_detail": _action_detail,
    "book": book_of,
    "capitalized": wording.capitalized,
    "case_title": wording.case_title,
    "ending_title": wording.ending_title,
    "entry_title": wording.entry_title,
    "code": code_text,
    "counted": wording.counted,
    "figure": _figure,
    "error_meaning": meaning_of,
    "instant": instant,
    "money": money,
    "number": lambda count: f"{count:,}",
    "page": _page_of,
    "percent": lambda ppm: f"{ppm / 10_000:.1f}%",
    "phrase": lambda code: words(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", code).lower()),
    "reason": lambda code: wording.capitalized(wording.reason_text(code)),
    "short": _short,
    "signed": _signed,
    "span": wording.span,
    "tone": lambda word: _TONE_OF.get(word, "plain"),
    "webhook_failure": webhook_failure,
    "when": when,
    "who": _who,
    "words": words,
    "zip": zip,
}


def render(template: str, context: Mapping[str, Any]) -> str:
    return _templates.get_template(f"{template}.html").render(context)
