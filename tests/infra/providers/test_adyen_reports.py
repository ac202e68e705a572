"""A report's URL is not signed. Its checks are pure, and downloads go to servers on loopback."""

import asyncio
from contextlib import asynccontextmanager

import orjson
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from domain.core.values import MILLISECOND
from infra.providers.adyen import reports
from infra.providers.adyen.reports import DownloadError, Hosts, Report, Reports, announced
from infra.providers.connection import Connection
from orchestration.providers import RawEvent

REPORT = Report("ShopECOM", "settlement_detail_report_batch_7.csv")
PATH = f"/reports/download/MerchantAccount/ShopECOM/{REPORT.name}"
USUAL = f"https://ca-live.adyen.com{PATH}"


@pytest.mark.parametrize(
    "url",
    [
        USUAL,
        f"https://ca-live-us.adyen.com{PATH}",
        f"https://ca-live.adyen.com/reports/download/Company/Shop/{REPORT.name}",
    ],
)
def test_adyens_own_address_for_the_report_is_used(url):
    assert Hosts(live=True, configured=None).checked_url(REPORT, url) == url


@pytest.mark.parametrize(
    "url",
    [
        "",
        f"http://ca-live.adyen.com{PATH}",
        f"https://ca-test.adyen.com{PATH}",
        f"https://ca-live.adyen.com.example{PATH}",
        f"https://ca-live.adyen.com@other.example{PATH}",
        f"https://other.example\\@ca-live.adyen.com{PATH}",
        f"https://ca-live.adyen.com:8443{PATH}",
        f"https://other.example/{USUAL}",
        f"{USUAL}?next=other.example",
        f"{USUAL}\n",
        USUAL.replace("_7.", "_6."),
        USUAL.replace("ShopECOM", "ShopPOS"),
        USUAL.replace("MerchantAccount/ShopECOM", "Company/.."),
    ],
)
def test_any_other_address_gives_way_to_the_usual_one(url):
    assert Hosts(live=True, configured=None).checked_url(REPORT, url) == USUAL


def test_with_a_configured_host_or_a_sandbox_no_other_host_is_asked():
    sandbox = Connection(api_key="k", url="http://127.0.0.1:9/v72")
    proxy = Hosts.of(Connection(api_key="k", live=True), "https://proxy.example/adyen/")

    assert proxy.checked_url(REPORT, USUAL) == f"https://proxy.example/adyen{PATH}"
    test_platform = USUAL.replace("live", "test")
    assert Hosts.of(sandbox, None).checked_url(REPORT, test_platform) == f"http://127.0.0.1:9{PATH}"


@pytest.mark.parametrize(
    ("changes", "is_wanted"),
    [
        ({}, True),
        ({"pspReference": "external_settlement_detail_report_2027_01_31.csv"}, True),
        ({"pspReference": "report_2022-11-01T00:00:00.csv"}, False),
        ({"pspReference": "settlement_detail_report_1/../../x.csv"}, False),
        ({"merchantAccountCode": ".."}, False),
        ({"success": "false"}, False),
    ],
)
def test_only_a_settlement_report_with_a_plain_name_is_wanted(changes, is_wanted):
    item = {"merchantAccountCode": "ShopECOM", "pspReference": REPORT.name, "success": "true"}
    raw_event = RawEvent("id", "REPORT_AVAILABLE", "id", orjson.dumps(item | changes))

    assert bool(announced(raw_event)) == is_wanted
    assert announced(raw_event._replace(id="other_platform:1")) is None


@asynccontextmanager
async def host(answer):
    keys = []

    async def handle(request):
        keys.append(request.headers.get("X-API-Key"))
        return await answer(request)

    async with RawTestServer(handle, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}", keys


def download(url, path, announced_at=""):
    connection = Connection(api_key="report-key")
    return Reports(connection, Hosts.of(connection, url)).download(REPORT, announced_at, path)


async def whole(request):
    return web.Response(body=b"the report")


def test_the_key_goes_neither_to_an_announced_host_nor_after_a_redirect(tmp_path):
    async def scenario():
        async with host(whole) as (other, others_keys), host(whole) as (ours, keys):

            async def redirect(request):
                return web.Response(status=302, headers={"Location": other + PATH})

            assert await download(ours, tmp_path / "report", other + PATH)
            async with host(redirect) as (redirecting, _):
                with pytest.raises(DownloadError, match="redirect"):
                    await download(redirecting, tmp_path / "redirected")
            return keys, others_keys

    assert asyncio.run(scenario()) == (["report-key"], [])
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"the report"]


async def too_long(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(b"x" * 2_000)
    return response


async def cut_off(request):
    response = web.StreamResponse(headers={"Content-Length": "500"})
    await response.prepare(request)
    await response.write(b"a whole row\n")
    request.transport.close()
    return response


@pytest.mark.parametrize(
    ("answer", "cause"), [(too_long, "over 1,000 bytes"), (cut_off, "no complete answer")]
)
def test_a_report_that_is_too_large_or_cut_off_is_refused(tmp_path, monkeypatch, answer, cause):
    monkeypatch.setattr(reports, "MAX_REPORT_BYTES", 1_000)

    async def scenario():
        async with host(answer) as (url, _):
            await download(url, tmp_path / "report")

    with pytest.raises(DownloadError, match=cause):
        asyncio.run(scenario())


def test_a_server_that_never_begins_its_answer_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "READ_TIMEOUT", 50 * MILLISECOND)

    async def scenario():
        given_up = asyncio.Event()

        async def silent(request):
            await given_up.wait()
            return await whole(request)

        async with host(silent) as (url, _):
            with pytest.raises(DownloadError, match="timeout"):
                await download(url, tmp_path / "report")
            given_up.set()

    asyncio.run(scenario())
