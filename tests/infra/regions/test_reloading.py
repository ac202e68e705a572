"""A pair takes a shard and new settings while it serves, and can be promoted at each step."""

import pytest

from tests.site import eventually


def append_a_shard(region):
    with region.edit() as settings:
        settings["database"]["more_shards"] = [{}]


def test_both_regions_take_a_shard_and_new_settings_without_a_restart(new_pair):
    pair = new_pair()
    home, standby = pair.start()
    append_a_shard(home)
    with home.edit() as settings:
        settings["providers"]["alpha"]["currencies"] = ["USD"]
    refused = home.run("reload", status=1).stdout
    assert "The standby has not added shard 1. Append it" in refused

    append_a_shard(standby)
    outcome = home.json("reload")
    assert ["standby" in each["name"] for each in outcome["processes"]] == [False, True]
    assert standby.settings.providers["alpha"].currencies == {"USD"}
    shop = home.merchant(shard=1)
    payment, there = shop.charge(), standby.client(shop.key, shop.id)
    assert there.read(payment)["status"] == "captured"
    assert not any("shutting_down" in each.server.log.read_text() for each in pair.regions)

    pair.settle()
    home.server.kill()
    standby.promote()
    assert there.read(payment)["status"] == "captured"
    assert len(standby.charges(there.charge())) == 1
    assert home.errors() == standby.errors() == []


@pytest.mark.long
@pytest.mark.parametrize("home_is_lost", [True, False])
def test_a_standby_that_has_a_shard_before_its_home_can_be_promoted(new_pair, home_is_lost):
    pair = new_pair()
    home, standby = pair.start()
    payment = (shop := home.merchant()).charge()
    append_a_shard(standby)
    standby.json("reload")
    pair.settle()
    assert home.json("region", "status")["ok"]
    if home_is_lost:
        home.server.kill()
    standby.promote()
    assert standby.client(shop.key, shop.id).read(payment)["status"] == "captured"
    later = standby.merchant(shard=1)
    charged = later.charge()

    append_a_shard(home)
    home.start() if home_is_lost else eventually(lambda: home.json("reload", status=None)["ok"])
    pair.settle()
    assert home.client(later.key, later.id).read(charged)["status"] == "captured"
