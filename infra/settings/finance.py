"""`[finance]`: periods and reports."""

from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, Field

from infra.settings.base import Section

# Codes are strings, because their leading zeros matter.
AccountCodes = dict[str, Annotated[str, Field(pattern=r"^[0-9A-Za-z][ -~]{0,63}$")]]
# A letter or digit comes first, so that no spreadsheet takes it for a formula.
Name = Annotated[str, Field(pattern=r"^\w[^\x00-\x1f]{0,254}$")]
WorkingDays = Annotated[int, Field(ge=0, le=260)]


def _known_zone(name: str) -> str:
    try:
        # `localtime` would mean another zone on each machine.
        if name != "localtime":
            return ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    raise ValueError("is not a time zone such as Europe/Berlin")


TimeZone = Annotated[str, AfterValidator(_known_zone)]


class FinanceSettings(Section):
    time_zone: TimeZone = "UTC"
    auto_close: bool = False
    auto_close_after_seconds: float = Field(default=3600, ge=0, le=31 * 86_400)
    """How long after its end a day stays open in any case."""
    payout_folder: Path | None = None
    """Where the files of payout batches are written as soon as they are ready."""
    account_codes: AccountCodes = {}
    """Codes by account. `provider_fees` covers every `provider_fees:NAME` that is not listed."""
    account_names: dict[str, Name] = {}
    """Likewise for QuickBooks Online, which finds an account by its name."""
    xero_tax_rate: Name = "Tax Exempt"
    """What the Xero organisation calls its rate for no tax."""
    quickbooks_date_format: Literal["MM/DD/YYYY", "DD/MM/YYYY"] = "MM/DD/YYYY"
    pays_after_working_days: WorkingDays = 2
    provider_pays_after_working_days: dict[str, WorkingDays] = {}

    def pays_after(self, provider: str) -> int:
        """Working days from a capture until its money reaches the bank, for the cash forecast."""
        return self.provider_pays_after_working_days.get(provider, self.pays_after_working_days)
