"""Checking a line's fee against the provider's contract."""

from dataclasses import replace

from domain.core.ids import PPM
from domain.core.money import share
from domain.core.policy import ProviderTerms
from domain.merchants.pricing import Pricing
from domain.payments.state import PaymentState
from domain.settlement.items import CAPTURES, REFUND_REVERSALS, REFUNDS, Item
from domain.settlement.lines import Line


def overcharge(
    terms: ProviderTerms, line: Line, item: Item, state: PaymentState, tolerance: int
) -> int:
    """Return how far the fee is above the range that the contract allows. Negative if below."""
    if line.type.endswith("externallywithinfo"):
        # Another acquirer charged this fee, under a contract that is not the provider's.
        return 0
    if method := state.payment.request.method_type:
        own = terms.methods.get(method)
        if state.payment.request.rules.flow != "card" and not (own and own.fee and line.gross > 0):
            # The fees of a bank's method have nothing to do with those of cards.
            return 0
        terms = replace(terms, fee=terms.fee_for(method))
    if item.kind in CAPTURES or item.kind == "debit_credited":
        excess = _on_capture(terms.fee, line, item)
    elif not line.fee and terms.refund_fee is None:
        return 0
    elif item.kind in ("chargeback", "chargeback_reversed"):
        excess = _on_dispute(terms.dispute_fee, line, item)
    else:
        excess = _on_return(terms, line, item, state)
    if abs(excess) <= tolerance:
        return 0
    # In a few currencies a provider counts in larger units than ISO 4217, and rounds to those.
    unit = next((u for u in (1, 10, 100) if not terms.cannot_carry(PPM + u, line.currency)), 1)
    return 0 if abs(excess) <= unit // 2 + tolerance else excess


def _is_given(contract: Pricing) -> bool:
    return bool(contract.rate_ppm) or any(contract.fixed.values())


def _outside(fee: int, least: int, most: int) -> int:
    return fee - min(max(fee, least), most)


def _on_capture(contract: Pricing, line: Line, capture: Item) -> int:
    excess = line.fee - contract.fee(line.gross, line.currency) if _is_given(contract) else 0
    if excess and capture.currency == line.currency:
        # The line may credit a whole authorization, and charge only for what was captured.
        return 0 if line.fee == contract.fee(capture.amount, line.currency) else excess
    return excess


def _on_dispute(contract: Pricing | None, line: Line, item: Item) -> int:
    """Its line may have no fee, since some providers bill that on a line of its own."""
    if contract is None or not line.fee:
        return 0
    agreed = contract.fee(abs(line.gross), line.currency)
    return line.fee - agreed if item.kind == "chargeback" else _outside(line.fee, -agreed, 0)


def _on_return(terms: ProviderTerms, line: Line, item: Item, state: PaymentState) -> int:
    """A refund or reversal may return the capture's fee, in full or in part."""
    if terms.refund_fee is None and not _is_given(terms.fee):
        return 0
    size = abs(line.gross)
    # Convert the charge to the line's currency, at the line's own rate.
    charged = share(state.attempt(item.approval).amount, size, abs(item.amount) or 1)
    # Without a contract for captures, we know only that the fee was less than the charge.
    returnable = terms.fee.fee(charged, line.currency) if _is_given(terms.fee) else charged
    agreed = terms.refund_fee.fee(size, line.currency) if terms.refund_fee else 0
    if item.kind in REFUNDS:
        return _outside(line.fee, agreed - returnable, agreed)
    if item.kind in REFUND_REVERSALS:
        return _outside(line.fee, -agreed, returnable)
    return _outside(line.fee, -returnable, 0)
