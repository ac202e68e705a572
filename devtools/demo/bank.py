"""The demo's scenes about the bank: paying the sellers, and the proof of funds."""

import asyncio
import json
import os
import time
from datetime import UTC, datetime

from devtools.demo.stage import Document, Stage
from domain.core.money import format_money
from infra.settings.installation import Installation
from service.sandbox_link import control

_ACCOUNT, _ROUTING = "4400112233", "011000015"
_OWN_MONEY = 2_500_00
_TO_BANK = "to-bank"
_FROM_BANK = "settlement/bank"


async def open_account(installation: Installation) -> None:
    account = {"currency": "USD", "routing_number": _ROUTING}
    opened = account | {"number": _ACCOUNT, "balance": _OWN_MONEY}
    await control(installation.settings.sandbox_url or "", "POST", "bank/accounts", opened)
    ours = {"name": "Example Platform Inc", "account_number": _ACCOUNT}
    start = {"cut_over": datetime.now(UTC).date(), "opening_balance": _OWN_MONEY}
    with installation.edit() as settings:
        settings["bank_accounts"] = {"main": account | ours | start}
        settings["finance"] = {"payout_folder": _TO_BANK, "auto_close": True}
        settings["reconciliation"] = {"watch_seconds": 0.5}


async def _exchange_files(stage: Stage, batches: int) -> None:
    """Plays the link to the bank, such as SFTP, which carries files between two folders."""

    async def written() -> list[str]:
        names = sorted(each.name for each in (stage.folder / _TO_BANK).glob("*.ach"))
        return names if len(names) == batches else []

    for name in await stage.eventually(written, "a payout file to be written"):
        content = await asyncio.to_thread((stage.folder / _TO_BANK / name).read_bytes)
        async with stage.session.post(f"{stage.sandbox_url}/control/bank/files", data=content) as r:
            receipt = await r.json()
        stage.expect(receipt["accepted"], f"the bank to take {name}, but it gave {receipt}")
        stage.say(f"{_TO_BANK}/{name} is written by itself, and the bank takes it.")

    statement = json.loads(await stage.sandbox(f"bank/accounts/{_ACCOUNT}/statement", {}))
    path = stage.folder / _FROM_BANK / statement["name"]
    path.write_text(statement["text"], encoding="utf-8")
    # A file that has only just changed would be left alone for ten seconds.
    os.utime(path, (time.time() - 60,) * 2)
    stage.say(f"The bank's statement arrives in {_FROM_BANK}/, and is imported from there.")


async def pay_the_sellers(stage: Stage) -> None:
    stage.scene("One approval sends the sellers' money to their banks")

    async def sealed() -> list[Document]:
        runs: list[Document] = (await stage.call("/v1/pay_runs", key=stage.admin_key))["data"]
        is_done = all(run["stage"] == "awaiting_approval" for run in runs)
        return runs if is_done and sum(run["payouts"] for run in runs) == len(stage.sellers) else []

    runs = await stage.eventually(sealed, "a pay run that awaits its approval")
    for run in runs:
        await stage.command("pay-run", "approve", str(run["number"]), "--by", "Bob Baker")
    await _exchange_files(stage, sum(len(run["batches"]) for run in runs))

    async def paid() -> list[Document]:
        lists = [await stage.call("/v1/payouts", key=each["api_key"]) for each in stage.sellers]
        payouts = [each["data"][0] for each in lists]
        return payouts if all(each["status"] == "succeeded" for each in payouts) else []

    payouts = await stage.eventually(paid, "the statement to show both payouts")
    transfers = json.loads(await stage.sandbox("bank/transfers"))["data"]
    at_the_bank = sorted((each["amount"], each["status"]) for each in transfers)
    stage.expect(at_the_bank == sorted((x["amount"], "paid") for x in payouts), "each paid once")
    amounts = " and ".join(format_money(each["amount"], "USD") for each in payouts)
    stage.say(f"Paid once each, by the bank's own books: {amounts}.", "green")


async def prove_the_funds(stage: Stage) -> None:
    stage.scene("The proof of funds: is the money that is owed to merchants really there?")

    async def proof() -> list[Document]:
        rows: list[Document] = (await stage.call("/v1/reports/funds", key=stage.admin_key))["data"]
        return [] if any(row["on_its_way_in"] or row["on_its_way_out"] for row in rows) else rows

    rows = await stage.eventually(proof, "the statement to confirm every provider's payout")
    columns = ("owed", "at_bank", "at_providers", "surplus")
    stage.table(
        ("Owed to merchants>", "At the bank>", "At providers>", "Surplus>"),
        ([format_money(row[name], row["currency"]) for name in columns] for row in rows),
    )
    (account,) = json.loads(await stage.sandbox("bank/accounts"))["data"]
    (dollars,) = (row for row in rows if row["currency"] == "USD")
    stage.expect(dollars["at_bank"] == account["balance"], "the bank's own balance")
    stage.expect(all(row["surplus"] >= 0 for row in rows), "no shortfall")
    stage.say("Dollars are by the bank's statement, and the others by the cash book.")
    stage.say("Every currency is covered.", "green")
