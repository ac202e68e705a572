"""What makes an instruction impossible to send to any provider."""

from domain.providers import Answer, Instruction
from infra.providers.wire import token

MAX_REFERENCE_LENGTH = 60


def flaw_in(instruction: Instruction) -> str | None:
    reference = instruction.reference
    if not token(reference) or len(reference) > MAX_REFERENCE_LENGTH:
        return "bad_reference"
    if instruction.action == "authorize":
        return None if instruction.token else "no_token"
    return None if token(instruction.approval_ref) else "no_approval_ref"


def rejected(code: str | None) -> Answer:
    return Answer(outcome="rejected", code=code)
