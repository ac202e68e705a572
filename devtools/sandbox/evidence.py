"""The files of a dispute's evidence, recognised by their first bytes."""

from hashlib import sha256
from typing import NamedTuple

_FORMATS = (
    (b"%PDF-", "application/pdf"),
    (b"\xff\xd8\xff", "image/jpeg"),
    (b"\x89PNG\r\n\x1a\n", "image/png"),
    ((b"II*\0", b"MM\0*"), "image/tiff"),
)


class File(NamedTuple):
    """An uploaded file. Its content is not kept."""

    media_type: str | None
    size: int
    sha256: str

    @classmethod
    def of(cls, content: bytes) -> "File":
        media_type = next((kind for start, kind in _FORMATS if content.startswith(start)), None)
        return cls(media_type, len(content), sha256(content).hexdigest())
