"""Lets an operator resolve a provider call whose outcome is unknown.

What the operator reports is first checked against our log and, if it can be read, the provider.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from domain.core.ids import is_id
from domain.core.policy import Policy
from domain.core.refusals import RefusalError, conflict, invalid, not_found
from domain.operations.consequences import Consequences
from domain.payments.attempt import Attempt
from domain.payments.operators import (
    ActionResult,
    CorrectProviderRef,
    DeclinedAs,
    ManualOutcome,
    ResolveUnknownOutcome,
    require_unknown,
)
from domain.payments.providers import ProviderResponse
from infra.event_store.folding import folded
from infra.event_store.routing import for_shard_of
from infra.inbox.controls import Operator
from infra.projector.reads import ShardStorage
from infra.providers.wire import token
from orchestration.ports import CommandBus
from orchestration.providers import Call, Provider
from projections.provider_refs import holders

# With these, a lookup by id says that the provider has no such object, or one of another amount.
_NOT_THIS_ONE = ("resource_missing", "amount_mismatch")
_AGREES: dict[ManualOutcome, tuple[str, ...]] = {
    "approved": ("approved",),
    "declined": ("declined", "absent"),
    "not_done": ("absent",),
}


class OperatorFinding(NamedTuple):
    """What an operator found at the provider."""

    outcome: ManualOutcome
    provider_ref: str | None = None
    captured: int = 0
    decline: DeclinedAs | None = None


@dataclass(frozen=True)
class UnknownOutcomes:
    """Resolves unknown outcomes for one operator, whose reason is stored as the evidence."""

    bus: CommandBus
    shards: Sequence[ShardStorage]
    providers: Mapping[str, Provider]
    policy: Policy
    by: Operator

    async def resolve(
        self, attempt_id: str, finding: OperatorFinding, *, dry_run: bool
    ) -> ActionResult:
        attempt, ref = await self._attempt(attempt_id), finding.provider_ref
        require_unknown(attempt, finding.outcome)
        if ref is not None:
            for holder in await self._others_with(attempt, ref):
                raise _ref_in_use(ref, holder)
        found = await self._look_up(attempt, attempt.provider_ref, ref)
        if found and found.outcome not in _AGREES[finding.outcome]:
            state = "never made" if found.outcome == "absent" else found.outcome
            code = f" ({found.code})" if found.code else ""
            raise conflict("provider_disagrees", f"{attempt.provider} shows it as {state}{code}.")
        confirmed = found if found and found.outcome != "absent" else None
        if confirmed and ref:
            ref = _same_object(attempt, ref, confirmed)
        command = ResolveUnknownOutcome(
            actor=self.by.actor,
            payment_id=attempt.payment_id,
            attempt_id=attempt.id,
            evidence=self.by.why,
            confirmed=confirmed,
            dry_run=dry_run,
            **finding._replace(provider_ref=ref)._asdict(),
        )
        return _with_notes(await self.bus.submit(command), _checked(attempt, found))

    async def correct(self, attempt_id: str, ref: str, *, dry_run: bool) -> ActionResult:
        attempt, notes = await self._attempt(attempt_id), []
        for holder in await self._others_with(attempt, ref):
            # Two typed ids may have been swapped, and one of them has to be corrected first.
            if not holder.ref_was_typed:
                raise _ref_in_use(ref, holder)
            notes.append(f"That id was typed for {holder.id} too. Correct that one next.")
        found = await self._look_up(attempt, None, ref)
        command = CorrectProviderRef(
            actor=self.by.actor,
            payment_id=attempt.payment_id,
            attempt_id=attempt.id,
            evidence=self.by.why,
            provider_ref=_same_object(attempt, ref, found) if found else ref,
            is_confirmed=found is not None,
            dry_run=dry_run,
        )
        result = await self.bus.submit(command)
        return _with_notes(result, _checked(attempt, found), *notes)

    async def _attempt(self, attempt_id: str) -> Attempt:
        if token(attempt_id) and is_id(attempt_id, "pay", "att", "cap", "ref"):
            async with for_shard_of(attempt_id, self.shards).database.pooled() as connection:
                if attempt := await folded(connection, attempt_id, Attempt):
                    return attempt
        raise not_found("attempt")

    async def _others_with(self, attempt: Attempt, ref: str) -> list[Attempt]:
        if token(ref) is None:
            detail = "A provider's id is made of letters, digits and `_.:-`."
            raise invalid("invalid_request", detail, "provider_ref")
        # At Stripe, a capture or void has the id of its authorization.
        own = (attempt.id, attempt.approval if attempt.action != "refund" else None)
        found = [x for shard in self.shards for x in await shard.reads.query(holders, [ref])]
        return [await self._attempt(holder) for _, holder in found if holder not in own]

    async def _look_up(
        self, attempt: Attempt, known: str | None, typed: str | None
    ) -> ProviderResponse | None:
        """The attempt's state at the provider, or None if that cannot be read now."""
        provider = self.providers.get(attempt.provider)
        if not (provider and provider.has_lookup):
            return None
        if provider.endpoint != attempt.instruction.endpoint:
            return None
        call = Call(
            instruction=attempt.instruction,
            timeout=self.policy.providers[attempt.provider].timeout,
            first_sent_at=attempt.first_sent_at or attempt.created_at,
            last_deadline=attempt.deadline or attempt.created_at,
            provider_ref=known,
        )
        found = await provider.look_up(call)
        if found.outcome != "unknown":
            return found
        if typed and typed != known:
            # A search by our reference can fail where one object can still be read.
            by_id = await provider.look_up(call._replace(provider_ref=typed))
            if by_id.code in _NOT_THIS_ONE:
                detail = f"{attempt.provider} has nothing of this amount with the id {typed}."
                raise invalid("wrong_provider_ref", detail, "provider_ref")
        return None


def _ref_in_use(ref: str, holder: Attempt) -> RefusalError:
    action = "authorization" if holder.action == "authorize" else holder.action
    detail = f"{ref} is the id of the {action} of {holder.payment_id} at {holder.provider}."
    return invalid("wrong_provider_ref", detail, "provider_ref")


def _same_object(attempt: Attempt, typed: str, found: ProviderResponse) -> str:
    """A dashboard may show a charge's id, where requests need its payment's."""
    if found.provider_ref and typed in (found.provider_ref, *found.aliases):
        return found.provider_ref
    theirs = f"the id {found.provider_ref}" if found.provider_ref else "nothing"
    detail = f"{attempt.provider} has {theirs} under our reference {attempt.id}, not {typed}."
    raise invalid("wrong_provider_ref", detail, "provider_ref")


def _checked(attempt: Attempt, found: ProviderResponse | None) -> str:
    if found:
        return f"This agrees with what {attempt.provider} shows."
    return f"{attempt.provider} cannot be asked about it, so this rests on your evidence alone."


def _with_notes(result: ActionResult, *notes: str) -> ActionResult:
    return result._replace(consequences=Consequences(notes).then(result.consequences))
