"""Every read model, and a version that changes whenever one of them does."""

from hashlib import sha256

from projections import cases, ledger, merchants, payments

MODELS = (merchants.MODEL, payments.MODEL, ledger.MODEL, cases.MODEL)

VERSION = sha256("".join(f"{m.revision}{m.schema}" for m in MODELS).encode()).hexdigest()[:16]
