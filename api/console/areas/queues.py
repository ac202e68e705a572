"""Work queues for operators: unknown outcomes, dead letters and fraud reviews."""

from functools import partial
from typing import Any, get_args

from api.console.health import fresh_health
from api.console.request import HOME, ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from domain.core.refusals import invalid
from domain.operations.consequences import Consequences
from domain.operations.wording import spaced
from domain.payments.operators import DeclinedAs, ManualOutcome
from infra.inbox.controls import WEBHOOK_ID_PREFIX
from operations import fraud
from operations.unknowns import OperatorFinding
from projections import console_queries, provider_errors
from projections.risk import review_document
from service.operations import dead_letters_of, read_health, unknown_outcomes

area = Area("queues")


async def _queue(request: ConsoleRequest, template: str, ids: list[str], **context: Any) -> View:
    shared = {
        "snapshot": await read_health(request.service),
        "names": await request.merchant_names(ids),
    }
    return View(template, context | shared)


@area.page("/queues")
async def first_queue(request: ConsoleRequest) -> Done:
    found = await fresh_health(request.service)
    piles = {
        "unknowns": found.unknowns,
        "dead-letters": found.dead_letters,
        "reviews": found.reviews,
    }
    return Done("", f"{HOME}/queues/{max(piles, key=lambda name: piles[name].size > 0)}")


@area.page("/queues/unknowns")
async def unknowns_page(request: ConsoleRequest) -> View:
    page = await dead_letters_of(request.service).unknowns(request.page())
    return await _queue(request, "unknowns", [row["payment_id"] for row in page.rows], page=page)


@area.page("/queues/dead-letters")
async def dead_letters_page(request: ConsoleRequest) -> View:
    letters = dead_letters_of(request.service)
    payments = await letters.page("payment", request.page())
    webhooks = await letters.page("webhook", request.page("webhooks"))
    ids = [row["id"] for row in payments.rows]
    unsent = await request.everywhere(partial(console_queries.unsent_operations, payment_ids=ids))
    causes = await request.everywhere(partial(provider_errors.dead_letter_causes, payment_ids=ids))
    context = {"payments": payments, "webhooks": webhooks, "unsent": unsent, "causes": causes}
    return await _queue(request, "dead_letters", ids, **context)


@area.page("/queues/reviews")
async def reviews_page(request: ConsoleRequest) -> View:
    page = await fraud.review_queue(request.service.shards, request.page())
    page = page._replace(rows=list(map(review_document, page.rows)))
    return await _queue(request, "reviews", [row["payment_id"] for row in page.rows], page=page)


@area.action(
    "/unknowns/{attempt_id}/settle",
    "unknown.settle",
    "Record an outcome",
    role="operator",
    audited_fields=("outcome", "decline", "provider_ref", "captured"),
    previews=True,
)
async def settle(request: ConsoleRequest) -> Done | Preview:
    outcome: ManualOutcome = request.choice("outcome", get_args(ManualOutcome))
    captured = request.amount("captured", request.line("currency"))
    is_authorization = request.line("request") == "authorize"
    if outcome == "approved" and is_authorization and captured is None:
        detail = "Say how much the provider has captured: 0 if it is only authorized."
        raise invalid("invalid_request", detail, "captured")
    # The form sends a kind of decline whatever the outcome is.
    has_kind = outcome == "declined" and request.line("decline")
    decline = request.choice("decline", get_args(DeclinedAs)) if has_kind else None
    said = OperatorFinding(outcome, request.line("provider_ref") or None, captured or 0, decline)
    _, follows = await unknown_outcomes(request.service, request.by).resolve(
        request.params["attempt_id"], said, dry_run=request.is_preview
    )
    return _summary(request, follows, "The outcome is recorded.")


def _summary(request: ConsoleRequest, follows: Consequences, message: str) -> Done | Preview:
    return Preview(follows) if request.is_preview else Done.saying(message, follows)


@area.action(
    "/unknowns/{attempt_id}/correct",
    "unknown.correct",
    "Correct a provider's id",
    role="operator",
    audited_fields=("provider_ref",),
    previews=True,
)
async def correct(request: ConsoleRequest) -> Done | Preview:
    _, follows = await unknown_outcomes(request.service, request.by).correct(
        request.params["attempt_id"], request.line("provider_ref"), dry_run=request.is_preview
    )
    return _summary(request, follows, "The provider's id is corrected.")


@area.action(
    "/dead-letters/{letter_id}/redrive",
    "letter.redrive",
    "Retry a dead letter",
    role="operator",
    previews=True,
)
async def redrive(request: ConsoleRequest) -> Done | Preview:
    follows = await dead_letters_of(request.service).redrive(
        request.params["letter_id"], request.by, dry_run=request.is_preview
    )
    if request.is_preview and request.params["letter_id"].startswith(WEBHOOK_ID_PREFIX):
        return Preview(follows, no_entry="Not known until the webhook has been processed.")
    return _summary(request, follows, "It is being retried.")


@area.action(
    "/dead-letters/{letter_id}/cancel",
    "letter.cancel",
    "Give up on a dead letter",
    role="operator",
    audited_fields=("hold",),
    previews=True,
)
async def cancel(request: ConsoleRequest) -> Done | Preview:
    follows = await dead_letters_of(request.service).cancel(
        request.params["letter_id"],
        request.by,
        dry_run=request.is_preview,
        void=request.choice("hold", ("keep", "void"), "keep") == "void",
    )
    return _summary(request, follows, "Given up.")


async def _review(request: ConsoleRequest, outcome: fraud.ReviewOutcome) -> Done | Preview:
    service, payment_id = request.service, request.params["payment_id"]
    signed = {"actor": request.me.actor, "by": request.me.actor, "why": request.by.why}
    follows = await fraud.preview_review(service.bus, payment_id, outcome, **signed)
    if request.is_preview:
        return Preview(follows)
    reply = await fraud.review(
        service.bus, service.settings.payments, payment_id, outcome, **signed
    )
    return Done(f"{outcome.title()}. The payment's status is “{spaced(reply.state.status)}”.")


@area.action(
    "/reviews/{payment_id}/approve",
    "review.approve",
    "Approve a fraud review",
    role="operator",
    previews=True,
)
async def approve(request: ConsoleRequest) -> Done | Preview:
    return await _review(request, "approved")


@area.action(
    "/reviews/{payment_id}/reject",
    "review.reject",
    "Reject a payment as fraud",
    role="operator",
    previews=True,
)
async def reject(request: ConsoleRequest) -> Done | Preview:
    return await _review(request, "rejected")
