"""The demo, scene by scene. Each checks what it claims, and stops the demo if it is untrue."""

import json
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from devtools.demo import bank, books, console, fraud, marketplace, notifications, payments, vault
from devtools.demo.stage import Stage
from infra.settings.installation import Installation
from service.sandbox_link import control

_SCENES = (
    payments.take_payments,
    payments.lose_an_answer,
    payments.ride_out_an_outage,
    vault.pay_from_the_vault,
    fraud.outlast_the_fraud_vendor,
    notifications.tell_the_merchant,
    books.show_balances,
    books.reconcile,
    marketplace.run_a_marketplace,
    bank.pay_the_sellers,
    books.audit,
    bank.prove_the_funds,
)


@asynccontextmanager
async def prepare(folder: Path) -> AsyncIterator[None]:
    installation = Installation.load(folder)
    with installation.edit() as settings:
        # The demo's merchant listens on this machine.
        settings["notifications"] = {"allow_private_addresses": True, "retry_first_seconds": 0.5}
        for name in ("beta", "gamma"):
            settings.setdefault("providers", {})[name]["fetch"] = True
    await bank.open_account(installation)
    account = await control(installation.settings.sandbox_url or "", "GET", "fraud")
    fraud.use_sandbox_vendor(installation, json.loads(account))
    async with vault.vault_beside(folder):
        yield


async def tell(stage: Stage) -> None:
    for scene in _SCENES:
        await scene(stage)


async def invite(stage: Stage) -> None:
    link = await console.open_console(stage)
    method = {"provider_tokens": {"alpha": "pm_card_visa", "beta": "pm_card_visa"}}
    headers = (
        f"Authorization: Bearer {stage.merchant['api_key']}",
        "Content-Type: application/json",
        "Idempotency-Key: my-first-payment",
    )
    curl = ["curl", "-sS", f"{stage.url}/v1/payments"]
    curl += [word for header in headers for word in ("-H", header)]
    curl += ["-d", json.dumps({"amount": 1999, "currency": "USD", "payment_method": method})]
    stage.console.print(f"\nStill serving on {stage.url}. Take a payment:\n", style="bold")
    lines = (
        shlex.join(curl),
        "",
        "A case, an unknown, a dead letter and a fraud review wait in the console. Sign in once:",
        link,
        "",
        f"Admin key:     {stage.admin_key}",
        f"Installation:  --dir {shlex.quote(str(stage.folder))}",
        f"Sandbox:       {stage.sandbox_url}/control/providers",
        "Ctrl-C ends the demo and deletes its data.",
    )
    # Rich is bypassed, because it would wrap the lines and make them hard to copy.
    print("\n".join(lines), flush=True)
