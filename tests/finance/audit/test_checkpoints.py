"""A checkpoint catches what a consistent forgery hides from every other check."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from finance.audit import checkpoints
from finance.audit.checkpoints import AuditInputError, authenticate, read_public_key
from finance.audit.shard import verify_shards
from infra.projector.chains import DamagedLogError
from infra.projector.rebuild import rebuild
from tests.finance.audit.support import KEY, first_bad, kinds, sign


async def cover_tracks(database, su):
    su("DELETE FROM checkpoint")
    await rebuild(database)
    assert (await verify_shards([database])).ok


async def test_a_chain_rewritten_with_valid_hashes_is_caught(history, database, su):
    kept = await sign(database)
    su("UPDATE events SET actor = 'nobody' WHERE book = %s AND sequence = 9", history.shop)
    su.rehash(history.shop)
    assert (await verify_shards([database])).ok
    result = await verify_shards([database], checkpoints=[kept])
    assert (kinds(result), first_bad(result)) == (["rewritten_book"], (history.shop, 1))


async def test_a_log_may_grow_and_earlier_checkpoints_narrow_a_rewrite_down(history, database, su):
    su.remove("book = %s AND sequence > 3", history.shop)
    kept = [await sign(database)]
    su.restore()
    kept.append(await sign(database))
    assert (await verify_shards([database], checkpoints=kept)).ok
    su("UPDATE events SET actor = 'nobody' WHERE book = %s AND sequence = 9", history.shop)
    su.rehash(history.shop)
    assert first_bad(await verify_shards([database], checkpoints=kept)) == (history.shop, 4)


async def test_a_chain_cut_short_with_its_head_is_caught(history, database, su):
    kept = await sign(database)
    su.remove("recorded_at > %s", history.midway)
    await cover_tracks(database, su)
    result = await verify_shards([database], checkpoints=[kept])
    ends = dict(su("SELECT book, sequence + 1 FROM books"))
    assert {(p.kind, p.book, p.sequence) for p in result.problems} == {
        ("truncated_book", book, end) for book, end in ends.items()
    }


async def test_a_book_removed_whole_is_caught(history, database, su):
    kept = await sign(database)
    su.remove("book = %s", history.other)
    await cover_tracks(database, su)
    result = await verify_shards([database], checkpoints=[kept])
    assert (kinds(result), first_bad(result)) == (["removed_book"], (history.other, 1))


async def test_a_head_that_no_event_has_is_not_signed(database, su):
    su("UPDATE books SET hash = sha256(hash)")
    with pytest.raises(DamagedLogError, match="not the book's head"):
        await sign(database)


async def test_every_field_is_signed_but_not_the_files_layout(history, database, tmp_path):
    kept, path = await sign(database), tmp_path / "kept.json"
    document = kept.model_dump()
    resaved = json.dumps(document | {"books": dict(reversed(document["books"].items()))}, indent=2)
    path.write_text(resaved, encoding="utf-8-sig", newline="\r\n")
    assert authenticate([path], KEY.public_key()) == ([kept], [])
    assert authenticate([path], Ed25519PrivateKey.generate().public_key())[0] == []

    books, head = document["books"], document["books"]["house"]
    for change in (
        {"installation": "another"},
        {"signed_at": "2020-01-01T00:00:00.000000Z"},
        {"books": {"house": head}},
        {"books": books | {"house": head | {"sequence": 1}}},
        {"books": books | {"house": head | {"hash": "0" * 64}}},
    ):
        path.write_text(json.dumps(document | change))
        genuine, problems = authenticate([path], KEY.public_key())
        assert (genuine, [problem.kind for problem in problems]) == ([], ["bad_signature"])


@pytest.mark.parametrize("content", [b"", b"{}", b"\xff\xfe", b"[" * 100_000])
def test_what_is_no_checkpoint_or_key_is_refused_by_name(tmp_path, content):
    path = tmp_path / "wrong"
    path.write_bytes(content)
    with pytest.raises(AuditInputError, match="wrong is not a checkpoint"):
        authenticate([path], KEY.public_key())
    with pytest.raises(AuditInputError, match="wrong is neither a key"):
        read_public_key(str(path))


def test_first_uses_at_once_agree_on_one_private_key(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        keys = list(threads.map(checkpoints.signing_key, [tmp_path] * 8))
    assert len(set(map(checkpoints.public_key_text, keys))) == 1
    (path,) = (tmp_path / "secrets").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
