"""Editing a settlement file as a spreadsheet would, and judging the books afterwards."""

import csv
import io
import uuid
from decimal import Decimal

import httpx

from tests.site import checked


class Sheet:
    def __init__(self, text):
        reader = csv.DictReader(io.StringIO(text))
        self.rows = list(reader)
        self.columns = reader.fieldnames

    def text(self, rows=None):
        out = io.StringIO()
        writer = csv.DictWriter(out, self.columns)
        writer.writeheader()
        writer.writerows(self.rows if rows is None else rows)
        return out.getvalue()

    def row_of(self, payment):
        return next(row for row in self.rows if any(payment["id"] in v for v in row.values()))

    def add(self, row, **cells):
        self.rows.append(row | cells)
        return self.rows[-1]


def shift(row, amount, *columns):
    for column in columns:
        row[column] = str(Decimal(row[column]) + Decimal(amount))


def save(site, text):
    path = site.root / f"{uuid.uuid4().hex[:8]}.csv"
    path.write_text(text, newline="")
    return path


def reconcile(site, provider, *texts, status=0):
    """By command."""
    paths = [save(site, text) for text in texts]
    return site.json("reconcile", "--provider", provider, *paths, status=status)


def send(site, provider, content, **query):
    return site.admin.http.post(
        "/v1/settlement_files", params={"provider": provider, **query}, content=content
    )


def upload(site, provider, content):
    """Through the API, which is quicker than starting a command."""
    return checked(send(site, provider, content))


def charged_elsewhere(site, provider, amount, **metadata):
    account = site.sandbox.providers[provider]
    fields = {"amount": amount, "currency": "usd", "payment_method": "pm_card_visa"}
    fields |= {"confirm": "true", **{f"metadata[{name}]": v for name, v in metadata.items()}}
    headers = {"Authorization": f"Bearer {account['api_key']}"}
    url = f"{account['url']}/v1/payment_intents"
    return checked(httpx.post(url, headers=headers, data=fields, trust_env=False, verify=False))


def counts(outcome):
    return outcome["lines"], outcome["matched"], outcome["already_seen"]


def kinds(cases):
    return sorted(case["kind"] for case in cases)


def open_cases(site):
    return site.admin.everything("/v1/cases", status="open")


def position(site):
    return site.sql("SELECT position FROM shard")[0][0]


def totals(site, account):
    """By currency, over all books, leaving out what is zero."""
    rows = site.sql(
        "SELECT currency, sum(amount) FROM account_totals WHERE account = %s GROUP BY 1", account
    )
    return {currency: int(total) for currency, total in rows if total}


def work(site, case, step, by="Ada", **fields):
    body = {"by": by} | ({} if step in ("approve", "notes") else {"why": "checked"}) | fields
    return site.admin.post(f"/v1/cases/{case['id']}/{step}", body)


def assert_books_hold(site):
    """Each receivable equals its unsettled items, and each `unmatched` account its case lines."""
    assert site.json("audit", "verify")["problems"] == []
    for provider in ("alpha", "beta", "gamma"):
        for account, query in (
            ("provider_receivable", "SELECT currency, sum(amount) FROM unsettled WHERE true"),
            ("unmatched", "SELECT currency, -sum(net) FROM settlement_lines WHERE state = 'case'"),
        ):
            rows = site.sql(f"{query} AND provider = %s GROUP BY 1", provider)
            assert totals(site, f"{account}:{provider}") == {c: n for c, n in rows if n}
    assert site.sql("SELECT id FROM settlement_lines WHERE state = 'claimed'") == []
