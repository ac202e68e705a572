"""The last step of every command on a payment: do whatever has become due."""

from domain.payments.authorizing import route
from domain.payments.compensation import review_compensations
from domain.payments.context import PaymentContext
from domain.payments.ending import stop, undo_unwanted
from domain.payments.lost_capture_splits import review_lost_captures
from domain.payments.lost_shares import review_excess_refunds, review_lost_shares
from domain.payments.operations import end_collection, send_queued
from domain.payments.reauthorizing import replace_authorization
from domain.payments.remainder import review_remainder, review_unfunded_refunds
from domain.payments.responses import close_resolved_unknowns
from domain.payments.retries import give_up
from domain.payments.state import PaymentState, Task
from domain.payments.suspense import review_suspense
from domain.payments.unknowns import check, escalate, mark_response_lost
from domain.risk.holds import enforce_rejection, time_out_hold
from domain.settlement.debit_credits import review_credits
from domain.settlement.releasing import release_delayed


def advance(context: PaymentContext) -> PaymentState:
    tried: set[tuple[str, str]] = set()
    request = context.payment.request
    undo = _undo_with_remainder if request.capture == "manual" else undo_unwanted
    if request.method:
        review_credits(context)
    undo(context)
    while task := _next_task(context, tried):
        tried.add((task.kind, task.attempt_id))
        _run_task(context, task)
        undo(context)
    close_resolved_unknowns(context)
    review_suspense(context)
    if context.payment.hold:
        review_lost_captures(context)
        review_unfunded_refunds(context)
    review_lost_shares(context)
    review_excess_refunds(context)
    review_compensations(context)
    # Requests that are waiting on this payment get its state once the decision commits.
    context.decision.effects.append(context.state)
    return context.state


def _undo_with_remainder(context: PaymentContext) -> None:
    review_remainder(context)
    undo_unwanted(context)


def _next_task(context: PaymentContext, tried: set[tuple[str, str]]) -> Task | None:
    for task in context.state.due_tasks():
        if task.due_at <= context.now and (task.kind, task.attempt_id) not in tried:
            return task
    return None


def _run_task(context: PaymentContext, task: Task) -> None:
    match task.kind:
        case "route":
            route(context)
        case "expire":
            challenged = context.state.open_authorization is not None
            stop(context, "failed", "authentication_abandoned" if challenged else "expired")
        case "lapse":
            stop(context, "canceled", "authorization_expired")
        case "reject":
            enforce_rejection(context)
        case "end_hold":
            time_out_hold(context)
        case "send":
            send_queued(context, context.state.attempt(task.attempt_id))
        case "miss_answer":
            mark_response_lost(context, context.state.attempt(task.attempt_id))
        case "check":
            check(context, context.state.attempt(task.attempt_id))
        case "escalate":
            escalate(context, context.state.attempt(task.attempt_id))
        case "give_up_retry":
            give_up(context, context.state.attempt(task.attempt_id))
        case "end_collection":
            end_collection(context, context.state.attempt(task.attempt_id))
        case "release":
            release_delayed(context)
        case "reauthorize":
            if linked := replace_authorization(context, context.state.attempt(task.attempt_id)):
                advance(linked)
