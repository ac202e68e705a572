"""Who has which part of each payment, and whether that is what the platform asked for.

A payment without splits has one share, which is its own merchant's.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from devtools.simulation.model import losses
from devtools.simulation.model.captures import standing
from devtools.simulation.model.evidence import Call, Evidence, Json, Merchant, Violation
from devtools.simulation.model.log import Entry, events, half_up


class Part(NamedTuple):
    """One merchant's part of one of several captures."""

    amount: int
    fee: int
    named: int
    """What it has paid of the refunds that name this capture."""


class Share(NamedTuple):
    """One merchant's part of a payment at the end. Amounts are before its fee."""

    payment_id: str
    currency: str
    captured: int
    refunded: int
    disputed: int
    fee: int
    parts: Sequence[Part] | None = None

    @property
    def left(self) -> int:
        return self.captured - self.refunded - self.disputed

    def earned(self, merchant: Merchant) -> int:
        """The fee goes back with refunds, in proportion. A chargeback returns none of it."""
        if self.parts is not None:
            return self.left - self.fee + sum(self._returned_by_part(merchant, self.parts))
        return self.left - self.fee + fee_returned(merchant, self.fee, self.captured, self.refunded)

    def _returned_by_part(self, merchant: Merchant, parts: Sequence[Part]) -> Iterator[int]:
        """Refunds that name no capture use up the oldest first."""
        unnamed = self.refunded - sum(min(each.named, each.amount) for each in parts)
        for amount, fee, named in parts:
            more = min(unnamed, max(0, amount - named))
            unnamed -= more
            yield fee_returned(merchant, fee, amount, min(named, amount) + more)


def fee_on(merchant: Merchant, captured: int) -> int:
    return min(captured, half_up(captured * merchant.rate_ppm, 10**6) + merchant.fixed_fee)


def fee_returned(merchant: Merchant, fee: int, captured: int, refunded: int) -> int:
    return half_up(fee * refunded, captured) if captured and not merchant.terms.keeps_fee else 0


def amounts_in(document: Json) -> Counter[str]:
    return Counter({each["merchant_id"]: each["amount"] for each in document.get("splits", ())})


def shares_of(evidence: Evidence, name: str) -> list[Share]:
    divided = (_divided(evidence, owner, payment) for owner, payment in _payments(evidence))
    return [shares[name] for shares in divided if name in shares]


def _payments(evidence: Evidence) -> list[tuple[str, Json]]:
    return [(name, x) for name, merchant in evidence.merchants.items() for x in merchant.payments]


def is_refunded_from_a_late_capture(evidence: Evidence, payment: Json) -> bool:
    """It was given up, and its provider then captured it. Its refunds cost no merchant anything."""
    if payment["amount_captured"] or not payment["amount_refunded"]:
        return False
    return any(
        charge["payment_id"] == payment["id"]
        and charge["captured"] >= charge["refunded"] >= payment["amount_refunded"]
        for books in evidence.providers.values()
        for charge in books.charges
    )


def _divided(evidence: Evidence, owner: str, payment: Json) -> dict[str, Share]:
    """The totals are those that the providers' books confirm. What no seller has is the owner's."""
    about, shares = (payment["id"], payment["currency"]), {}
    if is_refunded_from_a_late_capture(evidence, payment):
        payment = {**payment, "refunds": (), "amount_refunded": 0}
    done = (each for each in payment["refunds"] if each["status"] == "succeeded")
    refunded: Counter[str] = sum(map(amounts_in, done), Counter())
    for split in payment.get("splits", ()):
        seller, is_captured = split["merchant_id"], bool(payment["amount_captured"])
        captured, fee = split["amount"] * is_captured, split["fee"] * is_captured
        shares[seller] = Share(*about, captured, refunded[seller], split["amount_disputed"], fee)
    captured, returned, disputed = (
        payment[f"amount_{field}"] - sum(getattr(share, field) for share in shares.values())
        for field in ("captured", "refunded", "disputed")
    )
    fee = fee_on(evidence.merchants[owner], captured)
    shares[owner] = Share(*about, captured, returned, disputed, fee)
    for name in shares if "multiple_captures" in payment else ():
        parts = list(_parts(evidence.merchants[owner], owner, payment, name))
        shares[name] = shares[name]._replace(fee=sum(each.fee for each in parts), parts=parts)
    return shares


