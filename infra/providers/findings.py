"""The findings that every adapter's `check` reports alike."""

from infra.providers.connection import Connection
from infra.providers.transport import NoReplyError
from orchestration.providers import Finding


def reached(url: str) -> Finding:
    return Finding(True, "address", f"{url} answers")


def unreachable(url: str, error: NoReplyError) -> Finding:
    return Finding(False, "address", f"{url} does not answer: {error.code}")


def webhook_secrets(connection: Connection) -> Finding:
    count = len(connection.webhook_secrets)
    detail = f"{count} set" if count else "none is set, so every webhook will be refused"
    return Finding(count > 0, "webhook secret", detail)
