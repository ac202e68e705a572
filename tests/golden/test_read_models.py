"""A read model that gives other rows for the same log must raise its revision.

Otherwise an upgraded installation would keep the old rows. `read_models.txt` has a line for each
revision of each model: its name, its revision, a digest of its schema, and a digest of the rows
that it gives for a kept log. Add lines to it, and never change one.
"""

import re
from hashlib import sha256

import psycopg

from domain.core.modules import modules_of
from infra.postgres.database import Database
from infra.postgres.migrations import migrate
from infra.projector.projector import Projector, create_tables
from tests.golden import kept

PINNED = kept.HERE / "read_models.txt"
RELEASE = "0.2.0"
MODELS = {
    module.__name__.rpartition(".")[2]: module.MODEL
    for module in modules_of("projections")
    if hasattr(module, "MODEL")
}


def digest(text):
    return sha256(text.encode()).hexdigest()[:12]


async def rows_by_model(database):
    """Projects the log of each kept shard into new tables."""
    rows = {name: [] for name in MODELS}
    async with await psycopg.AsyncConnection.connect(database, autocommit=True) as connection:

        async def column(query):
            return [row[0] for row in await (await connection.execute(query)).fetchall()]

        for schema in await column("SELECT schemaname FROM pg_tables WHERE tablename = 'events'"):
            await migrate(Database(database, schema))
            await connection.execute(f"CREATE SCHEMA new_{schema}")
            await connection.execute(f"SET search_path = new_{schema}, {schema}")
            await create_tables(connection)
            (end,) = await column("SELECT max(position) FROM events")
            projector = Projector(connection, 0)
            while projector.position < end:
                await projector.step(end, 5_000)
            for name, model in MODELS.items():
                for table in re.findall(r"CREATE TABLE (\w+)", model.schema):
                    rows[name] += await column(f"SELECT '{table}' || t::text FROM {table} t")
    return rows


async def test_a_read_model_that_gives_other_rows_has_another_revision(tmp_path, postgres):
    kept.unpack(RELEASE, tmp_path)
    database, dump = kept.new_database(postgres), tmp_path / "database.dump"
    kept.run_postgresql_program("pg_restore", "--no-owner", "-d", database, dump)
    pinned = dict(line.rsplit(" ", 1) for line in PINNED.read_text().splitlines())
    to_do = []
    for name, rows in (await rows_by_model(database)).items():
        model, found = MODELS[name], digest("\n".join(sorted(rows)))
        version = f"{name} {model.revision} {digest(model.schema)}"
        if version not in pinned:
            to_do.append(f"Add this line to {PINNED.name}: {version} {found}")
        elif pinned[version] != found:
            line = f"{name} {model.revision + 1} {digest(model.schema)} {found}"
            to_do.append(f"The rows of {name} changed. Raise its revision, and add: {line}")
    assert not to_do, "\n".join(to_do)
