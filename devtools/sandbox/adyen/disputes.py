"""Adyen's Disputes API. It has no idempotency keys, and reports most refusals with HTTP 200."""

from base64 import b64decode
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from devtools.sandbox.adyen import modifications, requests
from devtools.sandbox.adyen.account import Account
from devtools.sandbox.adyen.errors import invalid
from devtools.sandbox.books import Dispute
from devtools.sandbox.evidence import File
from devtools.sandbox.parameters import Parameters
from devtools.sandbox.provider import Call
from devtools.sandbox.wire import Json, Request, Response, json_response

PATH = "/ca/services/DisputeService/v30/"

# By defense reason: its types of document, and how far each is required.
_REASONS = {
    "SupplyDefenseMaterial": {"DefenseMaterial": "Required", "TIDorInvoice": "Optional"},
    "CompellingEvidence": {
        "TIDorInvoice": "Required",
        "ProofOfDelivery": "OneOrMore",
        "CardholderCommunication": "OneOrMore",
    },
}
_BYTES_MAX = {"application/pdf": 2_000_000, "image/jpeg": 10_000_000, "image/tiff": 10_000_000}


class _Body(Parameters):
    model_config = ConfigDict(alias_generator=to_camel)


class _About(_Body):
    merchant_account_code: str
    dispute_psp_reference: str


class _Document(_Body):
    defense_document_type_code: str
    content_type: str
    content: str


class _Supply(_About):
    defense_documents: list[_Document] = Field(min_length=1)


class _Delete(_About):
    defense_document_type: str


class _Defend(_About):
    defense_reason_code: str


class _RefusedError(Exception):
    pass


def admit(account: Account, request: Request) -> Call:
    action = request.path.removeprefix(PATH)
    if request.method != "POST" or action not in _ACTIONS:
        raise invalid("000", "HTTP Status Response - Not Found", 404)
    model, act = _ACTIONS[action]
    given = requests.read(model, request.body)

    def work() -> Response:
        dispute = account.books.disputes.get(given.dispute_psp_reference)
        try:
            if dispute is None or dispute.charge.merchant_account != given.merchant_account_code:
                raise _RefusedError("Dispute not found.")
            if why := dispute.why_closed(account.world.now()):
                raise _RefusedError(why)
            more, result = act(account, dispute, given) or {}, {"success": True}
        except _RefusedError as error:
            return json_response(
                {"disputeServiceResult": {"success": False, "errorMessage": str(error)}}
            )
        return json_response({**more, "disputeServiceResult": result})

    return Call(work, "dispute" if action in ("defendDispute", "acceptDispute") else None)


def _is_satisfied(dispute: Dispute, reason: str) -> bool:
    given, types = {kind for kind, _ in dispute.files}, _REASONS[reason]
    choices = {kind for kind, level in types.items() if level == "OneOrMore"}
    required = {kind for kind, level in types.items() if level == "Required"}
    return required <= given and (not choices or bool(choices & given))


def _reasons(account: Account, dispute: Dispute, given: _About) -> Json:
    supplied = {kind for kind, _ in dispute.files}
    reasons = [
        {
            "defenseReasonCode": reason,
            "satisfied": _is_satisfied(dispute, reason),
            "defenseDocumentTypes": [
                {
                    "defenseDocumentTypeCode": kind,
                    "requirementLevel": level,
                    "available": kind in supplied,
                }
                for kind, level in types.items()
            ],
        }
        for reason, types in _REASONS.items()
    ]
    return {"defenseReasons": reasons}


def _supply(account: Account, dispute: Dispute, given: _Supply) -> None:
    """A second document of one type is kept beside the first, so that a test can see it."""
    files = []
    for document in given.defense_documents:
        kind = document.defense_document_type_code
        if not any(kind in types for types in _REASONS.values()):
            raise _RefusedError("Unknown defense document type.")
        try:
            file = File.of(b64decode(document.content, validate=True))
        except ValueError:
            raise _RefusedError("The content is not Base64.") from None
        if file.media_type != document.content_type or file.media_type not in _BYTES_MAX:
            raise _RefusedError("A defense document must be a PDF, JPG or TIFF file.")
        if file.size > _BYTES_MAX[document.content_type]:
            raise _RefusedError("The defense document is too large.")
        files.append((kind, file))
    dispute.files += tuple(files)


def _delete(account: Account, dispute: Dispute, given: _Delete) -> None:
    kept = tuple(each for each in dispute.files if each[0] != given.defense_document_type)
    if kept == dispute.files:
        raise _RefusedError("There is no such defense document.")
    dispute.files = kept


def _defend(account: Account, dispute: Dispute, given: _Defend) -> None:
    reason = given.defense_reason_code
    if reason not in _REASONS:
        raise _RefusedError("This defense reason does not apply to the dispute.")
    if not _is_satisfied(dispute, reason):
        raise _RefusedError("The required defense documents have not been supplied.")
    dispute.evidence, dispute.submissions = {"defense_reason": reason}, dispute.submissions + 1
    modifications.notify_dispute(account, dispute, "INFORMATION_SUPPLIED", "Pending")


def _accept(account: Account, dispute: Dispute, given: _About) -> None:
    account.books.decide_dispute(dispute, "lost")
    dispute.accepted = True
    modifications.notify_dispute(account, dispute, "DISPUTE_DEFENSE_PERIOD_ENDED", "Accepted")


_ACTIONS: dict[str, tuple[type[_About], Callable[[Account, Dispute, Any], Json | None]]] = {
    "retrieveApplicableDefenseReasons": (_About, _reasons),
    "supplyDefenseDocument": (_Supply, _supply),
    "deleteDisputeDefenseDocument": (_Delete, _delete),
    "defendDispute": (_Defend, _defend),
    "acceptDispute": (_About, _accept),
}
