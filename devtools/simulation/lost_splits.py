"""An operator who gives lost splits again, from the platform's own record of what it asked for."""

from collections import Counter
from collections.abc import Iterator, Sequence

from devtools.simulation.model.evidence import Call, Json
from devtools.simulation.site import Site
from domain.core.ids import derive_id
from domain.merchants.merchant import Merchant
from domain.operations.approvals import Thresholds
from domain.operations.cases import Case, Resolution
from domain.payments.capture_events import hold_of
from domain.payments.hold import Capture, Hold
from domain.payments.lost_shares import REFUND_SHARES_UNKNOWN, SHARES_UNKNOWN
from domain.payments.multiple_captures import requested_splits
from domain.payments.payment import Payment
from domain.payments.providers import read_reference
from domain.payments.share_events import division_of
from domain.payments.state import PaymentState, operation_status
from domain.settlement.cases import ProposeResolution
from domain.transfers.splits import Split, scaled
from infra.event_store.routing import for_shard_of

_NO_SECOND_APPROVER = Thresholds(limits={"*": 10**9})


def chores(site: Site, calls: Sequence[Call]) -> Iterator[ProposeResolution]:
    for database in site.databases[site.home]:
        for case in database.models.all(Case):
            if not case.is_open or case.opened.kind not in (SHARES_UNKNOWN, REFUND_SHARES_UNKNOWN):
                continue
            requests = {
                derive_id(call.kind[:3], call.merchant, call.key, callers_key=True): call.body
                for call in calls
                if call.key and call.kind in ("pay", "capture", "refund")
            }
            state = database.models.payment_state(case.opened.payment_id or "")
            if case.opened.kind == SHARES_UNKNOWN and state.payment.hold:
                splits = _shares_of_one(site, state.payment, case.opened.subject, requests)
            elif case.opened.kind == SHARES_UNKNOWN:
                splits = _shares(site, state, requests)
            elif state.payment.hold and state.payment.lost_shares:
                # Which shares a refund can take from is known once every capture has its splits.
                continue
            elif operation_status(state.attempt(case.opened.subject)) == "failed":
                splits = ()
            else:
                splits = _splits(site, requests.get(case.opened.subject, {}))
                splits = () if _is_taken_by_others(state, splits) else splits
            yield ProposeResolution(
                case_id=case.id,
                resolution=Resolution(
                    action="split" if splits else "dismiss", splits=splits or None
                ),
                by="Operator",
                why="The platform's record of the order.",
                thresholds=_NO_SECOND_APPROVER,
            )


def _is_taken_by_others(state: PaymentState, splits: Sequence[Split]) -> bool:
    """Whether refunds that the log has, with their splits, leave too little for a lost one."""
    parts = division_of(state.payment).parts if state.payment.division else {}
    left = Counter({seller: part.split.amount for seller, part in parts.items()})
    for each in state.attempts:
        if each.action == "refund" and each.asked and operation_status(each) == "succeeded":
            left.subtract({x.merchant_id: x.amount for x in each.asked.splits or ()})
    return any(x.merchant_id in parts and x.amount > left[x.merchant_id] for x in splits)


def _shares(site: Site, state: PaymentState, requests: dict[str, Json]) -> tuple[Split, ...]:
    """The provider's dashboard shows which request made the capture."""
    payment, approval = state.payment, state.attempt(state.payment.approval or "")
    charge = site.providers.by_name[approval.provider].find_charge(approval.provider_ref or "")
    reference, _ = read_reference(charge.capture.reference if charge and charge.capture else None)
    asked = requests.get(reference or payment.captured_by or "", {})
    asked = asked if "splits" in asked else requests[payment.id]
    return scaled(_splits(site, asked), asked.get("amount", payment.captured), payment.captured)


def _shares_of_one(
    site: Site, payment: Payment, capture_id: str, requests: dict[str, Json]
) -> tuple[Split, ...]:
    """A capture without splits had its part of what the earlier ones had left of the payment's."""
    if "splits" in (asked := requests.get(capture_id, {})):
        return _splits(site, asked)
    order, hold = requests[payment.id], hold_of(payment)
    captures = {x.id: x for x in hold.captures if x.stands or x.id == capture_id}
    request = payment.request.model_copy(update={"splits": _splits(site, order)})
    earlier: list[Capture] = []

    def next_part(amount: int) -> tuple[Split, ...]:
        so_far = Hold(order["amount"], tuple(earlier))
        requested = payment.requested.model_copy(update={"request": request})
        return requested_splits(payment._replace(requested=requested, hold=so_far), amount)

    # Captures come back from a provider in any order, but the platform knows its own.
    in_order = [name for name in {**requests, **captures} if name in captures]
    for name in in_order[: in_order.index(capture_id)]:
        splits = _splits(site, requests.get(name, {})) or next_part(captures[name].amount)
        earlier.append(captures[name]._replace(splits=splits))
    return next_part(captures[capture_id].amount)


def _splits(site: Site, body: Json) -> tuple[Split, ...]:
    splits = []
    for split in body.get("splits", ()):
        models = for_shard_of(split["merchant_id"], site.databases[site.home]).models
        if seller := models.find(split["merchant_id"], Merchant):
            splits.append(
                Split(**split, pricing=seller.profile.pricing, reserve=seller.profile.reserve)
            )
    return tuple(splits)
