"""The events of a response to a dispute. None of them holds any of the evidence."""

from domain.core.events import Change
from domain.core.values import Instant
from domain.disputes.response import DisputeResponse, ResponseKind
from domain.payments.payment import Dispute, Payment


class _DisputeChange(Change[Payment]):
    dispute_id: str

    def changed(self, dispute: Dispute) -> Dispute:
        raise NotImplementedError

    def apply(self, payment: Payment) -> Payment:
        disputes = (self.changed(x) if x.id == self.dispute_id else x for x in payment.disputes)
        return payment._replace(disputes=tuple(disputes))


class DeadlineApproaching(_DisputeChange):
    topic = "payment.dispute_deadline_approaching.v1"

    respond_by: Instant

    def changed(self, dispute: Dispute) -> Dispute:
        return dispute._replace(warned_of=self.respond_by)


class ResponseRequested(_DisputeChange):
    topic = "payment.dispute_response_requested.v1"

    kind: ResponseKind
    at: Instant
    evidence_id: str | None = None

    def changed(self, dispute: Dispute) -> Dispute:
        response = DisputeResponse(self.kind, self.at, dispute.round, self.evidence_id, self.at)
        return dispute._replace(responses=(*dispute.responses, response))


class _ResponseChange(_DisputeChange):
    """Only a dispute's last response can be pending."""

    def changed_response(self, response: DisputeResponse) -> DisputeResponse:
        raise NotImplementedError

    def changed(self, dispute: Dispute) -> Dispute:
        *earlier, last = dispute.responses
        return dispute._replace(responses=(*earlier, self.changed_response(last)))


class ResponseSent(_ResponseChange):
    """Recorded before its files are uploaded, and again before it is submitted."""

    topic = "payment.dispute_response_sent.v1"

    check_at: Instant
    """When to go on, if a crash loses the provider's answer."""

    def changed_response(self, response: DisputeResponse) -> DisputeResponse:
        unanswered = response.unanswered + (not response.is_uploading)
        return response._replace(
            tries=response.tries + 1, unanswered=unanswered, due_at=self.check_at
        )


class EvidenceUploaded(_ResponseChange):
    topic = "payment.dispute_evidence_uploaded.v1"

    file_refs: tuple[str, ...]
    at: Instant

    def changed_response(self, response: DisputeResponse) -> DisputeResponse:
        return response._replace(file_refs=self.file_refs, due_at=self.at, code=None)


class ResponseDelayed(_ResponseChange):
    topic = "payment.dispute_response_delayed.v1"

    code: str
    until: Instant
    not_carried_out: bool
    """The last submission provably did nothing."""

    def changed_response(self, response: DisputeResponse) -> DisputeResponse:
        unanswered = response.unanswered - self.not_carried_out
        return response._replace(code=self.code, due_at=self.until, unanswered=unanswered)


class ResponseEnded(_ResponseChange):
    topic = "payment.dispute_response_ended.v1"

    failure_code: str | None = None

    def changed_response(self, response: DisputeResponse) -> DisputeResponse:
        code = self.failure_code
        return response._replace(status="failed" if code else "succeeded", code=code, due_at=None)
