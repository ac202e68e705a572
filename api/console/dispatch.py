"""Handles every console request: session, role, CSRF token, audit trail and errors."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from dataclasses import replace
from urllib.parse import parse_qsl, urlencode

import structlog
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from api.console import browser, rendering
from api.console.areas import (
    audit,
    bank_details,
    cases,
    disputes,
    funds,
    incidents,
    journal,
    merchants,
    operators,
    overview,
    pay_runs,
    payments,
    payouts,
    providers,
    queues,
    reconciliation,
    redactions,
    reports,
    requests,
    reserves,
    search,
    sessions,
    transfers,
)
from api.console.health import every_provider_is_off
from api.console.refusals import note_refusal, refuse_a_flood
from api.console.request import HOME, SIGN_OUT, ConsoleRequest
from api.console.routing import ConsoleAction, Done, Preview, Route, View
from api.http.guard import MAX_BODY_BYTES, read_body
from api.http.problems import REFUSAL_STATUS, ProblemError, outage_sentence
from api.http.routes.settlement import MAX_UPLOAD_BYTES
from domain.core.refusals import RefusalError, conflict, invalid
from domain.disputes.evidence import MAX_FILES
from infra.security.credentials import TOO_MANY_TRIES, new_token
from operations.operators import RepeatedError, audited
from orchestration.ports import UnavailableError
from service.operations import credentials_of

log = structlog.get_logger()

AREAS = (
    audit.area,
    bank_details.area,
    cases.area,
    disputes.area,
    sessions.area,
    funds.area,
    incidents.area,
    journal.area,
    merchants.area,
    operators.area,
    overview.area,
    pay_runs.area,
    payments.area,
    payouts.area,
    providers.area,
    queues.area,
    reconciliation.area,
    redactions.area,
    requests.area,
    reserves.area,
    search.area,
    reports.area,
    transfers.area,
)
ROUTES = [route for area in AREAS for route in area.routes]
ACTIONS: dict[str, ConsoleAction] = {
    route.action.name: route.action for route in ROUTES if route.action
}

_MAX_FIELDS = 30


async def answer(http_request: Request) -> Response:
    response = rendering.static_file(http_request) or await _handle(http_request)
    response.headers.update(browser.HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


async def _handle(http_request: Request) -> Response:
    secret = browser.secret_of(http_request)
    request = ConsoleRequest(http_request, http_request.app.state.service, secret or new_token())
    try:
        # Signing out must work even when the session cannot be looked up.
        if secret and http_request.scope["path"] != SIGN_OUT:
            request.account = await credentials_of(request.service).whose_session(secret)
        response = await _dispatch(request)
    except RefusalError as refusal:
        status = 429 if refusal.code == TOO_MANY_TRIES else REFUSAL_STATUS[refusal.kind]
        response = await _error_response(request, status, refusal.detail)
    except ProblemError as error:
        response = await _error_response(request, error.status, str(error))
    except ClientDisconnect:
        response = await _error_response(request, 400, "The request ended before its body did.")
    except UnavailableError as error:
        response = await _error_response(request, 503, outage_sentence(error))
    except Exception:
        log.exception("console_failed")
        response = await _error_response(
            request, 500, "Something went wrong. The service's log has the cause."
        )
    finally:
        await request.form.close()
    if secret is None and http_request.method != "POST" and response.status_code == 200:
        browser.set_session_cookie(http_request, response, request.secret)
    return response


async def _dispatch(request: ConsoleRequest) -> Response:
    http_request = request.http
    method = "GET" if http_request.method == "HEAD" else http_request.method
    route = _route(request, method)
    if method == "GET" and request.account is None and not (route and route.is_public):
        query = "" if request.here() == HOME else f"?{urlencode({'back': request.here()})}"
        return RedirectResponse(f"{HOME}/sign-in{query}", 303)
    if route is None:
        return await _no_route(request)
    try:
        # Authorize before reading the body, so that only permitted users can upload a file.
        _authorize(request, route)
        if method == "POST":
            browser.refuse_other_sites(http_request)
            request.form = await _read_form(http_request, route)
            browser.check_form_token(request)
        request.is_preview = bool(route.action and route.action.previews and request.raw("preview"))
        result = await (
            _run_action(request, route, route.action) if route.action else route.handle(request)
        )
    except RefusalError as refusal:
        if route.action and request.account and not request.is_accounted_for:
            subject = next(iter(request.params.values()), "")
            await note_refusal(request, request.me.actor, route.action.name, subject, refusal)
        raise
    if isinstance(result, Preview):
        html = await asyncio.to_thread(rendering.render, "preview", result._asdict())
        said = {"consequences": result.follows.sentences(), "waits": result.follows.needs_approval}
        return JSONResponse(said | {"html": html, "fingerprint": result.fingerprint})
    if isinstance(result, View):
        return await _render(request, result, route.section)
    return _redirect(request, result) if isinstance(result, Done) else result


def _route(request: ConsoleRequest, method: str) -> Route | None:
    path = request.http.scope["path"].removesuffix("/")
    for route in ROUTES:
        if route.method == method and (found := route.pattern.fullmatch(path)):
            request.params = found.groupdict()
            return route
    return None


async def _no_route(request: ConsoleRequest) -> Response:
    allowed = [method for method in ("GET", "POST") if _route(request, method)]
    if not allowed:
        return await _error_response(request, 404, "There is no page at this address.")
    use = "a page, and takes no form" if allowed == ["GET"] else "used by a button on another page"
    response = await _error_response(request, 405, f"This address is {use}. Nothing was done.")
    response.headers["Allow"] = ", ".join(allowed).replace("GET", "GET, HEAD")
    return response


def _authorize(request: ConsoleRequest, route: Route) -> None:
    if route.is_public:
        return
    role = request.me.role
    if route.method == "POST":
        allowed = route.action is not None and route.action.allows(role)
    else:
        allowed = role == "admin" or not route.admins_only
    if not allowed:
        needed = f"{route.action.role} or " if route.action and route.action.role != "admin" else ""
        detail = f"This needs the role {needed}admin, and yours is {role}."
        raise RefusalError("forbidden", "forbidden", detail)


async def _read_form(http_request: Request, route: Route) -> FormData:
    try:
        if not route.takes_file:
            body = (await read_body(http_request, MAX_BODY_BYTES)).decode()
            return FormData([*parse_qsl(body, max_num_fields=_MAX_FIELDS)])
        parser = MultiPartParser(
            http_request.headers,
            _at_most(http_request, MAX_UPLOAD_BYTES + MAX_BODY_BYTES),
            max_files=MAX_FILES,
            max_fields=_MAX_FIELDS,
            max_part_size=MAX_BODY_BYTES,
        )
        return await parser.parse()
    except (ValueError, KeyError, MultiPartException):
        raise ProblemError(400, "invalid_form", "The form cannot be read.") from None


async def _at_most(http_request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    detail = f"A file may be {MAX_UPLOAD_BYTES:,} bytes at most."
    declared, size = http_request.headers.get("content-length", ""), 0
    if declared.isdecimal() and int(declared) > limit:
        raise ProblemError(413, "body_too_large", detail)
    async for chunk in http_request.stream():
        if (size := size + len(chunk)) > limit:
            raise ProblemError(413, "body_too_large", detail)
        yield chunk


async def _run_action(
    request: ConsoleRequest, route: Route, action: ConsoleAction
) -> View | Done | Preview | Response:
    if request.is_preview:
        try:
            return await route.handle(request)
        except RefusalError as refusal:
            # That the action would be refused is the preview's answer, and no failure of it.
            return JSONResponse({"refusal": refusal.detail})
    if not request.raw("nonce"):
        raise invalid("invalid_request", "The form is incomplete. Reload the page.", "nonce")
    facts = [(name, request.line(name)) for name in action.audited_fields]
    subject = next(iter(request.params.values()), "")
    if facts and not subject:
        _, subject = facts.pop(0)
    detail = ", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in facts if value)
    # The same form with different contents is a different action. The digest is keyed because the
    # form may contain a password.
    contents = repr([request.http.scope["path"], *request.form.multi_items()])
    key = browser.signed(request.secret, contents)
    await refuse_a_flood(request)
    try:
        async with audited(
            request.service.bus, request.by, action.name, subject, detail=detail or None, key=key
        ):
            request.is_accounted_for = True
            # An upload is left out: it goes on in the background, and its page shows the result.
            if action.previews and request.raw("previewed") and not route.takes_file:
                await _refuse_outdated_preview(request, route)
            return await route.handle(request)
    except RepeatedError as repeat:
        request.is_accounted_for = True
        ended = repeat.first.ended
        if ended and ended.outcome == "done":
            return Done("That form had been sent already, so it was done only once.")
        how = (
            "was refused"
            if ended
            else "has no outcome yet. Check Activity before you send it again"
        )
        raise RefusalError(
            "conflict", "repeated", f"This form was sent before, and {how}."
        ) from None


async def _refuse_outdated_preview(request: ConsoleRequest, route: Route) -> None:
    """A dialog can stay open for long, and meanwhile a payout or a settlement line may arrive."""
    current = await route.handle(replace(request, is_preview=True))
    if not isinstance(current, Preview) or current.fingerprint != request.raw("previewed"):
        detail = "What this would do has changed, so nothing was done. Check it, and confirm again."
        raise conflict("preview_outdated", detail)


def _is_scripted(request: ConsoleRequest) -> bool:
    """console.js submits forms itself, so that it can show an error and keep the input."""
    return request.http.headers.get("accept") == "application/json"


def _redirect(request: ConsoleRequest, done: Done) -> Response:
    goto, http_request = done.goto or request.back(), request.http
    response = (
        JSONResponse({"goto": goto}) if _is_scripted(request) else RedirectResponse(goto, 303)
    )
    if done.session:
        browser.set_session_cookie(http_request, response, done.session)
    if done.message:
        browser.set_flash(http_request, response, done.session or request.secret, done.message)
    return response


async def _error_response(request: ConsoleRequest, status: int, message: str) -> Response:
    if status >= 500 and request.http.method == "POST":
        message += " It may or may not have been done: check before you try again."
    if _is_scripted(request):
        return JSONResponse({"error": message, "nonce": secrets.token_hex(16)}, status)
    return await _render(request, View("error", {"status": status, "message": message}), "", status)


async def _render(request: ConsoleRequest, view: View, section: str, status: int = 200) -> Response:
    is_refresh = "x-refresh" in request.http.headers
    flash = None if is_refresh else browser.read_flash(request)
    account = request.account
    context = {
        "request": request,
        "me": account,
        "section": section,
        "flash": flash,
        "all_providers_off": account
        and status == 200
        and await every_provider_is_off(request.service),
        "actions": ACTIONS,
        "can": lambda name: account is not None and ACTIONS[name].allows(account.role),
        "csrf": browser.form_token(request.secret),
        "nonce": secrets.token_hex(16),
        "back": request.back() if request.http.method == "POST" else request.here(),
        "now": request.service.clock(),
        **view.context,
    }
    # Render in a thread: a template is compiled on first use, which would delay payments.
    response = HTMLResponse(
        await asyncio.to_thread(rendering.render, view.template, context), status
    )
    if flash:
        browser.clear_flash(response)
    return response
