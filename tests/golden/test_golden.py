"""What a release has stored must open, whole, in every later one."""

import json
import types
import typing

import pytest
from pydantic import BaseModel

from domain.core.catalog import EVENTS
from infra.event_store.rows import Row
from tests.golden.kept import HERE
from tests.log import insert_events
from tests.site import Site

RELEASES = sorted(path.parent.name for path in HERE.glob("*/events.jsonl"))
FACTS = {
    "accounts": "SELECT book, account, currency, amount::bigint FROM account_totals",
    "payments": "SELECT id, status, captured, refunded, pending FROM payments",
    "cases": "SELECT id, kind, is_open FROM cases",
}


def facts(site):
    """What the log means. However the read models change, these must come out the same."""
    return {name: sorted(map(list, site.sql(query))) for name, query in FACTS.items()}


def restore(site, release):
    lines = (HERE / release / "events.jsonl").read_text(encoding="utf-8").splitlines()
    with site.connect() as connection:
        # The new installation's own first events make way; the fence checks the restored ones.
        connection.execute(
            "SET session_replication_role = replica; TRUNCATE event_log, event_keys, books;"
            "RESET session_replication_role;"
            "UPDATE shard SET position = 0, term = 1, holder = 'restore'"
        )
        rows = (
            row._replace(state=row.state.encode(), hash=bytes.fromhex(row.hash))
            for row in map(Row._make, map(json.loads, lines))
        )
        insert_events(connection, ((1, row) for row in rows))
    return len(lines)


def test_there_is_a_golden_log():
    assert RELEASES


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_log_replays_to_the_same_books_and_passes_the_audit(release, postgres, tmp_path):
    site = Site(tmp_path, None, postgres)
    events = restore(site, release)

    assert site.json("replay")["events"] == events
    assert facts(site) == json.loads((HERE / release / "facts.json").read_text())
    assert site.json("audit", "verify")["ok"]


def models_within(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        for field in annotation.model_fields.values():
            yield from models_within(field.annotation)
    for part in typing.get_args(annotation):
        yield from models_within(part)


def test_a_field_that_can_be_none_defaults_to_none_because_none_is_not_stored():
    wrong = {
        f"{model.__name__}.{name}"
        for event in EVENTS.values()
        for model in models_within(event)
        for name, field in model.model_fields.items()
        if types.NoneType in typing.get_args(field.annotation) and field.default is not None
    }
    assert wrong == set()
