"""Several captures of one payment intent.

Stripe gives a capture no id, and reports only their total. So each of ours leaves a key in the
intent's metadata, in the request that makes it. That shows whether one with an unknown outcome
has run, and brings each back after a loss of data.
"""

import re

from domain.core.ids import is_id
from domain.payments.providers import CaptureReport, Instruction, ProviderResponse
from infra.providers.stripe.objects import UNITS, Intent

_MARK = re.compile(r"amount=([0-9]{1,12}) splits=([0-9]{1,3})( final)?")


def form(instruction: Instruction) -> dict[str, str | int | None]:
    amount = UNITS.to_wire(instruction.amount, instruction.currency)
    mark = f"amount={amount} splits={instruction.split or 0}"
    return {
        "amount_to_capture": amount,
        "final_capture": None if instruction.final else "false",
        f"metadata[{instruction.reference[:40]}]": f"{mark} final" if instruction.final else mark,
    }


def _marked(intent: Intent) -> dict[str, CaptureReport]:
    """The marks can be edited in the dashboard, so they count only if the total covers them."""
    marks = {
        key: CaptureReport(
            reference=key,
            amount=UNITS.from_wire(int(mark[1]), intent.currency),
            splits=int(mark[2]),
            final=bool(mark[3]),
        )
        for key, value in ((intent.metadata and intent.metadata.model_extra) or {}).items()
        if (mark := _MARK.fullmatch(str(value))) and int(mark[1])
    }
    received = UNITS.from_wire(intent.amount_received, intent.currency)
    return marks if sum(each.amount for each in marks.values()) <= received else {}


def with_totals(response: ProviderResponse, intent: Intent) -> ProviderResponse:
    """Adds all that is captured of an intent that was made for several captures."""
    if not (intent.metadata and intent.metadata.multiple_captures):
        return response
    ours = tuple(each for key, each in _marked(intent).items() if is_id(key, "cap"))
    ended = intent.status == "succeeded" or None
    return response.model_copy(update={"captures": ours, "hold_ended": ended})


def outcome(instruction: Instruction, intent: Intent) -> tuple[bool, str | None] | None:
    """Whether this capture has run, or why it never can. None if its intent does not show that."""
    if own := _marked(intent).get(instruction.reference[:40]):
        return (True, None) if own.amount == instruction.amount else (False, "already_captured")
    return (False, "hold_released") if intent.status == "succeeded" else None