def _parts(merchant: Merchant, owner: str, payment: Json, name: str) -> Iterator[Part]:
    def part_of(operation: Json) -> int:
        return _with_rest(owner, operation, operation["amount"]).get(name, 0)

    done = [each for each in payment["refunds"] if each["status"] == "succeeded"]
    for capture in standing(payment):
        fees = {each["merchant_id"]: each["fee"] for each in capture.get("splits", ())}
        fees[owner] = fee_on(merchant, part_of(capture))
        named = sum(part_of(each) for each in done if each.get("capture_id") == capture["id"])
        yield Part(part_of(capture), fees.get(name, 0), named)


def is_overrefunded(evidence: Evidence, payment_id: str | None) -> bool:
    """One of several captures has failed, after somebody had paid for a refund of it."""
    return any(
        share.refunded > share.captured
        for owner, payment in _payments(evidence)
        if payment["id"] == payment_id and "multiple_captures" in payment
        if any(each["status"] == "failed" for each in payment["captures"])
        for share in _divided(evidence, owner, payment).values()
    )


def collections(evidence: Evidence) -> dict[str, Json]:
    """The steps that took a seller's part of a refund, by the source of their entries."""
    payments = {
        row["stream"]: x["payment_id"] for row, x in events(evidence.log, "share.opened.v1")
    }
    steps = {}
    for row, change in events(evidence.log, "share.changed.v1"):
        step, again = change["step"], f":{change['voids']}" if change.get("voids") else ""
        if step.get("refund_id") and step["amount"] < 0:
            steps[f"{payments[row['stream']]}/{step['movement']}:{row['book']}{again}"] = step
    return steps


