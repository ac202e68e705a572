"""Names and addresses in the few characters that banks accept."""

import re

from anyascii import anyascii

_STAND_INS = str.maketrans({"&": "+", '"': "'", "`": "'", "_": "-", "[": "(", "]": ")", ";": ","})


def latin(text: str, longest: int) -> str:
    """The basic Latin set of SEPA and SWIFT, which NACHA also takes. Other scripts are spelled."""
    plain = re.sub(r"[^A-Za-z0-9/?:().,'+ -]", " ", anyascii(text).translate(_STAND_INS))
    return " ".join(re.sub("/+", "/", plain).split()).lstrip("/:- ")[:longest].rstrip()
