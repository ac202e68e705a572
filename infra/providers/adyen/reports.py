"""Downloads the reports that Adyen announces.

A notification's signature covers the report's name and account, but not its URL. So that URL is
used only if it is on a host of ours or Adyen's and names that same report. Otherwise the report
is asked for at its usual address, and an altered notification can neither take our key elsewhere
nor keep the real report from us.
"""

import asyncio
import re
from pathlib import Path
from typing import NamedTuple

import orjson
from yarl import URL

from domain.core.values import HOUR, SECOND
from infra.providers.adyen.webhooks import untrusted_reason
from infra.providers.connection import Connection
from infra.providers.connections import Download
from infra.providers.transport import (
    READ_TIMEOUT,
    NoReplyError,
    Transport,
    base_url,
    deadline_in,
    is_loopback,
)
from orchestration.providers import ProviderUnreachableError, RawEvent

REPORT_AVAILABLE = "REPORT_AVAILABLE"
MAX_REPORT_BYTES = 2**30

_DOWNLOADS = "/reports/download"
_ACCOUNT = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}"
# Reports that somebody has filtered have other names. They hold only parts of batches.
_NAME = r"(?:external_)?settlement_detail_report_(?:batch_)?[0-9][0-9A-Za-z_:-]{0,80}\.[a-z]{3,4}"
_REFUSALS = {
    401: "Adyen refused the key. Check the provider's report_api_key",
    403: "The key lacks the Merchant Report Download role for this account. Check report_api_key",
}


class DownloadError(ProviderUnreachableError):
    """The message never quotes the key or Adyen's answer."""


class Report(NamedTuple):
    account: str
    name: str

    @property
    def is_settlement_report(self) -> bool:
        return bool(re.fullmatch(_ACCOUNT, self.account) and re.fullmatch(_NAME, self.name))


def announced(raw_event: RawEvent) -> tuple[Report, str] | None:
    """The settlement report that a verified webhook announces, with its unchecked URL."""
    if raw_event.type != REPORT_AVAILABLE or untrusted_reason(raw_event):
        return None
    item = orjson.loads(raw_event.payload)
    report = Report(str(item.get("merchantAccountCode")), str(item.get("pspReference")))
    if item.get("success") != "true" or not report.is_settlement_report:
        return None
    return report, str(item.get("reason") or "")


class Hosts(NamedTuple):
    """Where reports may come from. With a configured host, even Adyen's own are not asked."""

    live: bool
    configured: str | None

    @classmethod
    def of(cls, connection: Connection, report_url: str | None) -> "Hosts":
        api = URL(connection.url or "")
        # The keys of a sandbox on this machine mean nothing to Adyen, and must not go there.
        local = str(api.origin()) if is_loopback(api.host or "") else None
        configured = report_url or local
        return cls(connection.live, configured and base_url(configured))

    def usual_url(self, report: Report) -> str:
        root = self.configured or f"https://ca-{self._platform}.adyen.com"
        return f"{root}{_DOWNLOADS}/MerchantAccount/{report.account}/{report.name}"

    def checked_url(self, report: Report, url: str) -> str:
        """The whole text must fit one pattern, so no two URL parsers can disagree about it."""
        adyen = rf"https://ca-{self._platform}(?:-[a-z]{{2,4}})?\.adyen\.com"
        owner = f"(?:MerchantAccount/{re.escape(report.account)}|Company/{_ACCOUNT})"
        root = f"(?:{adyen}|{re.escape(self.configured)})" if self.configured else adyen
        found = re.fullmatch(f"({root})({_DOWNLOADS}/{owner}/{re.escape(report.name)})", url)
        return f"{self.configured or found[1]}{found[2]}" if found else self.usual_url(report)

    @property
    def _platform(self) -> str:
        return "live" if self.live else "test"


class Reports:
    """`connection` has the key of Adyen's report user."""

    def __init__(self, connection: Connection, hosts: Hosts) -> None:
        self._connection = connection
        self._hosts = hosts

    async def download(self, report: Report, url: str, path: Path) -> bool:
        """Write the report to the path. Returns False if Adyen has no such report."""
        usual = self._hosts.usual_url(report)
        for address in dict.fromkeys((self._hosts.checked_url(report, url), usual)):
            status = await self._get(address, path)
            if status == 200:
                return True
        if status == 404:
            return False
        cause = "Adyen's answer is a redirect, and none is followed" if status // 100 == 3 else None
        raise DownloadError(f"{_REFUSALS.get(status, cause) or 'Adyen refused'} (HTTP {status}).")

    async def _get(self, url: str, path: Path) -> int:
        root, _, rest = url.rpartition(_DOWNLOADS)
        transport = Transport(root, {"X-API-Key": self._connection.api_key}, self._connection)
        try:
            with await asyncio.to_thread(path.open, "wb") as file:
                download = Download(file, MAX_REPORT_BYTES, READ_TIMEOUT / SECOND)
                reply = await transport.get(_DOWNLOADS + rest, deadline_in(HOUR), download)
        except NoReplyError as error:
            if error.code == "answer_too_large":
                raise DownloadError(f"It is over {MAX_REPORT_BYTES:,} bytes.") from None
            raise DownloadError(f"{root} gave no complete answer: {error.code}.") from None
        finally:
            await transport.close()
        if reply.status != 200:
            await asyncio.to_thread(path.unlink)
        return reply.status
