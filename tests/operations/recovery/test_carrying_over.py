"""What was revoked, cancelled or replaced after a backup stays so, or waits for a person."""

from types import SimpleNamespace

import pytest

from tests.finance.support import IBAN
from tests.log import tamper
from tests.operations.recovery.support import (
    OTHER_IBAN,
    Copy,
    export,
    files_in,
    funded_merchant,
    new_database,
    payout,
    set_iban,
)
from tests.site import checked, payment_body

RELEASE = ("restored", "release", "--checked")


@pytest.fixture
def story(new_site, postgres, tmp_path):
    """A held copy, and an original that has changed its mind about everything since."""
    site, backup = new_site, tmp_path / "backup"
    with site.edit() as settings:
        settings["database"]["more_shards"] = [{}]
    site.serve()
    shop = funded_merchant(site, shard=1)
    leaked, spare = (checked(site.admin.post("/v1/keys", {"role": "admin"})) for _ in range(2))
    for name in ("leaver", "mover"):
        site.run("operators", "add", name, "--role", "admin")
    canceled, wanted = payout(shop, 100), payout(shop, 200)
    site.run("backup", backup)

    order = shop.charge(400, order_id="order-1", reference="kept")
    site.run("key", "revoke", leaked["id"])
    site.run("operators", "disable", "leaver")
    site.run("operators", "role", "mover", "viewer")
    checked(shop.post(f"/v1/payouts/{canceled['id']}/cancel"))
    set_iban(site, shop, OTHER_IBAN)
    site.server.stop()
    with Copy(site, tmp_path) as copy:
        copy.run("restore", backup, "--database-url", new_database(postgres))
        yield SimpleNamespace(**locals())


def status_of(site, key):
    return site.client(key["api_key"]).http.get("/v1/merchants").status_code


def test_a_copy_takes_over_all_that_its_original_decided(story, tmp_path):
    copy = story.copy
    # The copy's own events now stand where the original's belong.
    copy.run("restored", "check")
    copy.run("key", "revoke", story.spare["id"])
    copy.run("operators", "role", "leaver", "finance")

    copy.run(*RELEASE, "--original", story.site.folder)

    copy.serve()
    shop = copy.client(story.shop.key, story.shop.id)
    export(copy, tmp_path / "bank")
    file = files_in(tmp_path / "bank")
    again = shop.post("/v1/payments", payment_body(400, order_id="order-1"))
    assert {
        "revoked keys": [status_of(copy, story.leaked), status_of(copy, story.spare)],
        "operators": copy.sql("SELECT name, role, enabled FROM operators ORDER BY name"),
        "paid": [each["id"] in file for each in (story.canceled, story.wanted)],
        "paid to": [IBAN in file, OTHER_IBAN in file],
        "the order again": again.json().get("code"),
        "reference": shop.read(story.order)["reference"],
    } == {
        "revoked keys": [401, 401],
        "operators": [("leaver", "finance", False), ("mover", "viewer", True)],
        "paid": [False, True],
        "paid to": [False, True],
        "the order again": "order_has_payment",
        "reference": "kept",
    }
    assert copy.admin.http.get("/v1/merchants").status_code == 200
    assert copy.json("audit", "verify")["ok"]
    assert copy.server.errors() == []


def test_without_the_original_nothing_is_paid_or_let_in_until_it_is_confirmed(story, tmp_path):
    copy, bank = story.copy, tmp_path / "bank"
    story.site.sql(f"DROP SCHEMA {story.site.schema} CASCADE")
    (tmp_path / "empty").mkdir()

    copy.run(*RELEASE, "--original-is-gone", "--bank-files", tmp_path / "empty", "--accept-loss")

    copy.serve()
    shop = copy.client(story.shop.key, story.shop.id)
    export(copy, bank, status=None)
    assert (files_in(bank), status_of(copy, story.leaked)) == ("", 403)
    link = copy.run("operators", "link", "leaver", status=2)
    assert "counterfoil confirm" in link.stderr
    assert "counterfoil confirm" in copy.run("doctor", status=1).stdout
    shop.charge(500)
    fresh = copy.json("key", "issue", "--role", "admin")
    assert status_of(copy, fresh) == 200

    off = copy.json("confirm", "--bank-files", tmp_path / "empty", status=1)
    assert not off["bank_files_confirmed"]
    assert {each["id"] for each in off["payouts"]} == {story.canceled["id"], story.wanted["id"]}
    assert [each["account_ends_in"] for each in off["bank_details"]] == [IBAN[-4:]]
    assert [each["name"] for each in off["operators"]] == ["leaver", "mover"]
    assert "--last-batch first" in copy.run("confirm", "--payouts", status=2).stderr
    assert "no export of batch 1, 2" in copy.run("confirm", "--last-batch", 2, status=2).stderr
    assert "Not waiting" in copy.run("confirm", "--key", fresh["id"], status=2).stderr
    cancel = f"/v1/payouts/{story.canceled['id']}/cancel"
    assert shop.post(cancel).json()["code"] == "frozen_after_loss"

    copy.run("confirm", "--last-batch", 0, "--key", story.spare["id"], status=1)
    assert (status_of(copy, story.leaked), status_of(copy, story.spare)) == (403, 200)
    checked(shop.post(cancel))
    assert story.wanted["id"] not in copy.run("confirm", "--payouts", status=1).stdout
    assert "counterfoil confirm" in export(copy, bank, status=2).stderr
    copy.admin_key = fresh["api_key"]
    set_iban(copy, shop, OTHER_IBAN)
    copy.run("confirm", "--bank-details", "--operator", "mover", status=1)
    copy.run("operators", "link", "mover")
    export(copy, bank)
    assert (files_in(bank).count("\n"), OTHER_IBAN in files_in(bank)) == (2, True)
    copy.run("operators", "disable", "leaver")
    for key in copy.json("confirm", status=1)["keys"]:
        copy.run("key", "revoke", key["id"])
    assert copy.json("confirm")["confirmed"]


def test_a_damaged_original_gives_what_is_sound_and_the_rest_counts_as_lost(story, tmp_path):
    copy, original = story.copy, story.site
    with original.connect() as connection:
        tamper(connection, "UPDATE events SET actor = 'other' WHERE topic = 'key.revoked.v1'")
    release = (*RELEASE, "--original", original.folder)

    found = copy.json(*release, status=1)

    assert (found["released"], len(found["original_damaged"])) == (False, 1)
    assert copy.json(*release, "--accept-loss")["to_confirm"]
    copy.serve()
    assert copy.client(story.shop.key).read(story.order)["reference"] == "kept"
    assert (status_of(copy, story.leaked), status_of(copy, story.spare)) == (401, 403)
    assert "frozen" in export(copy, tmp_path / "bank", status=2).stderr
    assert copy.json("audit", "verify")["ok"]
