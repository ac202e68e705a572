"""Providers' own files, for an account none of whose payments we know."""

from collections import Counter

from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import read
from tests.reconciliation.support import assert_books_hold, position, send, totals
from tests.shared import SHARED, needs_shared

ACCOUNTS = ["YOURCOMPANY_ACCOUNT", "WikimediaCOM", "WikimediaDonations"]


@needs_shared
def test_every_line_is_booked_or_a_case_and_a_second_import_changes_nothing(new_site):
    site, imported = new_site, 0
    with site.edit() as settings:
        settings["providers"]["gamma"]["other_accounts"] = ACCOUNTS
    site.serve()
    for protocol, provider in (("stripe", "alpha"), ("adyen", "gamma")):
        lines, readable = {}, []
        for path in sorted((SHARED / "settlement" / protocol).iterdir()):
            before = position(site)
            response = send(site, provider, path.read_bytes())
            try:
                own = {line.key: line for line in read(path)}
            except SettlementFileError:
                assert (response.status_code, position(site)) == (422, before), path.name
                continue
            outcome, new = response.json(), own.keys() - lines.keys()
            assert outcome["lines"] - outcome["already_seen"] == len(new), path.name
            lines = own | lines
            readable.append(path)

        states = dict(
            site.sql(
                "SELECT CASE WHEN state = 'booked' OR is_open THEN 'placed' END, count(*)"
                " FROM settlement_lines AS line LEFT JOIN cases ON cases.id = case_id"
                " WHERE line.provider = %s GROUP BY 1",
                provider,
            )
        )
        assert states == {"placed": len(lines)}
        nets = Counter()
        for line in lines.values():
            nets[line.currency] += line.net
        assert totals(site, f"provider_settled:{provider}") == {c: n for c, n in nets.items() if n}

        before = position(site)
        for path in readable:
            outcome = send(site, provider, path.read_bytes()).json()
            assert outcome["already_seen"] == outcome["lines"] > 0
        assert position(site) == before
        imported += len(readable)
    assert imported >= 12
    assert_books_hold(site)
