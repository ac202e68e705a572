"""P2: checks the API's responses against each other and against the final state."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import inf

from devtools.simulation.model import books, funds, shares
from devtools.simulation.model.evidence import PLATFORM, Call, Evidence, Json, Merchant, Violation
from devtools.simulation.model.log import Entry

_KEYED = ("pay", "capture", "refund", "payout", "transfer", "reversal")
_SHOW_A_PAYMENT = ("pay", "cancel", "complete", "get_payment")
# A capture can be taken back by its provider, and its payment is then pending or fails.
_NEVER_AFTER = {
    "authorized": ("requires_action",),
    "captured": ("requires_action", "authorized", "canceled"),
    "canceled": ("pending", "requires_action", "authorized", "captured", "failed"),
    "failed": ("pending", "requires_action", "authorized", "captured", "canceled"),
}
_AFTER_A_CHARGEBACK = ("amount_too_large", "payment_not_refundable")
_OPERATION_STEPS = ("pending", "succeeded", "failed")

Failures = set[tuple[str | None, str]]
"""The payments whose `captures` or `refunds` a provider failed after they had succeeded."""


def check(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    for call in evidence.calls:
        if call.status is not None and call.status >= 500 and call.status != 503:
            yield Violation("answers", f"{call.kind} {call.key} was answered with {call.status}")
    disputed = {entry.payment_id for entry in entries if entry.kind == "chargeback"}
    failures = _failures(evidence)
    platforms = [call for call in evidence.calls if call.merchant == PLATFORM]
    for name, merchant in evidence.merchants.items():
        calls = [call for call in evidence.calls if call.merchant == name]
        made = {each["id"]: each for each in (*merchant.payments, *merchant.payouts)}
        for payment in merchant.payments:
            made |= {each["id"]: each for each in (*payment["captures"], *payment["refunds"])}
        yield from _keys(calls, made)
        yield from _nothing_else_shows(calls, made, evidence)
        yield from _payments_move_forward(calls, merchant.payments, failures)
        yield from _refusals(calls, made, disputed, failures)
        journal = [each for each in entries if each.book == name]
        taking = [call for call in platforms if _takes_from(call) == name]
        yield from _balances(name, merchant, calls + taking, journal, evidence.log)
    made = {each["id"]: each for each in evidence.transfers}
    yield from _keys(platforms, made)
    yield from _nothing_else_shows(platforms, made, evidence)


def _takes_from(call: Call) -> str | None:
    return call.payment_id if call.kind == "hold" else call.body.get("from")


def _failures(evidence: Evidence) -> Failures:
    providers = evidence.providers.values()
    charges = (each for books in providers for each in books.charges)
    refunds = (each for books in providers for each in books.refunds)
    return {
        *((each["payment_id"], "captures") for each in charges if each.get("capture_failures")),
        *((each["payment_id"], "refunds") for each in refunds if each.get("failures")),
    }


def _by_key(calls: Sequence[Call]) -> list[list[Call]]:
    grouped = defaultdict(list)
    for call in calls:
        if call.kind in _KEYED:
            grouped[call.kind, call.key].append(call)
    return list(grouped.values())


def _keys(calls: Sequence[Call], made: dict[str, Json]) -> Iterator[Violation]:
    """One key is one request and one object, for ever."""
    owners: dict[str, Call] = {}
    for same in _by_key(calls):
        taken = [call for call in same if call.acknowledged]
        for call in taken:
            first, name = taken[0], call.answer["id"]
            what = f"{call.kind} {call.key}"
            if (name, call.body, call.payment_id) != (first.answer["id"], *_request(first)):
                yield Violation("P1", f"{what} was taken for two different requests")
            if owners.setdefault(name, call).key != call.key:
                yield Violation("P1", f"{what} was given {name}, which is another key's")
            if name not in made:
                yield Violation("P2", f"{what} was acknowledged as {name}, which is lost")
            elif any(
                made[name][f] != call.body.get(f, call.answer[f]) for f in ("amount", "currency")
            ):
                yield Violation("P2", f"{name} is not what {what} asked for")
        for call in same:
            if not (call.acknowledged or call.in_doubt) and any(
                each.returned < call.invoked and _request(each) == _request(call) for each in taken
            ):
                yield Violation("P2", f"{call.kind} {call.key} was taken, and its repeat refused")


def _request(call: Call) -> tuple[Json, str | None]:
    return call.body, call.payment_id


def _nothing_else_shows(
    calls: Sequence[Call], made: dict[str, Json], evidence: Evidence
) -> Iterator[Violation]:
    """An object in no response must come from an unanswered call or a provider's dashboard."""
    named = {call.answer["id"] for call in calls if call.acknowledged and call.kind in _KEYED}
    sources: Counter[tuple[str, int | None]] = Counter()
    for same in _by_key(calls):
        if not any(call.acknowledged for call in same):
            sources.update({(c.kind, c.body.get("amount")) for c in same if c.in_doubt})
    for provider in evidence.providers.values():
        sources.update(("refund", r["amount"]) for r in provider.refunds if not r["reference"])
    kinds = {"pay": "pay", "cap": "capture", "ref": "refund", "pyo": "payout", "trf": "transfer"}
    for name, each in made.items():
        # The capture that an automatic payment makes for itself has its attempt's id.
        if name not in named and "-" not in name:
            kind = "reversal" if each.get("reverses") else kinds[name[:3]]
            source = (kind, each["amount"] if sources[kind, each["amount"]] else None)
            sources[source] -= 1
            if sources[source] < 0:
                yield Violation("P2", f"{name} shows, and every request for it was refused")


