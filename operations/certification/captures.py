"""The flow that captures one hold twice, releases the rest and refunds both captures."""

from collections.abc import Awaitable, Callable
from typing import Any

from domain.payments.providers import ProviderResponse

Perform = Callable[..., Awaitable[ProviderResponse]]
"""Sends an action with these fields, and waits for its result."""

FIX = (
    "Ask the provider's support to enable several captures of one payment on this account, "
    "or set `multiple_captures = false`."
)
SWITCH_ON = (
    "Run `counterfoil provider add {} --update --multiple-captures`, and `counterfoil reload`."
)


async def capture_in_parts(perform: Perform, token: str, part: int) -> ProviderResponse | None:
    """Returns the first result that was not an approval."""
    hold = await perform("authorize", token=token, amount=3 * part, multiple_captures=True)
    if hold.outcome != "approved":
        return hold
    of_hold: dict[str, Any] = {"approval_ref": hold.provider_ref}
    captured, refusal = 0, None
    while captured < 2 * part and refusal is None:
        result = await perform("capture", multiple_captures=True, **of_hold)
        if result.outcome == "approved":
            captured += part
        else:
            refusal = result
    release = await perform("void", remainder=bool(captured) or None, **of_hold)
    if captured:
        await perform("refund", amount=captured, **of_hold)
    return refusal or (None if release.outcome == "approved" else release)
