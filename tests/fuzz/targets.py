"""What must hold of any bytes whatever. Each check takes bytes, so that any fuzzer can drive it."""

import io
import json
from contextlib import suppress
from functools import partial

from pydantic import TypeAdapter

from domain.core.money import EXPONENTS
from domain.payments.providers import ProviderEvent
from orchestration.providers import BadSignatureError, UnreadableWebhookError
from reconciliation.importing.onboarding import _in_chunks, read_balances
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import read
from reconciliation.readers.options import ReadOptions
from reconciliation.readers.summary import summarize
from tests.infra.providers.builders import NOW, adapter, stripe_headers
from vault.errors import VaultError
from vault.exports import read_export

STRIPE, ADYEN = adapter("stripe"), adapter("adyen")
CARD_NUMBER = "4242424242424242"

_REPORTS = TypeAdapter(tuple[ProviderEvent, ...])


def settlement_lines(path, content, **options):
    """The lines, each fit to store, or `None` after a refusal that a person can read."""
    path.write_bytes(content)
    try:
        summary = summarize(path, ReadOptions(**options))
    except SettlementFileError as refusal:
        assert 10 < len(refusal.cause) < 400
        assert refusal.cause.isprintable()
        return None
    if summary.unbookable:
        return None
    lines = list(read(path, ReadOptions(**options)))
    assert len(lines) == summary.lines
    assert sum(line.net for line in lines) == sum(sum(t.values()) for t in summary.net.values())
    for line in lines:
        assert line.key
        assert line.currency in EXPONENTS
        assert (line.gross - line.fee == line.net) == (line.problem is None)
        assert max(abs(line.gross), abs(line.fee), abs(line.net)) < 2**63
        for value in (*line._replace(aliases=None), *line.aliases):
            assert type(value) in (str, int, type(None))
            assert len(str(value)) < 250
            assert str(value).isprintable()
    return lines


def earlier_payments(path, content):
    path.write_bytes(content)
    with suppress(SettlementFileError):
        payments = [each for chunk in _in_chunks(path, "America/New_York") for _, each in chunk]
        for payment in payments:
            assert payment.currency in EXPONENTS
            assert 0 <= payment.refunded <= payment.amount >= payment.fee >= 0
        return payments
    return None


def opening_balances(path, content):
    path.write_bytes(content)
    with suppress(SettlementFileError):
        balances = read_balances(path, ["bank", "merchant_available"])
        assert len({balance.id for balance in balances}) == len(balances)
        return balances
    return None


def exported_cards(content):
    """All but the cards themselves is printed, so it must never hold a card's number."""
    found, printed = [], []
    try:
        for each in read_export(io.BufferedReader(io.BytesIO(content))):
            assert bool(each.card) != bool(each.problem)
            found.append(each)
            printed += each._replace(card="")
    except VaultError as refusal:
        printed.append(str(refusal))
    assert CARD_NUMBER not in " ".join(printed)
    return found


def notices_in(provider, body, headers):
    """What verifies is understood or is poison, and what is understood can be written down."""
    try:
        notices = provider.verify(body, headers, NOW)
    except BadSignatureError:
        return []
    for notice in notices:
        for name in (notice.id, notice.type, notice.subject):
            assert name.isascii() and name.isprintable() and 0 < len(name) <= 255
        with suppress(UnreadableWebhookError):
            reports = tuple(provider.parse(notice))
            stored = _REPORTS.dump_json(reports)
            assert _REPORTS.validate_json(stored) == reports
            json.loads(stored, parse_int=_fits_a_bigint)
    return notices


def _fits_a_bigint(digits):
    assert abs(int(digits)) < 2**63


def signed_by_stripe(body):
    return notices_in(STRIPE, body, stripe_headers(body))


sent_as_adyen = partial(notices_in, ADYEN, headers={})
