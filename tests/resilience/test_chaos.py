"""Promises P1 to P3 with real processes, judged by the sandbox's books."""

from collections import Counter

import pytest

from tests.resilience.chaos import FAULTS, Chaos


@pytest.mark.timeout(420)
async def test_no_fault_or_kill_charges_twice_or_loses_a_minor_unit(new_site):
    chaos = Chaos(new_site, ["alpha", "beta", "gamma"], payments=2_100, kills=10)

    seconds = await chaos.run()

    payments = {payment["id"]: payment for payment in chaos.shop.everything("/v1/payments")}
    print(
        f"ended {seconds:.0f} s after the faults", Counter(p["status"] for p in payments.values())
    )
    print(f"{len(chaos.operations)} captures and refunds; struck by", dict(chaos.struck))
    assert {mode for mode, count in chaos.struck.items() if count} == {f["mode"] for f in FAULTS}
    assert payments.keys() == chaos.acknowledged.keys()
    assert len(payments) == 2_100
    assert chaos.disagreements(payments.values()) == []

    operations = {o["id"]: o for p in payments.values() for o in p["captures"] + p["refunds"]}
    for acknowledged in chaos.operations.values():
        assert operations[acknowledged["id"]]["status"] == "succeeded"
    for acknowledged in chaos.acknowledged.values():
        if acknowledged["status"] in ("captured", "failed"):
            assert payments[acknowledged["id"]]["status"] == acknowledged["status"]
    assert (
        new_site.sql("SELECT * FROM account_totals WHERE account = 'suspense' AND amount <> 0")
        == []
    )
    assert [error for server in new_site.servers for error in server.errors()] == []
    assert new_site.json("audit", "verify")["ok"]