def check(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    taken = {call.answer["id"]: call for call in evidence.calls if "id" in call.answer and call.key}
    refunds = (each for books in evidence.providers.values() for each in books.refunds)
    retried = {each["payment_id"] for each in refunds if each.get("failures")}
    lost = losses.changed_in(evidence.loss)
    for owner, payment in _payments(evidence):
        name, shares = payment["id"], _divided(evidence, owner, payment)
        if payment["fee"] != (fee := shares[owner].fee):
            yield Violation("answers", f"{name} has a fee of {payment['fee']}, not {fee}")
        if several := "multiple_captures" in payment:
            yield from _each_captured_as_asked(evidence, owner, payment, taken)
        elif payment["amount_captured"]:
            yield from _captured_as_asked(evidence, owner, payment, taken)
        if payment["amount_captured"] and len(shares) > 1:
            moves = sum(x.kind.startswith("chargeback") for x in entries if x.payment_id == name)
            yield from _refunded_as_asked(
                owner,
                payment,
                shares,
                taken,
                is_in_order=not (moves or several or name in lost),
                was_retried=name in retried,
                lost=losses.made_in(evidence.loss),
            )
            if not is_overrefunded(evidence, name):
                # Captures that come after a chargeback change the proportions.
                yield from _charged_back_fairly(owner, payment, shares, 0 if several else moves)


def _is_pro_rata(parts: Mapping[str, int], weights: Mapping[str, int], slack: int = 1) -> bool:
    """Each part is less than `slack` units from its exact proportion."""
    amount, whole = sum(parts.values()), sum(weights.values())
    errors = (parts.get(x, 0) * whole - weights.get(x, 0) * amount for x in {*parts, *weights})
    return all(abs(error) < slack * whole for error in errors)


def _with_rest(owner: str, document: Json, amount: int) -> dict[str, int]:
    named = amounts_in(document)
    return {**named, owner: amount - named.total()}


def _captured_as_asked(
    evidence: Evidence, owner: str, payment: Json, taken: Mapping[str, Call]
) -> Iterator[Violation]:
    """A capture's own splits come first. A smaller capture shrinks those of its payment alike."""
    done = [each["id"] for each in payment["captures"] if each["status"] == "succeeded"]
    calls = [taken.get(each) for each in (*done, payment["id"])]
    asked = next((call.body for call in calls if call and "splits" in call.body), {})
    tries = [x for x in evidence.calls if (x.kind, x.payment_id) == ("capture", payment["id"])]
    is_traced = all(calls[:-1]) or not any("splits" in call.body for call in tries)
    if evidence.loss and not (is_traced and calls[-1]):
        # It came back from its provider, and no answer says which request made it.
        return
    weights = _with_rest(owner, asked, asked.get("amount", payment["amount"]))
    parts = _with_rest(owner, payment, payment["amount_captured"])
    if not _is_pro_rata(parts, weights):
        yield Violation("P8", f"{payment['id']} is divided as {parts}, and not as {weights}")
        return
    fees = {each["merchant_id"]: each.get("fee") for each in asked.get("splits", ())}
    for split in payment.get("splits", ()):
        seller, amount = split["merchant_id"], split["amount"]
        due = fee_on(evidence.merchants[seller], amount)
        if (given := fees.get(seller)) is not None:
            due = half_up(given * amount, weights[seller])
        if split["fee"] != due:
            yield Violation(
                "answers", f"{seller} pays {split['fee']} on {payment['id']}, not {due}"
            )


def _each_captured_as_asked(
    evidence: Evidence, owner: str, payment: Json, taken: Mapping[str, Call]
) -> Iterator[Violation]:
    """A capture has its own splits exactly. Those without any follow the payment's, together."""
    name, captures, order = payment["id"], standing(payment), taken.get(payment["id"])
    total = sum(map(amounts_in, captures), Counter[str]())
    if captures and total != +amounts_in(payment):
        yield Violation("P8", f"the shares of {name} are not the sum of its captures' splits")
    calls = [taken.get(each["id"]) for each in captures]
    for capture, call in zip(captures, calls, strict=True):
        asked = call if call and "splits" in call.body else order
        if call is None or asked is None:
            continue
        fees = {each["merchant_id"]: each.get("fee") for each in asked.body.get("splits", ())}
        given = amounts_in(capture)
        if given.keys() - fees or (asked is call and given != amounts_in(call.body)):
            yield Violation("P8", f"{capture['id']} is divided as {given}, and not as asked")
            continue
        for split in capture.get("splits", ()):
            seller, due = split["merchant_id"], fees[split["merchant_id"]]
            if due is None:
                due = fee_on(evidence.merchants[seller], split["amount"])
            elif asked is order:
                continue
            if split["fee"] != due:
                yield Violation("answers", f"{seller} pays {split['fee']} on {capture['id']}")
    if order and captures and all(call and "splits" not in call.body for call in calls):
        parts = {**total, owner: payment["amount_captured"] - total.total()}
        weights = _with_rest(owner, order.body, payment["amount"])
        if not _is_pro_rata(parts, weights, slack=len(payment["captures"])):
            yield Violation("P8", f"{name} is divided as {parts}, and not as {weights}")


def _refunded_as_asked(
    owner: str,
    payment: Json,
    shares: Mapping[str, Share],
    taken: Mapping[str, Call],
    *,
    is_in_order: bool,
    was_retried: bool,
    lost: Collection[str],
) -> Iterator[Violation]:
    """Pro rata is on what each share had left, which a failure, dispute or loss makes unknown.

    A refund that fails and is paid after all may no longer fit the shares that it named. Nor
    may one that was lost, if the refunds that were not have since named the same money.
    """
    unnamed = Counter({name: share.captured for name, share in shares.items()})
    for refund in payment["refunds"]:
        call = taken.get(refund["id"])
        if call and refund["id"] not in lost and refund["status"] == "succeeded":
            unnamed.subtract(amounts_in(call.body))
    left = Counter({name: share.captured for name, share in shares.items()})
    is_known = is_in_order and not was_retried
    for refund in payment["refunds"]:
        parts, call = _with_rest(owner, refund, refund["amount"]), taken.get(refund["id"])
        if call and "splits" in call.body:
            asked = amounts_in(call.body)
            is_displaced = refund["id"] in lost and any(
                unnamed[x] < asked[x] <= shares[x].captured for x in asked if x in shares
            )
            is_right = amounts_in(refund) == asked or was_retried or is_displaced
        else:
            is_right = not (call and is_known) or _is_pro_rata(parts, left)
        if not is_right:
            yield Violation("P8", f"{refund['id']} has taken {parts} of {dict(left)}")
        left.subtract(parts)
        is_known &= refund["status"] == "succeeded"


def _charged_back_fairly(
    owner: str, payment: Json, shares: Mapping[str, Share], moves: int
) -> Iterator[Violation]:
    """Only the owner can lose more than its share, and only once every seller has lost all."""
    sellers = [share for name, share in shares.items() if name != owner]
    is_overdrawn = shares[owner].left < 0 and any(share.left for share in sellers)
    is_negative = any(min(x.refunded, x.disputed) < 0 for x in sellers)
    if is_overdrawn or is_negative or any(share.left < 0 for share in sellers):
        yield Violation("P3", f"{payment['id']} has been taken back unevenly: {shares}")
    elif moves and not payment["refunds"] and shares[owner].left > 0:
        borne = {name: share.disputed for name, share in shares.items()}
        weights = {name: share.captured for name, share in shares.items()}
        if not _is_pro_rata(borne, weights, slack=moves):
            yield Violation("P8", f"the chargebacks of {payment['id']} have taken {borne}")
