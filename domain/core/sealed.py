"""Free text as the log holds it. The log cannot be erased, but the key to the text can."""

from typing import Literal

from domain.core.values import Value


class Sealed(Value):
    """Text that is encrypted under the key of one object, such as a payment or a merchant.

    Two are equal if their texts are, so a repeated request is recognised even without the key.
    """

    format: Literal[1, 2]
    """1 for text, and 2 for a JSON object."""
    subject: str
    """The id of the key that opens it, which is often its object's own id."""
    digest: str
    """A keyed hash of the text."""
    ciphertext: str

    def __eq__(self, other: object) -> bool:
        return type(other) is Sealed and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)