def _payments_move_forward(
    calls: Sequence[Call], final: Sequence[Json], failures: Failures
) -> Iterator[Violation]:
    """No response is older than one that had arrived before its request was sent."""
    seen: dict[str, list[tuple[float, float, Json]]] = defaultdict(list)
    for call in calls:
        if call.acknowledged and call.kind in _SHOW_A_PAYMENT:
            seen[call.answer["id"]].append((call.invoked, call.returned, call.answer))
    for payment in final:
        seen[payment["id"]].append((inf, inf, payment))
    for name, views in seen.items():
        for invoked, _, view in views:
            earlier = [each for _, returned, each in views if returned < invoked]
            told = [c for c in calls if c.payment_id == name and c.returned < invoked]
            if why := _step_back(
                earlier, [call for call in told if call.acknowledged], view, failures
            ):
                yield Violation("P2", f"{name} {why}")
                break


def _step_back(earlier: list[Json], told: list[Call], view: Json, failures: Failures) -> str | None:
    operations = [call.answer for call in told if call.kind in ("capture", "refund")]
    for each in earlier:
        operations += [*each["captures"], *each["refunds"]]
        # A payment can be cancelled while it waits for the retry of its capture.
        step = each["status"], view["status"]
        may_cancel = step == ("captured", "canceled") and (view["id"], "captures") in failures
        # A hold for several captures is still open when the only one so far has failed.
        may_cancel |= (
            "multiple_captures" in view
            and each["status"] == "captured"
            and ((view["id"], "captures") in failures)
        )
        if view["status"] in _NEVER_AFTER.get(each["status"], ()) and not may_cancel:
            return f"was {each['status']} and then {view['status']}"
        if lost := {a["id"] for a in each["attempts"]} - {a["id"] for a in view["attempts"]}:
            return f"lost its attempt {min(lost)}"
    is_live = view.get("amount_capturable", view["status"] in ("authorized", "captured"))
    if is_live and any(c.kind == "cancel" for c in told):
        return f"was cancelled and then {view['status']}"
    now = {each["id"]: each["status"] for each in (*view["captures"], *view["refunds"])}
    # What its provider has failed is pending again, and may succeed again even after that.
    unsteady = {
        each["id"]
        for kind in ("captures", "refunds")
        for each in view[kind]
        if (view["id"], kind) in failures
    }
    for each in operations:
        if each["id"] in unsteady:
            continue
        if now.get(each["id"]) not in _OPERATION_STEPS[_OPERATION_STEPS.index(each["status"]) :]:
            return f"had {each['id']} as {each['status']}, and then as {now.get(each['id'])}"
    return None


def _refusals(
    calls: Sequence[Call], made: dict[str, Json], disputed: set[str | None], failures: Failures
) -> Iterator[Violation]:
    """A refusal needs a reason. Where calls overlap, any of them may have come first."""
    for call in calls:
        if call.acknowledged or call.in_doubt:
            continue
        code = call.answer["code"]
        before = [c for c in calls if c.acknowledged and c.returned < call.invoked]
        known = [c.answer for c in before if c.answer.get("id") == call.payment_id]
        if code == "not_found" and call.payment_id and known:
            yield Violation("P2", f"{call.payment_id} was acknowledged, and then not found")
        elif (code in _AFTER_A_CHARGEBACK and call.payment_id in disputed) or (
            code == "payment_not_refundable" and (call.payment_id, "captures") in failures
        ):
            continue
        elif not _has_reason(call, code, calls, known, made.get(call.payment_id or "")):
            yield Violation("answers", f"{call.kind} {call.key} was refused as {code} for nothing")


