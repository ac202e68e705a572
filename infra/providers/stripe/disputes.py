"""Responding to a dispute at Stripe: its files, its evidence, or closing it as lost."""

from hashlib import sha256

from pydantic import ValidationError

from domain.disputes.commands import DISPUTE_CLOSED, DisputeCall, DisputeResult
from domain.disputes.evidence import Defense, Evidence, EvidenceFile, EvidenceRules, format_name
from infra.providers.stripe.objects import Dispute, ErrorReply, Listed
from infra.providers.stripe.reader import Reader, ReadError
from infra.providers.stripe.requests import Form, encode, object_path
from infra.providers.transport import Deadline, NoReplyError, Reply, Transport, deadline_in

_LONG_TEXT = (
    "uncategorized_text product_description access_activity_log cancellation_policy_disclosure "
    "cancellation_rebuttal duplicate_charge_explanation refund_policy_disclosure "
    "refund_refusal_explanation"
)
_SHORT_TEXT = (
    "customer_name customer_email_address customer_purchase_ip billing_address shipping_address "
    "shipping_carrier shipping_tracking_number shipping_date service_date duplicate_charge_id"
)
_FILES = (
    "receipt shipping_documentation customer_communication customer_signature "
    "service_documentation refund_policy cancellation_policy duplicate_charge_documentation "
    "uncategorized_file"
)
_MAX_BYTES = 4_500_000
RULES = EvidenceRules(
    defenses=(Defense(None, dict.fromkeys(_FILES.split(), "optional"), "uncategorized_file"),),
    media_types=dict.fromkeys(("application/pdf", "image/jpeg", "image/png"), _MAX_BYTES),
    max_bytes=_MAX_BYTES,
    text_fields=dict.fromkeys(_LONG_TEXT.split(), 20_000)
    | dict.fromkeys(_SHORT_TEXT.split(), 5_000),
    max_text=150_000,
)
_FORM = "application/x-www-form-urlencoded"
_MOST_KEYS = 5


class StripeDisputes:
    def __init__(self, api: Transport, files: Transport) -> None:
        self._api = api
        self._files = files
        self._reader = Reader(api)

    async def close(self) -> None:
        await self._files.close()

    async def rules(self, call: DisputeCall) -> EvidenceRules:
        return RULES

    async def upload(self, call: DisputeCall, evidence: Evidence) -> DisputeResult:
        """A file that is uploaded twice does no harm: the bank gets only those that are named."""
        deadline, refs = deadline_in(call.timeout), []
        for file in evidence.files:
            body, content_type = _multipart(file)
            try:
                reply = await self._files.post(
                    "/v1/files", body, content_type=content_type, key=None, deadline=deadline
                )
                if reply.status != 200:
                    return _failure(reply)
                refs.append(Listed.model_validate_json(reply.body).id)
            except NoReplyError as error:
                return DisputeResult("not_processed", error.code)
            except ValidationError:
                return DisputeResult("not_processed", "unreadable_answer")
        return DisputeResult("done", file_refs=tuple(refs))

    async def submit(self, call: DisputeCall, evidence: Evidence) -> DisputeResult:
        refs = (call.response and call.response.file_refs) or ()
        fields = {**evidence.text}
        fields |= {str(file.type): ref for file, ref in zip(evidence.files, refs, strict=True)}
        form = {f"evidence[{name}]": value for name, value in fields.items()}
        # The reference tells our own submission from one that was made in the Dashboard.
        return await self._send(call, "", form | {"metadata[reference]": call.reference})

    async def accept(self, call: DisputeCall) -> DisputeResult:
        return await self._send(call, "/close", None)

    async def _send(self, call: DisputeCall, action: str, evidence: Form | None) -> DisputeResult:
        deadline, path = deadline_in(call.timeout), object_path("disputes", call.dispute_ref)
        body = encode({**evidence, "submit": "true"} if evidence else {}).encode()
        for number in range(_MOST_KEYS):
            if known := await self._result_so_far(call, path, deadline, evidence is not None):
                return known
            key = f"{call.reference}-{number}"
            try:
                reply = await self._api.post(
                    path + action, body, content_type=_FORM, key=key, deadline=deadline
                )
            except NoReplyError as error:
                return DisputeResult("unknown" if error.maybe_sent else "not_processed", error.code)
            if reply.status == 200:
                return DisputeResult("done")
            # Stripe replays a 500 for a day. The dispute shows whether that request did anything.
            if reply.status != 500 or reply.headers.get("Idempotent-Replayed") != "true":
                break
        return _failure(reply)

    async def _result_so_far(
        self, call: DisputeCall, path: str, deadline: Deadline, is_evidence: bool
    ) -> DisputeResult | None:
        try:
            dispute = await self._reader.one(Dispute, path, {}, deadline)
        except ReadError as error:
            is_gone = error.answer.code == "resource_missing"
            return DisputeResult("rejected" if is_gone else "not_processed", error.answer.code)
        if dispute.status.endswith("needs_response"):
            return None
        is_as_asked = (
            dispute.reference == call.reference if is_evidence else dispute.status == "lost"
        )
        return DisputeResult("done") if is_as_asked else DisputeResult("rejected", DISPUTE_CLOSED)


def _multipart(file: EvidenceFile) -> tuple[bytes, str]:
    """The file goes under the name of its type, since its own name may be anybody's text."""
    boundary, media_type = sha256(file.content).hexdigest(), str(file.media_type)
    name = f"{file.type}.{format_name(media_type).lower()}"
    head = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="purpose"\r\n\r\n'
        "dispute_evidence\r\n"
        f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n'
        f"Content-Type: {media_type}\r\n\r\n"
    )
    body = head.encode() + file.content + f"\r\n--{boundary}--\r\n".encode()
    return body, f"multipart/form-data; boundary={boundary}"


def _failure(reply: Reply) -> DisputeResult:
    try:
        error = ErrorReply.model_validate_json(reply.body).error
    except ValidationError:
        return DisputeResult("unknown", f"http_{reply.status}")
    if reply.status in (401, 403, 429):
        return DisputeResult("not_processed", error.code or f"http_{reply.status}")
    if reply.status in (400, 402, 404, 413) and error.type == "invalid_request_error":
        return DisputeResult("rejected", error.code or "refused_by_provider")
    return DisputeResult("unknown", error.code or f"http_{reply.status}")
