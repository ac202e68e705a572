"""Above a threshold, money moves only once a second named person has approved it."""

from collections.abc import Mapping
from unicodedata import normalize

from domain.pricing import ANY_CURRENCY
from domain.refusals import RefusalError, invalid
from domain.values import Value

MAX_NAME_LENGTH = 100

ACCOUNT = "operator:"
"""How a console account's actor begins. It signs with that, while any other name was only typed."""

DEFAULT_THRESHOLD = 10_000
"""In minor units: 100.00 dollars, euros or pounds, and a small sum in every other currency."""


class Thresholds(Value):
    limits: dict[str, int] = {}
    """The most that one person may move alone, by currency. `*` stands for the unnamed ones."""

    def limit(self, currency: str) -> int:
        return self.limits.get(currency, self.limits.get(ANY_CURRENCY, DEFAULT_THRESHOLD))

    def need_second(self, amounts: Mapping[str, int]) -> bool:
        """Whether any currency's amount, in either direction, is above its threshold."""
        return any(abs(amount) > self.limit(currency) for currency, amount in amounts.items())


def person(name: str, field: str = "by") -> str:
    """A name as it is stored."""
    tidy = " ".join(name.split())
    if not _letters(tidy) or not tidy.isprintable() or len(tidy) > MAX_NAME_LENGTH:
        detail = f"{field}: must name a person, in at most {MAX_NAME_LENGTH} printable characters"
        raise invalid("invalid_request", detail, field)
    return tidy


def signer(name: str, actor: str) -> str:
    """A name as it is stored. Refuses an account's, unless that account is the one that acts."""
    by = person(name)
    if by.startswith(ACCOUNT) and by != actor:
        detail = f"by: only the console signs with {ACCOUNT!r}. Give your own name"
        raise invalid("invalid_request", detail, "by")
    return by


def same_person(one: str, other: str) -> bool:
    """Letter case, accents, punctuation and the order of words do not make another person."""
    ours, theirs = (_letters(name.removeprefix(ACCOUNT)) for name in (one, other))
    return sorted(ours) == sorted(theirs) or "".join(ours) == "".join(theirs)


def second_approver(proposer: str, approver: str, field: str = "by") -> str:
    """The approver's name as it is stored. Refuses the proposer."""
    name = person(approver, field)
    if same_person(proposer, name):
        detail = f"{proposer} proposed this, so somebody else must approve it."
        raise RefusalError("forbidden", "second_approver_needed", detail, field)
    return name


def _letters(name: str) -> list[str]:
    words = normalize("NFKD", name).casefold().replace(",", " ").replace(".", " ").split()
    return [kept for word in words if (kept := "".join(filter(str.isalnum, word)))]
