"""Evidence for a dispute, and its check against what the provider takes."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from domain.core.card_numbers import refuse_card_numbers
from domain.core.refusals import RefusalError, invalid

MAX_BYTES = 10_000_000
"""Of all the files of one response. A provider may take less."""
MAX_FILES = 12

Requirement = Literal["required", "one_or_more", "optional", "instead_of_all"]

_SIGNATURES = {
    b"%PDF-": "application/pdf",
    b"\xff\xd8\xff": "image/jpeg",
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"II*\0": "image/tiff",
    b"MM\0*": "image/tiff",
}


class EvidenceFile(NamedTuple):
    type: str | None
    """What it proves, in the provider's words."""
    name: str | None
    content: bytes

    @property
    def media_type(self) -> str | None:
        """A file's first bytes say what it is. Its name may be wrong."""
        found = (kind for start, kind in _SIGNATURES.items() if self.content.startswith(start))
        return next(found, None)


class Evidence(NamedTuple):
    text: Mapping[str, str] = {}
    files: tuple[EvidenceFile, ...] = ()
    defense_reason: str | None = None

    def __repr__(self) -> str:
        return "Evidence(...)"


class Defense(NamedTuple):
    """One way to defend a dispute. A provider without defense reasons has one, with no reason."""

    reason: str | None
    file_types: Mapping[str, Requirement]
    default_file_type: str | None = None


class EvidenceRules(NamedTuple):
    """What a provider takes for one dispute."""

    defenses: tuple[Defense, ...]
    media_types: Mapping[str, int]
    """Each with the largest size of one such file, in bytes."""
    max_bytes: int
    text_fields: Mapping[str, int] = {}
    """Each with its greatest length."""
    max_text: int = 0


def format_name(media_type: str) -> str:
    return media_type.partition("/")[2].upper()


def checked(evidence: Evidence, rules: EvidenceRules, provider: str) -> Evidence:
    """Refuse what the provider would, or return the evidence with its defaults filled in."""
    _check_text(evidence.text, rules, provider)
    if not (evidence.text or evidence.files):
        raise _refusal("files", "give some evidence. It can be submitted only once")
    defense = _defense(evidence.defense_reason, rules, provider)
    files = tuple(x._replace(type=x.type or defense.default_file_type) for x in evidence.files)
    for number, file in enumerate(files):
        _check_file(file, f"files.{number}", defense, rules, provider)
    if (size := sum(len(each.content) for each in files)) > rules.max_bytes:
        raise _refusal("files", f"they have {size:,} bytes, and may have {rules.max_bytes:,}")
    given = Counter(each.type for each in files)
    if twice := [str(kind) for kind, count in given.items() if count > 1]:
        raise _refusal("files", f"give one file of each type: combine those of type {twice[0]}")
    if lacking := _lacking(defense, {kind for kind in given if kind}):
        raise _refusal("files", f"this defense needs a file of type {lacking}")
    return Evidence(evidence.text, files, defense.reason)


def _refusal(field: str, why: str) -> RefusalError:
    return invalid("invalid_evidence", f"{field}: {why}", field)


def _check_text(text: Mapping[str, str], rules: EvidenceRules, provider: str) -> None:
    if text and not rules.text_fields:
        raise _refusal("text", f"{provider} takes only files. Put the text in a PDF")
    refuse_card_numbers({"text": dict(text)})
    for name, value in text.items():
        if name not in rules.text_fields:
            raise _refusal("text", f"{provider} takes only {', '.join(rules.text_fields)}")
        if len(value) > rules.text_fields[name]:
            raise _refusal(f"text.{name}", f"may have {rules.text_fields[name]:,} characters")
    if sum(map(len, text.values())) > rules.max_text:
        raise _refusal("text", f"all of it may have {rules.max_text:,} characters")


def _defense(reason: str | None, rules: EvidenceRules, provider: str) -> Defense:
    for each in rules.defenses:
        if each.reason == reason or (reason is None and len(rules.defenses) == 1):
            return each
    if reasons := [each.reason for each in rules.defenses if each.reason]:
        raise _refusal("defense_reason", f"for this dispute, give one of {', '.join(reasons)}")
    raise _refusal("defense_reason", f"{provider} takes none")


def _check_file(
    file: EvidenceFile, field: str, defense: Defense, rules: EvidenceRules, provider: str
) -> None:
    if file.type not in defense.file_types:
        raise _refusal(f"{field}.type", f"give one of {', '.join(defense.file_types)}")
    media_type = file.media_type
    if media_type is None or media_type not in rules.media_types:
        formats = ", ".join(map(format_name, rules.media_types))
        raise _refusal(field, f"the {file.type} file must be in one of the formats {formats}")
    if len(file.content) > (most := rules.media_types[media_type]):
        what = f"a {format_name(media_type)} of {most:,} bytes at most"
        raise _refusal(field, f"the {file.type} file is too large: {provider} takes {what}")


def _lacking(defense: Defense, given: set[str]) -> str | None:
    def marked(requirement: Requirement) -> list[str]:
        return [kind for kind, level in defense.file_types.items() if level == requirement]

    if given.intersection(marked("instead_of_all")):
        return None
    if missing := [kind for kind in marked("required") if kind not in given]:
        return " and one of type ".join(missing)
    choices = marked("one_or_more")
    return " or ".join(choices) if choices and given.isdisjoint(choices) else None
