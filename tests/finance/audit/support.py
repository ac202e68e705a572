"""A small installation with a varied history, and what a superuser can do to it."""

import asyncio
import json
import re
import subprocess
import time

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from psycopg import sql

from finance.audit.checkpoints import sign_checkpoint
from infra.clock import system_clock
from infra.event_store.rows import COLUMNS, GENESIS, Row, expected_hash
from tests.launcher import launch
from tests.log import tamper
from tests.site import eventually

KEY = Ed25519PrivateKey.generate()


def make_history(site):
    """Returns two merchants' ids, a time in the middle, and the first one's balance then."""
    server = site.serve()
    shop = site.merchant(pricing={"percent": "2.9", "fixed": {"USD": 30}})
    other = site.merchant("Café \U0001f600")
    first = shop.charge(10_000, metadata={"note": 'a "quote", a \\ and \u2028'})
    other.charge(700, "JPY")
    shop.refund(first, 2_500)
    shop.wait_for(first, amount_refunded=2_500)
    disputed = shop.charge(4_000)
    shop.pay(900, token="pm_card_chargeDeclined")
    shop.wait_for(shop.pay(3_000, capture="manual"), "authorized")
    ((midway,),) = site.sql("SELECT max(recorded_at) FROM events")
    balance_midway = shop.balance()

    (charge,) = site.charges(disputed)
    site.sandbox.post(f"alpha/charges/{charge['id']}/dispute")
    shop.wait_for(disputed, amount_disputed=4_000)
    other.charge(5_000, "EUR")
    settlement = site.root / "alpha.csv"
    settlement.write_text(site.sandbox.settle("alpha"))
    site.run("reconcile", "--provider", "alpha", settlement, status=None)
    other.charge(1_200)
    shop.charge(2_000)
    site.sandbox.wait_for_webhooks("alpha")
    eventually(lambda: site.sql("SELECT 1 FROM shard JOIN checkpoint USING (position)"))
    assert server.stop() == 0
    return shop.id, other.id, midway, balance_midway


class Superuser:
    """No trigger fires for it. `restore` puts every row back."""

    def __init__(self, site):
        self.connection = site.connect()
        self.connection.execute("SET session_replication_role = replica")
        self._tables = self(
            "SELECT schemaname, tablename FROM pg_tables WHERE schemaname IN (%s, %s)",
            site.schema,
            f"{site.schema}_read",
        )
        self._for_each_table("CREATE TEMP TABLE {kept} AS TABLE {table}")

    def __call__(self, query, *values):
        if re.search(r"(UPDATE|DELETE FROM|TRUNCATE) events\b", query):
            return tamper(self.connection, query, values)
        cursor = self.connection.execute(query, values or None)
        return cursor.fetchall() if cursor.description else cursor.rowcount

    def one(self, query, *values):
        ((value,),) = self(query, *values)
        return value

    def restore(self):
        self._for_each_table(
            "DELETE FROM {table}; INSERT INTO {table} OVERRIDING SYSTEM VALUE TABLE {kept}"
        )

    def _for_each_table(self, statement):
        statements = (
            sql.SQL(statement).format(
                table=sql.Identifier(schema, name), kept=sql.Identifier(f"kept_{name}")
            )
            for schema, name in self._tables
        )
        self.connection.execute(sql.SQL("; ").join(statements))

    def first_entry(self, book):
        return self.one(
            "SELECT min(sequence) FROM events WHERE book = %s AND topic LIKE '%%entry_posted%%'",
            book,
        )

    def replace(self, book, sequence, old, new):
        assert self(
            "UPDATE events SET state = convert_to(replace(convert_from(state, 'UTF8'), %s, %s),"
            " 'UTF8') WHERE book = %s AND sequence = %s AND position(%s IN state) > 0",
            *(old, new, book, sequence, old.encode()),
        )

    def rehash(self, book):
        """Gives a book valid hashes again, and a head to match."""
        digest = GENESIS.hash
        for row in self(f"SELECT {COLUMNS} FROM events WHERE book = %s ORDER BY sequence", book):
            digest = expected_hash(digest, Row(*row))
            self("UPDATE event_log SET hash = %s WHERE position = %s", digest, row[0])
        self("UPDATE books SET hash = %s WHERE book = %s", digest, book)

    def remove(self, where, *values):
        """Deletes events, then mends the feed and the heads so that nothing points at them."""
        assert self(f"DELETE FROM events WHERE {where}", *values)
        self(
            "UPDATE events SET position = -place FROM (SELECT position AS was,"
            " row_number() OVER (ORDER BY position) AS place FROM events) AS e"
            " WHERE position = was;"
            "UPDATE events SET position = -position;"
            "UPDATE shard SET position = (SELECT count(*) FROM events);"
            "DELETE FROM books;"
            "INSERT INTO books SELECT DISTINCT ON (book) book, epoch, sequence, recorded_at, hash"
            " FROM events ORDER BY book, sequence DESC"
        )

    def contents(self):
        """Every row of the live read models."""
        return {
            name: sorted(self(f"SELECT ROW(x.*)::text FROM {schema}.{name} x"))
            for schema, name in self._tables
            if schema.endswith("_read")
        }


def kinds(result):
    return [problem.kind for problem in result.problems]


def first_bad(result):
    return result.problems[0].book, result.problems[0].sequence


def start(site, *args):
    command = [*args, "--json", "--dir", site.folder]
    return launch("api.cli", *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def outcome(process):
    with process:
        output, errors = process.stdout.read(), process.stderr.read()
    assert process.returncode == 0, output + errors
    return json.loads(output)


async def soon(probe, seconds=45):
    deadline = time.monotonic() + seconds
    while not probe():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


async def sign(database):
    return await sign_checkpoint([database], "test", KEY, system_clock())
