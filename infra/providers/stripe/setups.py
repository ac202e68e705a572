"""Saving a card without a charge, by a setup intent. Its instruction has an amount of zero."""

from domain.core.values import SECOND
from domain.payments.providers import NOT_CONFIRMED, AttemptEvent, Instruction, ProviderResponse
from infra.providers.stripe.finder import ASSUMED_SKEW_SECONDS, MAX_PAGES
from infra.providers.stripe.objects import Card, Listed, Page, PaymentMethod, SetupIntent
from infra.providers.stripe.reader import Reader
from infra.providers.stripe.requests import WITH_CARD, object_path
from infra.providers.stripe.responses import UNCONFIRMED, decline, next_action
from infra.providers.transport import Deadline
from orchestration.providers import Call


def of_setup(instruction: Instruction, setup: SetupIntent) -> ProviderResponse:
    if instruction.action == "authorize":
        return _verification(setup)
    if setup.status == "canceled":
        return ProviderResponse(outcome="approved", provider_ref=setup.id)
    if setup.status == "succeeded":
        return ProviderResponse(outcome="declined", code="already_saved", provider_ref=setup.id)
    return ProviderResponse(outcome="absent", new_key_is_safe=True)


def report(setup: SetupIntent) -> AttemptEvent:
    return AttemptEvent(
        action="authorize",
        answer=_verification(setup),
        reference=setup.reference,
        approval_ref=setup.id,
        amount=0,
        currency=(setup.metadata and setup.metadata.currency) or "",
    )


async def read_state(reader: Reader, call: Call, deadline: Deadline) -> ProviderResponse:
    instruction = call.instruction
    setup_id = instruction.approval_ref or call.provider_ref or await _find(reader, call, deadline)
    if setup_id is None:
        return ProviderResponse(outcome="absent")
    path = object_path("setup_intents", setup_id)
    return of_setup(instruction, await reader.one(SetupIntent, path, WITH_CARD, deadline))


async def _find(reader: Reader, call: Call, deadline: Deadline) -> str | None:
    """Setup intents cannot be searched, but their customer's can be listed."""
    instruction = call.instruction
    query = {
        "customer": None if "customer" in (instruction.sealed or ()) else instruction.customer,
        "created[gte]": call.first_sent_at // SECOND - ASSUMED_SKEW_SECONDS,
    }
    pages = reader.pages(Page[Listed], "/v1/setup_intents", query, deadline, max_pages=MAX_PAGES)
    found = {each.reference: each.id async for page in pages for each in page}
    return found.get(instruction.reference)


def _verification(setup: SetupIntent) -> ProviderResponse:
    match setup.status:
        case "succeeded":
            method = setup.payment_method
            card = (method.card if isinstance(method, PaymentMethod) else None) or Card()
            return ProviderResponse(
                outcome="approved",
                provider_ref=setup.id,
                card_brand=card.brand,
                card_country=card.country,
                saved_token=method.id if isinstance(method, PaymentMethod) else method,
                authentication="unreported",
            )
        case "requires_action":
            action = next_action(setup)
            return ProviderResponse(
                outcome="requires_action", provider_ref=setup.id, next_action=action
            )
        case "processing":
            return ProviderResponse(outcome="pending", provider_ref=setup.id)
        case "canceled":
            return ProviderResponse(outcome="voided", provider_ref=setup.id)
        case "requires_payment_method" if setup.last_setup_error:
            declined = decline(setup.last_setup_error, None)
            return declined.model_copy(update={"provider_ref": setup.id})
        case status:
            code = NOT_CONFIRMED if status in UNCONFIRMED else "unknown_status"
            return ProviderResponse(outcome="unknown", code=code, provider_ref=setup.id)
