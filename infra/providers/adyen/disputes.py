"""Responding to a dispute through Adyen's Disputes API.

That API has no idempotency keys, and cannot read a dispute. But it offers defense reasons only
while a dispute can be defended, and it refuses a second response.
"""

from base64 import b64encode
from typing import Any

import orjson
import structlog
from pydantic import Field, ValidationError
from yarl import URL

from domain.disputes.commands import DisputeCall, DisputeResult
from domain.disputes.evidence import MAX_BYTES, Defense, Evidence, EvidenceRules, Requirement
from infra.providers.transport import Deadline, NoReplyError, Transport, deadline_in
from infra.providers.wire import Code, Wire
from orchestration.providers import ProviderUnreachableError

log = structlog.get_logger()

_PATH = "/ca/services/DisputeService/v30"
_MEDIA_TYPES = {"application/pdf": 2_000_000, "image/jpeg": 10_000_000, "image/tiff": 10_000_000}
_REQUIREMENTS: dict[str, Requirement] = {
    "Required": "required",
    "OneOrMore": "one_or_more",
    "AlternativeRequired": "instead_of_all",
}
_LONGEST_MESSAGE = 200


def disputes_url(checkout_url: str, *, live: bool) -> str:
    """Adyen has a host of its own for this API. A sandbox or a proxy serves it beside Checkout."""
    if (URL(checkout_url).host or "").endswith((".adyen.com", ".adyenpayments.com")):
        return f"https://ca-{'live' if live else 'test'}.adyen.com{_PATH}"
    return checkout_url.rpartition("/")[0].removesuffix("/checkout") + _PATH


class _DocumentType(Wire):
    code: Code = Field(alias="defenseDocumentTypeCode")
    level: str = Field(alias="requirementLevel")
    available: bool


class _Reason(Wire):
    code: Code = Field(alias="defenseReasonCode")
    documents: list[_DocumentType] = Field(default=[], alias="defenseDocumentTypes")

    def defense(self) -> Defense:
        """What Adyen has already, perhaps from the Customer Area, need not be given again."""
        met = {x.level for x in self.documents if x.available and x.level != "Required"}
        types: dict[str, Requirement] = {
            each.code: "optional"
            if each.available or each.level in met
            else _REQUIREMENTS.get(each.level, "optional")
            for each in self.documents
        }
        needed = [each.code for each in self.documents if each.level == "Required"] or list(types)
        return Defense(self.code, types, needed[0] if len(needed) == 1 else None)


class _Result(Wire):
    success: bool
    message: str = Field(default="", alias="errorMessage")


class _Answer(Wire):
    result: _Result = Field(alias="disputeServiceResult")
    reasons: list[_Reason] = Field(default=[], alias="defenseReasons")


class _FailedError(Exception):
    def __init__(self, result: DisputeResult) -> None:
        self.result = result


class AdyenDisputes:
    def __init__(self, transport: Transport, account: str) -> None:
        self._transport = transport
        self._account = account

    async def close(self) -> None:
        await self._transport.close()

    async def rules(self, call: DisputeCall) -> EvidenceRules | None:
        try:
            reasons = await self._reasons(call, deadline_in(call.timeout))
        except _FailedError as error:
            if error.result.outcome in ("closed", "rejected"):
                return None
            raise ProviderUnreachableError(error.result.code) from None
        return EvidenceRules(tuple(each.defense() for each in reasons), _MEDIA_TYPES, MAX_BYTES)

    async def upload(self, call: DisputeCall, evidence: Evidence) -> DisputeResult:
        deadline = deadline_in(call.timeout)
        try:
            reasons = await self._reasons(call, deadline)
            there = {x.code for each in reasons for x in each.documents if x.available}
            for file in evidence.files:
                # An earlier try may have left it there, and the bank must not get it twice.
                if file.type in there:
                    await self._ask(
                        "deleteDisputeDefenseDocument",
                        call,
                        deadline,
                        defenseDocumentType=file.type,
                    )
                document = {
                    "defenseDocumentTypeCode": file.type,
                    "contentType": file.media_type,
                    "content": b64encode(file.content).decode(),
                }
                await self._ask(
                    "supplyDefenseDocument", call, deadline, defenseDocuments=[document]
                )
        except _FailedError as error:
            return error.result
        return DisputeResult("done")

    async def submit(self, call: DisputeCall, evidence: Evidence) -> DisputeResult:
        deadline = deadline_in(call.timeout)
        try:
            await self._reasons(call, deadline)
            await self._defend(call, deadline, evidence.defense_reason)
        except _FailedError as error:
            return error.result
        return DisputeResult("done")

    async def _defend(self, call: DisputeCall, deadline: Deadline, reason: str | None) -> None:
        try:
            await self._ask("defendDispute", call, deadline, defenseReasonCode=reason)
        except _FailedError as error:
            if error.result.outcome == "closed":
                # If it can still be defended, an earlier try of ours was not the cause.
                await self._reasons(call, deadline)
                error.result = error.result._replace(outcome="rejected")
            raise

    async def accept(self, call: DisputeCall) -> DisputeResult:
        try:
            await self._ask("acceptDispute", call, deadline_in(call.timeout))
        except _FailedError as error:
            return error.result
        return DisputeResult("done")

    async def _reasons(self, call: DisputeCall, deadline: Deadline) -> list[_Reason]:
        try:
            answer = await self._ask("retrieveApplicableDefenseReasons", call, deadline)
        except _FailedError as error:
            if error.result.outcome == "unknown":
                # This request only reads.
                error.result = error.result._replace(outcome="not_processed")
            raise
        if not answer.reasons:
            raise _FailedError(DisputeResult("closed"))
        return answer.reasons

    async def _ask(
        self, action: str, call: DisputeCall, deadline: Deadline, **fields: Any
    ) -> _Answer:
        account = call.account or self._account
        body = {"merchantAccountCode": account, "disputePspReference": call.dispute_ref, **fields}
        try:
            reply = await self._transport.post(
                f"/{action}",
                orjson.dumps(body),
                content_type="application/json",
                key=None,
                deadline=deadline,
            )
        except NoReplyError as error:
            result = DisputeResult("unknown" if error.maybe_sent else "not_processed", error.code)
            raise _FailedError(result) from None
        code = f"http_{reply.status}"
        if reply.status in (401, 403, 429):
            raise _FailedError(DisputeResult("not_processed", code))
        if reply.status in (400, 413, 422):
            raise _FailedError(DisputeResult("closed", "refused_by_provider"))
        try:
            answer = _Answer.model_validate_json(reply.body)
        except ValidationError:
            raise _FailedError(DisputeResult("unknown", code)) from None
        if not answer.result.success:
            # Adyen gives no code, and its prose may not enter the event log.
            why = answer.result.message[:_LONGEST_MESSAGE]
            log.warning("dispute_request_refused", dispute=call.dispute_ref, call=action, why=why)
            raise _FailedError(DisputeResult("closed", "refused_by_provider"))
        return answer
