"""The demo's scene about a marketplace: a split sale, one seller's refund, and a pay run."""

from devtools.demo.stage import Document, Stage
from domain.core.money import format_money

_ITEMS = {"Vinyl Attic": 160_00, "Paper Moon Prints": 130_00}
_SHIPPING, _REFUND = 5_00, 10_00
_BANK = {"routing_number": "021000021", "account_number": "000123456789"}


def _money(amount: int) -> str:
    return format_money(amount, "USD")


async def _sell(stage: Stage, key: str, sellers: list[Document]) -> None:
    market = await stage.call("/v1/merchants", {"name": "Sunday Market"}, key)
    splits = [{"merchant_id": each["id"], "amount": _ITEMS[each["name"]]} for each in sellers]
    method = {"provider_tokens": {"gamma": "pm_card_visa"}}
    total = sum(_ITEMS.values()) + _SHIPPING
    body = {"amount": total, "currency": "USD", "payment_method": method, "splits": splits}
    sale = await stage.call("/v1/payments", body, key, account=market["id"])
    await stage.until(sale, key, status="captured")
    stage.say(f"A shopper pays {_money(total)} once. The market keeps {_money(_SHIPPING)} of it.")

    refund = {"splits": [{"merchant_id": sellers[1]["id"], "amount": _REFUND}]}
    await stage.call(f"/v1/payments/{sale['id']}/refunds", refund, key, account=market["id"])
    await stage.until(sale, key, amount_refunded=_REFUND)
    (charge,) = await stage.charges(sale)
    stage.expect((charge["captured"], charge["refunded"]) == (total, _REFUND), "one charge")
    stage.say(f"{sellers[1]['name']} refunds {_money(_REFUND)}, and the other share is untouched.")


async def _scheduled_payout(stage: Stage, seller: Document) -> Document:
    async def payouts() -> list[Document]:
        return list((await stage.call("/v1/payouts", key=seller["api_key"]))["data"])

    return (await stage.eventually(payouts, f"a pay run to pay {seller['name']}"))[0]


async def run_a_marketplace(stage: Stage) -> None:
    stage.scene("A marketplace splits a sale between two sellers, at a fee of 10%")
    key = (await stage.call("/v1/keys", {"role": "platform"}, stage.admin_key))["api_key"]
    sellers = stage.sellers = [
        await stage.call("/v1/merchants", {"name": name, "pricing": {"percent": "10"}}, key)
        for name in _ITEMS
    ]
    await _sell(stage, key, sellers)

    await stage.sandbox("gamma/settle", {})

    async def has_settled() -> bool:
        rows = [await stage.call("/v1/balances", key=seller["api_key"]) for seller in sellers]
        return all(each["data"][0]["pending"] == 0 < each["data"][0]["available"] for each in rows)

    await stage.eventually(has_settled, "the sale to settle")
    for seller in sellers:
        path, bank = f"/v1/merchants/{seller['id']}", {"name": seller["name"], **_BANK}
        details = {"by": "Ann Archer", "account": bank}
        await stage.call(f"{path}/beneficiaries/USD", details, stage.admin_key, method="PUT")
        await stage.call(path, {"payout_schedule": {"interval": "daily"}}, key, method="PATCH")
    stage.say("The sale has settled. Both sellers are paid daily, so a pay run starts by itself.")

    rows = []
    for seller in sellers:
        payout = await _scheduled_payout(stage, seller)
        (share,) = (await stage.call("/v1/shares", key=seller["api_key"]))["data"]
        left = share["amount"] - share["amount_refunded"]
        stage.expect(payout["amount"] == left * 9 // 10, "a payout of the share, less the fee")
        amounts = share["amount"], share["amount_refunded"], left - share["net"], payout["amount"]
        rows.append((seller["name"], *map(_money, amounts)))
    stage.table(("Seller", "Share>", "Refunded>", "Platform's fee>", "In the pay run>"), rows)
