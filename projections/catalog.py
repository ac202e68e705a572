"""Every read model, and a version that changes whenever one of them does."""

from hashlib import sha256

from domain.modules import modules_of
from projections.model import ReadModel

MODELS: tuple[ReadModel, ...] = tuple(
    module.MODEL for module in modules_of("projections") if hasattr(module, "MODEL")
)

VERSION = sha256("".join(f"{m.revision}{m.schema}" for m in MODELS).encode()).hexdigest()[:16]