def _has_reason(
    call: Call, code: str, calls: Sequence[Call], known: list[Json], end: Json | None
) -> bool:
    if code == "idempotency_key_reused":
        rivals = (c for c in calls if (c.kind, c.key) == (call.kind, call.key))
        return any(c.invoked <= call.returned and _request(c) != _request(call) for c in rivals)
    if end is None or end["status"] != "captured":
        return True
    if "multiple_captures" in end and code in _AFTER_A_CHARGEBACK:
        return _exceeds_several(call, known, end)
    if code == "payment_not_refundable":
        return not any(each["status"] == "captured" for each in known)
    if code == "amount_too_large" and call.kind == "capture":
        return bool(call.body.get("amount", 0) > end["amount"])
    if code == "amount_too_large" and "splits" in call.body and call.kind == "refund":
        asked = sum(map(shares.amounts_in, (call.body, *end["refunds"])), Counter[str]())
        rest = end["amount_captured"] - shares.amounts_in(end).total()
        from_rest = sum(each["amount"] for each in (call.body, *end["refunds"])) - asked.total()
        return bool(asked - shares.amounts_in(end)) or from_rest > rest
    if code == "amount_too_large" and call.kind == "refund":
        # An operation that failed in the end may still have been pending then.
        others = sum(each["amount"] for each in end["refunds"])
        return bool(call.body.get("amount", 1) + others > end["amount_captured"])
    return True


def _exceeds_several(call: Call, known: list[Json], end: Json) -> bool:
    """What was captured only grows, so a refund is judged by what the caller had been told."""
    asked = call.body.get("amount", 1) + sum(each["amount"] for each in end[f"{call.kind}s"])
    if call.kind == "capture":
        return bool(asked > end["amount"])
    failed = sum(each["amount"] for each in end["captures"] if each["status"] != "succeeded")
    captured = max((each["amount_captured"] for each in known), default=0) - failed
    return bool(call.body.keys() & {"capture_id", "splits"} or asked > captured)


def _balances(
    name: str,
    merchant: Merchant,
    calls: Sequence[Call],
    entries: Sequence[Entry],
    log: Sequence[Json],
) -> Iterator[Violation]:
    """Each read is the journal at the end of some commit: one within the time that it took.

    A request that is refused for lack of funds is a read too.
    """
    reads = [
        call
        for call in calls
        if (call.kind == "get_balances" and call.acknowledged)
        or call.answer.get("code") == "insufficient_funds"
    ]
    if not reads:
        return
    states: list[tuple[int, books.Balances]] = [(0, {})]
    posted, balances = {entry.sequence: entry for entry in entries}, states[0][1]
    for row in log:
        if row["book"] == name:
            if row["sequence"] in posted:
                balances = books.after(balances, posted[row["sequence"]])
            if row["ends_commit"] and balances is not states[-1][1]:
                states.append((row["sequence"], balances))
    # When a client first requested each entry, and when a response first showed it.
    bounds: list[tuple[int, float, float]] = []
    for entry in entries:
        told = [call for call in calls if call.acknowledged and _tells_of(call, entry)]
        if told:
            own = [c for c in calls if c.key and (c.kind, c.key) == (told[0].kind, told[0].key)]
            asked = min(c.invoked for c in own) if entry.kind.endswith("_requested") else -inf
            bounds.append((entry.sequence, asked, min(call.returned for call in told)))

    def explains(read: Call, at: int, state: books.Balances) -> bool:
        if read.kind == "get_balances":
            return state == books.shown(read.answer["data"])
        return not funds.covers(merchant, [each for each in entries if each.sequence <= at], read)

    for read in sorted(reads, key=lambda call: call.returned):
        least = max((place for place, _, told_at in bounds if told_at < read.invoked), default=0)
        most = min((place for place, asked, _ in bounds if asked > read.returned), default=inf)
        fitting = [at for at, state in states if least <= at < most and explains(read, at, state)]
        if fitting:
            bounds.append((fitting[0], -inf, read.returned))
        elif read.kind != "get_balances":
            detail = f"{read.kind} {read.key} was refused, and the funds were there"
            yield Violation("answers", detail)
        else:
            answer = books.shown(read.answer["data"])
            yield Violation("answers", f"{read.merchant} was shown {answer}, which it had not then")


def _tells_of(call: Call, entry: Entry) -> bool:
    # A response does not say whether it shows a capture or its retry, whose source is ID/2.
    if entry.kind == "capture" and entry.of_several:
        shown = call.answer.get("captures", ())
        return any((x["id"], x["status"]) == (entry.source, "succeeded") for x in shown)
    if entry.kind == "capture" and "/" not in entry.source:
        return call.answer.get("id") == entry.payment_id and call.answer["status"] == "captured"
    return entry.kind.endswith("_requested") and call.answer.get("id") == entry.source
