"""No message here ever quotes its input, which may be a card."""

from pydantic import ValidationError


class VaultError(Exception):
    """Something that the vault's operator must put right."""


class RefusalError(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code


def faults(error: ValidationError) -> str:
    """A name that we do not know is input too, so it is not repeated."""
    found = []
    for each in error.errors(include_input=False)[:10]:
        where = ".".join(map(str, each["loc"]))
        what = each["msg"].removeprefix("Value error, ")
        if each["type"] == "extra_forbidden":
            known = where.replace("_", "").replace(".", "").isalpha()
            where, what = where[:60] if known else "a field", "is not known here"
        found.append(f"{where}: {what}" if where else what)
    return "; ".join(found)
