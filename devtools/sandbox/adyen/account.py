"""One Adyen company account: its references, and the notifications it sends."""

import hmac
import re
from base64 import b32encode, b64encode
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

import orjson
from pydantic import BaseModel, ConfigDict

from devtools.sandbox.backend import Backend
from devtools.sandbox.books import Charge
from devtools.sandbox.money import wire_exponents
from devtools.sandbox.wire import Json

COMPANY = "GammaCompany"
MERCHANT_ACCOUNT = "GammaECOM"
MERCHANT_ACCOUNTS = re.compile(rf"{MERCHANT_ACCOUNT}([_-][A-Za-z0-9_-]{{1,70}})?")
EXPONENTS = wire_exponents(
    {
        0: "CVE DJF GNF IDR JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF",
        2: "CLP ISK",
        3: "BHD IQD JOD KWD LYD OMR TND",
    }
)
_HEADERS = {"Content-Type": "application/json; charset=utf-8"}


class Settings(BaseModel):
    """The features that can be switched off in Adyen's Customer Area."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    three_d_secure: bool = True
    three_d_secure_result: bool = True
    raw_acquirer_result: bool = True
    recurring_details: bool = True
    network_transaction_reference: bool = True
    multiple_partial_captures: bool = True

    def shown(self, additional_data: dict[str, str]) -> dict[str, str]:
        prefixes = {
            "threeD": self.three_d_secure_result,
            "refusalReasonRaw": self.raw_acquirer_result,
            "tokenization.": self.recurring_details,
            "networkTxReference": self.network_transaction_reference,
        }
        hidden = tuple(prefix for prefix, is_on in prefixes.items() if not is_on)
        return {k: v for k, v in additional_data.items() if not k.startswith(hidden)}


class Account:
    def __init__(self, backend: Backend) -> None:
        self.settings = Settings()
        self.backend = backend
        self.world = backend.world
        self.books = backend.books
        self.hmac_key = self.world.random.randbytes(32)
        # Adyen does not require a merchant's references to be unique.
        self.charges_by_reference: dict[tuple[str, str], list[Charge]] = {}

    def new_psp_reference(self) -> str:
        return b32encode(self.world.random.randbytes(10)).decode()

    def notify(
        self,
        event_code: str,
        charge: Charge,
        psp_reference: str,
        amount: int,
        *,
        reference: str | None = None,
        currency: str | None = None,
        success: bool = True,
        reason: str = "",
        additional_data: dict[str, str] | None = None,
    ) -> None:
        """An event with a reference of its own names the payment in `originalReference`."""
        item = {
            "additionalData": additional_data or {},
            "amount": {"currency": currency or charge.currency, "value": amount},
            "eventCode": event_code,
            "merchantAccountCode": charge.merchant_account,
            "merchantReference": reference or charge.reference,
            "paymentMethod": brand(charge),
            "pspReference": psp_reference,
            "reason": reason,
            "success": "true" if success else "false",
        }
        if psp_reference != charge.id:
            item["originalReference"] = charge.id
        self.publish(item)

    def publish(self, item: Json) -> None:
        self.backend.outbox.publish(
            item["eventCode"], partial(self._render_webhook, item, self.world.now())
        )

    def _render_webhook(self, item: Json, happened: float) -> tuple[dict[str, str], bytes]:
        signed = (
            item["pspReference"],
            item.get("originalReference", ""),
            item["merchantAccountCode"],
            item["merchantReference"],
            str(item["amount"]["value"]),
            item["amount"]["currency"],
            item["eventCode"],
            item["success"],
        )
        signature = b64encode(hmac.digest(self.hmac_key, ":".join(signed).encode(), "sha256"))
        sealed = item | {
            "additionalData": item.get("additionalData", {})
            | {"hmacSignature": signature.decode()},
            "eventDate": local_time(happened).isoformat(timespec="seconds"),
        }
        envelope = {"live": "false", "notificationItems": [{"NotificationRequestItem": sealed}]}
        return _HEADERS, orjson.dumps(envelope)


def brand(charge: Charge) -> str:
    return "mc" if charge.token.card.brand == "mastercard" else charge.token.card.brand


def local_time(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, ZoneInfo("Europe/Amsterdam"))
