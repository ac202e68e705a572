"""Types for reading what a provider sends, so that nothing unchecked reaches the log."""

import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, StringConstraints

_TOKEN = r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,254}"
_is_token = re.compile(_TOKEN).fullmatch
MAX_CODE_LENGTH = 80
_is_code = re.compile(rf"(?!.{{{MAX_CODE_LENGTH + 1}}}){_TOKEN}").fullmatch


def token(value: object) -> str | None:
    """The value if it can be an id: no space, markup or control character, and not too long."""
    return value if isinstance(value, str) and _is_token(value) else None


def code(value: object) -> str | None:
    return value if isinstance(value, str) and _is_code(value) else None


def is_web_url(value: object) -> bool:
    """Whether a browser may be sent there: a `javascript:` address would run in the checkout."""
    return isinstance(value, str) and re.fullmatch(r"https?://[!-~]{1,8000}", value) is not None


def present(*ids: str | None) -> tuple[str, ...]:
    return tuple(filter(None, ids))


Id = Annotated[str, StringConstraints(pattern=f"^{_TOKEN}$")]
Code = Annotated[Id, StringConstraints(max_length=MAX_CODE_LENGTH)]
Count = Annotated[int, Field(ge=0, lt=2**63)]

# A malformed optional field is read as missing, so that it cannot hide the outcome.
MaybeId = Annotated[str | None, PlainValidator(token)]
MaybeCode = Annotated[str | None, PlainValidator(code)]


class Wire(BaseModel):
    """Providers add fields without a new version, so unknown ones are ignored."""

    model_config = ConfigDict(strict=True, extra="ignore", hide_input_in_errors=True)
