from tests.console.support import first_admin
from tests.regions.conftest import new_pair
from tests.site import eventually

__all__ = ["new_pair"]


def test_a_standby_passes_the_console_on_and_serves_its_own_copy_when_cut_off(new_pair):
    pair = new_pair()
    home, standby = pair.start()
    payment = home.merchant().charge(reference="order 7")
    there = first_admin(home).at(standby.server)

    assert "gamma is now off" in there.do("/providers/gamma/mode", mode="off").text
    assert "Standby behind home" in there.read("")
    assert "first this one Home 1 second Standby 1" in there.read("/regions")

    pair.settle()
    standby.links["peer"].cut()
    eventually(
        lambda: "Standby\N{RIGHT SINGLE QUOTATION MARK}s copy" in there.http.get("/console").text
    )
    assert there.get("/payments", q="order 7").url.path.endswith(payment["id"])
    assert "Switched off" in there.read("/providers")
    assert "second this one Standby 1 The other No answer" in there.read("/regions")
    assert there.post("/providers/gamma/mode", mode="auto").status_code == 503
