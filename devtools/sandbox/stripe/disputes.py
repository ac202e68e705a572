"""Uploading a dispute's files, submitting its evidence, and closing it."""

from email import message_from_bytes

from devtools.sandbox.books import Dispute
from devtools.sandbox.evidence import File
from devtools.sandbox.parameters import names
from devtools.sandbox.stripe import refunds, requests
from devtools.sandbox.stripe.account import Account
from devtools.sandbox.stripe.errors import invalid, no_such
from devtools.sandbox.wire import Request, Response, json_response

_FILE_FIELDS = names(
    "cancellation_policy customer_communication customer_signature duplicate_charge_documentation "
    "receipt refund_policy service_documentation shipping_documentation uncategorized_file"
)
_LONGEST = dict.fromkeys(
    names(
        "access_activity_log cancellation_policy_disclosure cancellation_rebuttal "
        "duplicate_charge_explanation product_description refund_policy_disclosure "
        "refund_refusal_explanation uncategorized_text"
    ),
    20_000,
) | dict.fromkeys(
    _FILE_FIELDS
    | names(
        "billing_address customer_email_address customer_name customer_purchase_ip service_date "
        "duplicate_charge_id shipping_address shipping_carrier shipping_date "
        "shipping_tracking_number"
    ),
    5_000,
)
_FILE_TYPES = {"application/pdf": "pdf", "image/jpeg": "jpg", "image/png": "png"}
_FILE_BYTES_MAX = 5_000_000
_EVIDENCE_BYTES_MAX = 4_500_000
_TEXT_LENGTH_MAX = 150_000


class UpdateDispute(requests.Expandable):
    unsupported = names("intended_submission_method")

    evidence: dict[str, str] = {}
    metadata: requests.Metadata | None = None
    submit: requests.Flag = True


def upload(account: Account, request: Request) -> Response:
    head = f"Content-Type: {request.headers.get('content-type', '')}\r\n\r\n"
    message = message_from_bytes(head.encode(errors="replace") + request.body)
    if not message.is_multipart():
        raise invalid("Files must be uploaded as multipart/form-data.")
    parts = {
        str(part.get_param("name", header="content-disposition")): part.get_payload(decode=True)
        for part in list(message.walk())[1:]
    }
    for name in sorted(parts.keys() ^ {"file", "purpose"}):
        code = "parameter_unknown" if name in parts else "parameter_missing"
        raise invalid("A file takes `file` and `purpose`.", code=code, param=name)
    content = parts["file"]
    if parts["purpose"] != b"dispute_evidence" or not isinstance(content, bytes):
        raise invalid("The sandbox plays only the purpose dispute_evidence.", param="purpose")
    file = File.of(content)
    if file.media_type not in _FILE_TYPES:
        raise invalid("Dispute evidence must be a PDF, JPEG or PNG file.", param="file")
    if file.size > _FILE_BYTES_MAX:
        raise invalid("The file is larger than 5 MB.", param="file")
    file_id = account.world.new_id("file")
    account.files[file_id] = file
    document = {"id": file_id, "object": "file", "created": int(account.world.now())}
    kind = _FILE_TYPES[str(file.media_type)]
    return json_response(
        document | {"purpose": "dispute_evidence", "size": file.size, "type": kind}
    )


def update(account: Account, dispute: Dispute, given: UpdateDispute) -> Dispute:
    """Unless `submit` is false, any evidence sends all that is staged to the bank."""
    if given.evidence and (why := dispute.why_closed(account.world.now())):
        raise invalid(why)
    for name, value in given.evidence.items():
        param = f"evidence[{name}]"
        if name not in _LONGEST:
            message = f"Received unknown parameter: {param}"
            raise invalid(message, code="parameter_unknown", param=param)
        if len(value) > _LONGEST[name]:
            raise invalid(f"{param} may have {_LONGEST[name]} characters.", param=param)
        if name in _FILE_FIELDS and value not in account.files:
            raise no_such("file", value, param)
    evidence = {**dispute.evidence, **given.evidence}
    files = [(name, account.files[evidence[name]]) for name in evidence if name in _FILE_FIELDS]
    if sum(map(len, evidence.values())) > _TEXT_LENGTH_MAX:
        raise invalid("The evidence's text is limited to 150,000 characters.", param="evidence")
    if sum(file.size for _, file in files) > _EVIDENCE_BYTES_MAX:
        raise invalid("The evidence's files are limited to 4.5 MB in all.", param="evidence")
    dispute.evidence, dispute.files = evidence, tuple(files)
    dispute.metadata = {**dispute.metadata, **(given.metadata or {})}
    dispute.submissions += bool(given.evidence and given.submit)
    account.emit("charge.dispute.updated", dispute)
    return dispute


def close(account: Account, dispute: Dispute) -> Dispute:
    if why := dispute.why_closed(account.world.now()):
        raise invalid(why)
    dispute.accepted = True
    return refunds.decide_dispute(account, dispute, "lost")
