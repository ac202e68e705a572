"""An operator who gives lost splits again, from the platform's own record of what it asked for."""

from collections import Counter
from collections.abc import Iterator, Sequence

from devtools.simulation.model import Call, Json
from devtools.simulation.site import Site
from domain.core.ids import derive_id
from domain.merchants.merchant import Merchant
from domain.operations.approvals import Thresholds
from domain.operations.cases import Case, Resolution
from domain.payments.attempt import Attempt
from domain.payments.lost_shares import REFUND_SHARES_UNKNOWN, SHARES_UNKNOWN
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
                splits = _shares_of_one(site, state.attempt(case.opened.subject), requests)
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


def _shares_of_one(site: Site, capture: Attempt, requests: dict[str, Json]) -> tuple[Split, ...]:
    if "splits" in (asked := requests.get(capture.id, {})):
        return _splits(site, asked)
    order = requests[capture.payment_id]
    return scaled(_splits(site, order), order["amount"], capture.amount)


def _splits(site: Site, body: Json) -> tuple[Split, ...]:
    splits = []
    for split in body.get("splits", ()):
        models = for_shard_of(split["merchant_id"], site.databases[site.home]).models
        if seller := models.find(split["merchant_id"], Merchant):
            splits.append(
                Split(**split, pricing=seller.profile.pricing, reserve=seller.profile.reserve)
            )
    return tuple(splits)
