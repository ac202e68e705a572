"""What other teams rely on: the envelope, the schemas, and what the reporting feed may hold."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from domain.core.catalog import EVENTS
from domain.ledger.chart import other_system
from domain.ledger.entries import move
from domain.ledger.journal import EntryPosted
from infra.event_store.mapper import encode
from infra.event_store.rows import Row
from infra.kafka.envelope import NotAnEventError, to_message, to_row
from infra.kafka.reporting import ALLOWED, Pseudonymizer
from infra.kafka.schemas import schema_files

DOCS = Path(__file__).parents[3] / "docs"
ROW = Row(7, "mer_1", 3, 2, 1_700_000_000_000_000, "bal_1", 2, "", "system", True, None, b"", b"1")

numbers, text = st.integers(1, 2**63 - 1), st.text()
rows = st.builds(
    Row,
    *(numbers, text, numbers, numbers, st.integers(0, 2**57), text, numbers, text, text),
    *(st.booleans(), st.none() | text, st.binary(), st.binary(min_size=32, max_size=32)),
)


@given(rows)
def test_a_row_comes_back_from_its_message_unchanged(row):
    assert to_row(to_message(row)) == row


@pytest.mark.parametrize(
    "damage", [{"ce_epoch": "one"}, {"ce_time": "2026-01-01T00:00:00"}, {"ce_endscommit": "1"}]
)
def test_a_malformed_message_is_not_an_event(damage):
    message = to_message(ROW)
    with pytest.raises(NotAnEventError):
        to_row(message._replace(headers=message.headers | damage))


def test_the_page_describes_every_header_and_all_that_reporting_lets_out():
    page = (DOCS / "stream.md").read_text()
    assert [n for n in to_message(ROW._replace(claim="c")).headers if f"`{n}`" not in page] == []
    table = re.findall(r"^\| `(\w+\.\w+\.v\d+)` \|(.*)\|$", page, re.MULTILINE)
    described = {topic: re.findall(r"`(\w+)`", fields) for topic, fields in table}
    assert described == {t: [p.rpartition(".")[2] for p in paths] for t, paths in ALLOWED.items()}


def test_the_published_schemas_are_current():
    published = {path.name: path.read_text() for path in (DOCS / "schemas").glob("*.json")}
    stale = {name for name, _ in published.items() ^ schema_files().items()}
    assert not stale, "Run `./dev schemas` (or `counterfoil stream schemas docs/schemas`)."


def test_a_schema_takes_a_field_added_later_but_not_a_wrong_one():
    schema = Draft202012Validator(json.loads(schema_files()["payment.capture_reversed.v1.json"]))
    assert schema.is_valid({"amount": 1, "fee": 0, "later": True})
    assert not schema.is_valid({"amount": "1", "fee": 0})


def test_reporting_allows_no_text_but_ids_and_our_own_words():
    our_words = {"request.currency", "currency", "provider", "kind", "postings"}
    for topic, paths in ALLOWED.items():
        for path in paths:
            kind = EVENTS[topic]
            for name in path.split("."):
                kind = kind.model_fields[name].annotation
            is_closed = kind in (int, bool, bool | None) or str(kind).startswith("typing.Literal")
            assert is_closed or path.endswith("_id") or path in our_words, (topic, path)


def test_a_reported_entry_has_pseudonyms_and_kinds_of_account_only():
    postings = move(5, "EUR", debit=other_system("jane-doe"), credit="bank")
    entry = EntryPosted(kind="k", source="ch_1", payment_id="p", effective_at=1, postings=postings)
    row = ROW._replace(topic=entry.topic, state=encode(entry), claim="k:ch_1")
    ours, theirs = Pseudonymizer(b"one key", "eu"), Pseudonymizer(b"another", "eu")

    assert json.loads(ours.message(row).value) == {
        "kind": "k",
        "payment_id": ours.pseudonym("p"),
        "effective_at": 1,
        "postings": [["other_system", "EUR", 5], ["bank", "EUR", -5]],
    }
    assert ours.message(row).key != theirs.message(row).key
    assert ours.message(row._replace(topic="case.noted.v1")) is None
