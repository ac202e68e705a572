"""Ids name shards by number, so a list that has changed must never be served."""

import uuid

import pytest

from domain.merchants.merchant import CreateMerchant, MerchantProfile
from infra.event_store.routing import ShardRouter
from infra.settings import Settings
from infra.settings.base import SettingsError
from infra.settings.installation import Installation, keep_secret
from orchestration.ports import UnavailableError
from service.install import install
from service.wiring import open_service


@pytest.fixture
def opened(postgres, other_server, tmp_path):
    """Opens an installation whose shards are on these servers, `a` or `b`."""
    urls = {"a": postgres, "b": other_server.url()}
    places = {name: dict(keep_secret(tmp_path, name, url)) for name, url in urls.items()}
    schema = f"s{uuid.uuid4().hex[:12]}"

    def opened(servers, installation="ours", domain="eu", serving=False):
        first, *more = ({"url": places[name]} for name in servers)
        settings = Settings(
            installation=installation,
            secret=dict(keep_secret(tmp_path, "secret", "s" * 64)),
            database=first | {"schema_name": schema, "more_shards": more},
            region={"domain": domain},
        )
        return open_service(Installation(tmp_path, settings), serving=serving)

    return opened


async def create_merchant(service, shard):
    book, profile = f"mer_{shard:02x}{'1' * 10}", MerchantProfile(name="Shop")
    await service.bus.submit(CreateMerchant(merchant_id=book, profile=profile, key_digest="d"))


async def test_only_the_list_that_the_shards_remember_is_accepted(opened):
    async with opened("aab") as service:
        for shard in range(3):
            await create_merchant(service, shard)

    for why, wrong in {
        "Shard 1 is not in the database": opened("aba"),
        "Shard 0 is not in the database": opened("bab"),
        "Shard 2 is not in the database": opened("aaa"),
        "has 3 shards, and its settings list 2": opened("aa"),
        "belongs to the installation 'ours'": opened("aab", installation="theirs"),
        "created in the residency domain 'eu'": opened("aab", domain="us"),
    }.items():
        with pytest.raises(SettingsError, match=why):
            await wrong.__aenter__()

    async with opened("aab") as service:
        assert len(service.shards) == 3


async def test_an_appended_shard_is_left_out_while_others_serve_without_it(opened):
    async with opened("a", domain="default"):
        pass
    async with opened("a", serving=True) as service:
        await service.reads.catch_up()
        await create_merchant(service, 0)
        async with opened("ab") as later:
            assert (len(later.shards), await later.usable_shards()) == (1, 1)

    async with opened("ab") as service:
        await create_merchant(service, 1)


async def test_a_command_that_began_before_a_shard_was_added_reads_and_misplaces_nothing(opened):
    async with opened("a") as earlier:
        await create_merchant(earlier, 0)
        async with opened("ab"):
            pass
        book, profile = f"mer_01{'1' * 10}", MerchantProfile(name="Shop")
        command = CreateMerchant(merchant_id=book, profile=profile, key_digest="d")
        router = ShardRouter([earlier.shard], earlier.usable_shards)
        for attempt in (earlier.reads.catch_up(), earlier.usable_shards(), router.submit(command)):
            with pytest.raises(UnavailableError, match="A shard was added"):
                await attempt


async def test_an_installation_is_made_in_the_domain_that_is_named(postgres, tmp_path):
    place = {"database_url": postgres, "schema": f"s{uuid.uuid4().hex[:12]}"}

    key = await install(tmp_path, actor="test", sandbox_url=None, domain="eu", **place)

    assert key.startswith("cf_eu_admin_")
    assert Installation.load(tmp_path).settings.region.domain == "eu"
