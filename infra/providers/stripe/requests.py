"""Builds the path and form body for an instruction. Equal instructions give equal bytes."""

import re
from collections.abc import Mapping
from urllib.parse import quote, quote_plus

from domain.payments.providers import Instruction
from infra.providers.stripe import captures
from infra.providers.stripe.methods import with_method
from infra.providers.stripe.objects import UNITS
from infra.providers.vaulted import placeholder
from orchestration.checkout_details import CheckoutDetails

Form = Mapping[str, str | int | None]

WITH_CHARGE = {"expand[0]": "latest_charge"}
WITH_CARD = {"expand[0]": "payment_method"}
_CARD = "payment_method_options[card]"
_needs_no_escape = re.compile(r"[A-Za-z0-9_.~-]*").fullmatch


def encode(form: Form) -> str:
    """Escapes only values. Field names keep their brackets, as in Stripe's own libraries."""
    pairs = [(name, str(value)) for name, value in form.items() if value is not None]
    return "&".join(
        [f"{name}={text if _needs_no_escape(text) else quote_plus(text)}" for name, text in pairs]
    )


def object_path(collection: str, object_id: str) -> str:
    return f"/v1/{collection}/{quote(object_id, safe='')}"


def request(instruction: Instruction, shopper: CheckoutDetails | None = None) -> tuple[str, bytes]:
    path, form = _path_and_form(instruction)
    if instruction.method:
        form = with_method(dict(form), instruction, shopper or CheckoutDetails())
    return path, encode(form).encode()


def refunded(instruction: Instruction) -> Form:
    """Identifies what to refund. An imported or reconciled payment may have only a charge id."""
    ref = instruction.approval_ref or ""
    return {"charge" if ref.startswith(("ch_", "py_")) else "payment_intent": ref}


def _path_and_form(instruction: Instruction) -> tuple[str, Form]:
    if instruction.only_saves_card and instruction.action == "authorize":
        return "/v1/setup_intents", _setup(instruction)
    if instruction.only_saves_card:
        return f"{object_path('setup_intents', instruction.approval_ref or '')}/cancel", {}
    if instruction.action == "authorize":
        return "/v1/payment_intents", _authorization(instruction)
    if instruction.action == "refund":
        return "/v1/refunds", {
            **refunded(instruction),
            "amount": UNITS.to_wire(instruction.amount, instruction.currency),
            **_metadata(instruction),
        }
    intent = object_path("payment_intents", instruction.approval_ref or "")
    if instruction.remainder:
        return f"{intent}/capture", {"amount_to_capture": 0, "final_capture": "true", **WITH_CHARGE}
    if instruction.multiple_captures:
        return f"{intent}/capture", {**captures.form(instruction), **WITH_CHARGE}
    if instruction.action == "void":
        return f"{intent}/cancel", WITH_CHARGE
    return f"{intent}/capture", {
        "amount_to_capture": UNITS.to_wire(instruction.amount, instruction.currency),
        # A capture has no id, so only this distinguishes ours from another of the same amount.
        "metadata[capture_reference]": instruction.reference,
        "metadata[capture_split]": instruction.split,
        **WITH_CHARGE,
    }


def _authorization(instruction: Instruction) -> Form:
    form: dict[str, str | int | None] = {
        "amount": UNITS.to_wire(instruction.amount, instruction.currency),
        "currency": instruction.currency.lower(),
        **_payment_method(instruction),
        "customer": instruction.customer,
        "confirm": "true",
        # Stripe's default, automatic_async, answers before the balance transaction exists.
        "capture_method": "automatic" if instruction.capture else "manual",
        "allowed_payment_method_types[0]": "card",
        "on_behalf_of": instruction.account,
        "statement_descriptor_suffix": instruction.descriptor,
        **_metadata(instruction),
        **WITH_CHARGE,
    }
    if instruction.return_url:
        form["return_url"] = instruction.return_url
    else:
        form["error_on_requires_action"] = "true"
    if instruction.multiple_captures:
        form[f"{_CARD}[request_multicapture]"] = "if_available"
        form["metadata[multiple_captures]"] = "true"
    if instruction.challenge:
        form[f"{_CARD}[request_three_d_secure]"] = "challenge"
    if instruction.initiator != "shopper":
        form["off_session"] = "true"
        form[f"{_CARD}[stored_credential_usage]"] = instruction.initiator
    elif instruction.save_for == "shopper":
        form["setup_future_usage"] = "on_session"
    elif instruction.save_for:
        form["setup_future_usage"] = "off_session"
        form[f"{_CARD}[setup_credential_usage]"] = instruction.save_for
    return form


def _setup(instruction: Instruction) -> Form:
    is_on_session = instruction.save_for == "shopper"
    return {
        "payment_method": instruction.token,
        "customer": instruction.customer,
        "confirm": "true",
        "allowed_payment_method_types[0]": "card",
        "usage": "on_session" if is_on_session else "off_session",
        "on_behalf_of": instruction.account,
        "return_url": instruction.return_url,
        f"{_CARD}[request_three_d_secure]": "challenge" if instruction.challenge else None,
        f"{_CARD}[setup_credential_usage]": None if is_on_session else instruction.save_for,
        **_metadata(instruction),
        # A setup intent has no currency, and its events must name the request's.
        "metadata[currency]": instruction.currency,
        **WITH_CARD,
    }


def _payment_method(instruction: Instruction) -> Form:
    if instruction.vaulted is None:
        return {"payment_method": instruction.token}
    card, with_cvc = "payment_method_data[card]", instruction.cvc_until is not None
    parts = {f"{card}[{part}]": part for part in ("exp_month", "exp_year")}
    if instruction.vaulted == "card":
        parts[f"{card}[number]"] = "number"
        if with_cvc:
            parts[f"{card}[cvc]"] = "cvc"
    else:
        parts[f"{card}[last4]"] = "last4"
        parts |= {f"{card}[network_token][{p}]": p for p in ("number", "exp_month", "exp_year")}
        if with_cvc:
            parts[f"{_CARD}[network_token][cryptogram]"] = "cryptogram"
            parts[f"{_CARD}[network_token][electronic_commerce_indicator]"] = "eci"
    form: dict[str, str | None] = {name: placeholder(part) for name, part in parts.items()}
    if instruction.initiator != "shopper":
        # Stripe has not stored this card, so it has no network transaction id of its own.
        form[f"{_CARD}[mit_exemption][network_transaction_id]"] = instruction.network_transaction_id
    return {"payment_method_data[type]": "card", **form}


def _metadata(instruction: Instruction) -> Form:
    return {
        "metadata[payment_id]": instruction.payment_id,
        "metadata[reference]": instruction.reference,
        "metadata[order]": instruction.order,
        "metadata[split]": instruction.split,
    }
