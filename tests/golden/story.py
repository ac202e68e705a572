"""Drives an installation until it has written every topic, and leaves some work unfinished.

It uses the commands of the release that is being recorded. Bring it up to date for each release.
"""

import csv
import io
import subprocess
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from devtools.demo.fraud import use_sandbox_vendor
from infra.settings.installation import Installation
from tests.api.console.support import IBAN, dead_webhook, first_admin
from tests.golden.kept import ANN, BOB, WHY
from tests.launcher import launch
from tests.log import gate_before
from tests.orchestration.notifications.support import Receiver, subscribe
from tests.site import checked, eventually
from tests.vault.support import CARD, NETWORK_TOKEN, order, store_card

PASSWORD = "a kept pass phrase"
STRIPE_HEADER = "balance_transaction_id,created,currency,gross,fee,net,reporting_category,source_id"


def day(days_ago):
    return str(datetime.now(UTC).date() - timedelta(days=days_ago))


def shards_of(site):
    return site.schema, f"{site.schema}_1"


def count(site, topic):
    queries = (f"SELECT count(*) FROM {each}.events WHERE topic = %s" for each in shards_of(site))
    return sum(site.sql(query, topic)[0][0] for query in queries)


def wait_for(site, topic):
    eventually(lambda: count(site, topic), 400)


def restart(site, **sections):
    port = site.server.port
    site.server.stop()
    with site.edit() as settings:
        for name, values in sections.items():
            settings.setdefault(name, {}).update(values)
    site.serve(port)


def write(site, name, text):
    (site.root / "files" / name).write_text(text)
    return site.root / "files" / name


def reconcile(site, provider, name, text):
    return site.json("reconcile", "--provider", provider, write(site, name, text), status=None)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def text_of(rows, without=()):
    text = io.StringIO()
    columns = [name for name in rows[0] if name not in without]
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def open_case(site, kind):
    return eventually(lambda: site.admin.get("/v1/cases", kind=kind)["data"])[0]["id"]


def kill_at(site, topic, *command):
    """Runs a command with no service, and kills it while it is writing this topic."""
    with site.connect() as gate:
        gate.execute("SELECT pg_advisory_lock(1)")
        gate.execute(f"CREATE FUNCTION public.gate() {gate_before(topic, 1)}")
        for shard in shards_of(site):
            gate.execute(
                f"CREATE TRIGGER gate AFTER INSERT ON {shard}.event_log FOR EACH ROW"
                " EXECUTE FUNCTION public.gate()"
            )
        with launch("api.cli", *command, "--dir", site.folder, stdout=subprocess.PIPE) as process:
            waiting = "SELECT FROM pg_locks WHERE NOT granted AND objid = 1"
            eventually(lambda: gate.execute(waiting).rowcount)
            process.kill()
    site.sql("DROP FUNCTION public.gate CASCADE")


def configure(site):
    with site.edit() as settings:
        settings["database"]["more_shards"] = [{}]
        settings["payments"].update(max_retries=0, unknown_alert_after_seconds=3)
        settings["breakers"].update(open_first_seconds=0.1, open_longest_seconds=0.2)
        settings["notifications"] = {
            "allow_private_addresses": True,
            "note_progress_every_seconds": 0.3,
        }
        for provider in settings["providers"].values():
            provider["not_found_is_final_after_seconds"] = 1
    use_sandbox_vendor(Installation.load(site.folder), site.sandbox.get("fraud"))
    with site.edit() as settings:
        settings["fraud"]["deadline_ms"] = 5_000


def onboard(site, shop):
    site.run("onboard", "cut-over", day(5), "--provider", "alpha")
    balances = (
        "account,merchant_id,currency,amount_minor\n"
        f"merchant_available,{shop.id},USD,90000\nbank,,USD,90000\n"
    )
    approved = "--cut-over", day(5), *ANN, "--approved-by", BOB[1]
    site.run("onboard", "balances", write(site, "balances.csv", balances), *approved)
    payments = (
        "merchant_id,provider_ref,amount_minor,currency,date,settled\n"
        f"{shop.id},pi_before,2500,USD,{day(9)},yes\n"
    )
    site.run("onboard", "payments", write(site, "payments.csv", payments), "--provider", "alpha")
    site.run("onboard", "rule", "pos", "--provider", "alpha", "--reference-prefix", "till-")
    # More entries than a balance holds before it is given a snapshot.
    fees = (f"txn_fee{n},{day(3)} 12:00:00,usd,-0.01,0.00,-0.01,fee," for n in range(1_010))
    reconcile(site, "alpha", "fees.csv", "\n".join((STRIPE_HEADER, *fees)))
    site.run("close", "day", day(2), *ANN)


def administer(site, shop):
    key = checked(site.admin.post("/v1/keys", {"role": "finance"}))
    site.admin.http.delete(f"/v1/keys/{key['id']}").raise_for_status()
    checked(site.admin.http.patch(f"/v1/merchants/{shop.id}", json={"descriptor": "CAFE"}))
    checked(site.admin.http.put(f"/v1/merchants/{shop.id}/sub_accounts/terrace"))
    root = first_admin(site)
    root.colleague("operator", PASSWORD, "ada")
    root.colleague("viewer", PASSWORD, "gone")
    site.run("operators", "disable", "gone")
    site.run("provider", "off", "beta", *WHY)
    site.run("provider", "auto", "beta", *WHY)
    incident = site.json("incident", "open", "Card payments are slow", "--note", "We know.", *WHY)
    site.run("incident", "note", incident["id"], "--note", "The queue is draining.", *WHY)
    site.run("incident", "close", incident["id"], "--note", "All have completed.", *WHY)
    dead_webhook(site)
    return key["api_key"]


def subscribe_to_events(site, shop):
    receiver = Receiver()
    kept, removed = subscribe(shop, receiver), subscribe(shop, receiver, types=["refund.*"])
    path = f"/v1/endpoints/{kept['id']}"
    shop.http.delete(f"/v1/endpoints/{removed['id']}").raise_for_status()
    checked(shop.post(f"{path}/secrets", {}))
    shop.charge()
    receiver.wait(1)
    wait_for(site, "endpoint.progress_noted.v1")
    # Its port is about to be closed, so nothing may ever be sent there again.
    checked(shop.http.patch(path, json={"enabled": False}))
    receiver.shutdown()


def trade(site, shop, provider):
    sandbox, via = site.sandbox, [provider]
    shop.pay(700, via=via, token="pm_card_chargeDeclinedStolenCard", order_id=provider)
    refunded = shop.charge(10_000, via=via, order_id=provider, metadata={"note": "é"}, key=provider)
    shop.refund(refunded, 2_500)
    shop.wait_for(refunded, amount_refunded=2_500)
    shop.refund(refunded, 1_000)
    shop.wait_for(refunded, amount_refunded=3_500)
    sandbox.post(f"{provider}/refunds/{sandbox.refunds(provider)[-1]['id']}/fail")
    shop.wait_for(refunded, amount_refunded=2_500)
    held = shop.wait_for(shop.pay(12_000, "JPY", via, capture="manual"), "authorized")
    shop.capture(held, 7_000)
    shop.wait_for(held, "captured")
    shop.wait_for(shop.cancel(shop.pay(500, via=via, capture="manual")), "canceled")
    sandbox.fault(provider, "drop_request", count=1)
    disputed = shop.charge(4_000, "EUR", via)
    sandbox.post(f"{provider}/charges/{site.charges(disputed)[0]['id']}/dispute")
    shop.wait_for(disputed, amount_disputed=4_000)


def meet_faults(site, shop):
    sandbox = site.sandbox
    saved = {"provider_tokens": {"alpha": "pm_card_chargeDeclined"}}
    saved["provider_customers"] = {"alpha": "cus_1"}
    checked(shop.post("/v1/payments", {"amount": 800, "currency": "USD", "payment_method": saved}))
    failed = shop.wait_for(shop.pay(3_000, via=["gamma"], capture="manual"), "authorized")
    shop.capture(failed)
    shop.wait_for(failed, "captured")
    sandbox.post(f"gamma/charges/{site.charges(failed)[0]['id']}/fail_capture")
    shop.wait_for(failed, "failed")

    # An operator gives up on a capture that did succeed, which makes it a surplus charge.
    surplus = shop.wait_for(shop.pay(1_200, via=["gamma"], capture="manual"), "authorized")
    sandbox.delivery("gamma", paused=True)
    capture = shop.capture(surplus)["id"]
    settle = "dead-letters", "settle", capture, "--outcome", "not_done", "--evidence", "None seen"
    eventually(lambda: site.run(*settle, status=None).returncode == 0)
    shop.cancel(surplus)
    sandbox.heal()
    wait_for(site, "attempt.described.v1")

    payment = shop.charge(via=["beta"])
    sandbox.fault("beta", "rate_limit", count=1)
    shop.refund(payment, 400)
    wait_for(site, "attempt.parked.v1")
    sandbox.fault("beta", "rate_limit", count=1)
    parked = shop.wait_for(shop.pay(via=["beta"]), "needs_attention")
    site.run("dead-letters", "redrive", payment["id"], parked["id"], *WHY)
    shop.wait_for(parked, "captured")
    shop.wait_for(payment, amount_refunded=400)

    sandbox.fault("alpha", "drop_request")
    shop.charge(via=["alpha", "beta"])
    sandbox.heal()


def outlast_an_outage(site, shop):
    """A capture waits five minutes for a provider that is off, while its hold nears its end."""
    week = 7 * 86_400
    restart(site, payments={"reauthorize_before_expiry_seconds": week - 4})
    checked(site.admin.http.patch(f"/v1/merchants/{shop.id}", json={"reauthorize": True}))
    method = {"provider_tokens": dict.fromkeys(["alpha", "beta"], "pm_card_visa")}
    saved = method | {"provider_customers": {"alpha": "cus_1", "beta": "cus_2"}}
    hold = {"amount": 900, "currency": "USD", "capture": "manual"}
    holds = [
        checked(shop.post("/v1/payments", hold | {"payment_method": each}))
        for each in (method, saved)
    ]
    for provider in ("alpha", "beta"):
        site.run("provider", "off", provider, *WHY)
    for payment in holds:
        shop.capture(payment)
    shop.cancel(shop.pay())
    wait_for(site, "payment.reauthorization_ruled_out.v1")
    wait_for(site, "payment.reauthorization_put_off.v1")
    for provider in ("alpha", "beta"):
        site.run("provider", "auto", provider, *WHY)
    for payment in holds:
        shop.wait_for(payment, "captured")
    restart(site, payments={"reauthorize_before_expiry_seconds": 86_400})


def screen_for_fraud(site, shop):
    def pay(name):
        shopper = {"email": f"{name}@example.com", "ip_address": "203.0.113.7"}
        return shop.pay(6_400, via=["beta"], shopper=shopper)

    doubtful = shop.wait_for(pay("doubtful"), reason="held_for_review")
    site.run("fraud", "reject", doubtful["id"], *ANN, *WHY)
    shop.wait_for(doubtful, "canceled")
    site.sandbox.post("fraud", down=True)
    restart(site, fraud={"hold_for_seconds": 1})
    unscored, scored = pay("ada"), pay("bob")
    for payment in (unscored, scored):
        shop.wait_for(payment, "captured")
    for shard in shards_of(site):
        site.sql(
            f"UPDATE {shard}.fraud_checks SET details = NULL"
            f" WHERE at = (SELECT max(at) FROM {shard}.fraud_checks WHERE details IS NOT NULL)"
        )
    site.sandbox.post("fraud")
    restart(site, fraud={"hold_for_seconds": 3 * 86_400})
    wait_for(site, "payment.rescored.v1")


def use_the_vault(site, shop):
    kept, deleted = (store_card(shop, card)["token"] for card in (CARD, NETWORK_TOKEN))
    shop.wait_for(checked(shop.post("/v1/payments", order(kept))), "captured")
    shop.http.delete(f"/v1/vault/tokens/{deleted}").raise_for_status()
    return kept, deleted


def shifted(row, by, *columns):
    return row | {name: str(Decimal(row[name]) + Decimal(by)) for name in columns}


def settle_with_differences(site, shop):
    sandbox = site.sandbox
    short, costly, doubled, disputed = (shop.charge(5_000 + n) for n in range(4))
    sandbox.wait_for_webhooks("alpha")
    sandbox.delivery("alpha", paused=True)
    sandbox.post(f"alpha/charges/{site.charges(disputed)[0]['id']}/dispute")
    rows = []
    for row in rows_of(sandbox.settle("alpha")):
        if short["id"] in row.values():
            row = shifted(row, "-1", "gross", "net")
        elif row["gross"] == "7000":
            # Stripe may credit the whole hold of a partial capture.
            row = shifted(row, "5000", "gross", "net")
        elif costly["id"] in row.values():
            row = shifted(shifted(row, "1", "fee"), "-1", "net")
        elif doubled["id"] in row.values():
            ids = ("balance_transaction_id", "source_id", "charge_id", "payment_intent_id")
            rows.append(row)
            row = row | {name: f"{row[name]}2" for name in ids}
        rows.append(row)
    payout = "automatic_payout_id", "automatic_payout_effective_at"
    reconcile(site, "alpha", "alpha-early.csv", text_of(rows, without=payout))
    reconcile(site, "alpha", "alpha.csv", text_of(rows))
    sandbox.heal()
    wait_for(site, "payment.dispute_movement_recognized.v1")

    case = open_case(site, "amount_mismatch")
    site.run("cases", "assign", case, ANN[1])
    site.run("cases", "note", case, "Asked alpha", *ANN)
    site.run("cases", "write-off", case, *ANN, *WHY)

    def stranger(amount):
        line = f"txn_x,{day(0)} 00:00:00,usd,{amount},0.00,{amount},charge,ch_x"
        return reconcile(site, "alpha", f"stranger-{amount}.csv", f"{STRIPE_HEADER}\n{line}")

    case = stranger("250.00")["cases"][0]["id"]
    site.run("cases", "write-off", case, *ANN, *WHY, status=None)
    site.run("cases", "reject", case, *BOB, *WHY)
    stranger("25.00")
    site.run("cases", "dismiss", case, *ANN, *WHY)
    stranger("260.00")
    site.run("cases", "adjust", case, "--account", "other_system:pos", *ANN, *WHY, status=None)

    reconcile(site, "beta", "beta.csv", sandbox.settle("beta", "balance_history"))
    rows = rows_of(sandbox.settle("gamma"))
    last = max(n for n, row in enumerate(rows) if row["Net Debit (NC)"] and "Payout" in row["Type"])
    rows[last] = shifted(rows[last], "-1", "Net Debit (NC)")
    reconcile(site, "gamma", "gamma.csv", text_of(rows))
    site.run("cases", "write-off", open_case(site, "batch_mismatch"), *ANN, *WHY)

    shop.charge(1_100, via=["beta"])
    usual = "provider_settles_within_days"
    restart(site, reconciliation={usual: {"beta": 1e-6}, "sweep_seconds": 0.2})
    wait_for(site, "payment.settlement_overdue.v1")
    restart(site, reconciliation={usual: {"beta": 7}, "sweep_seconds": 60})
    return case


def pay_out(site, shop):
    def ask(amount):
        return checked(shop.post("/v1/payouts", {"amount": amount, "currency": "USD"}))["id"]

    def give_bank_details(name):
        details = write(site, "bank.toml", f'name = "{name}"\niban = "{IBAN}"\n')
        site.run("beneficiary", "set", shop.id, "USD", details, *ANN)

    export = "payouts", "export", "--out", site.root / "to-bank", *ANN
    give_bank_details("Cafe Limited")
    _, returned = ask(1_000), ask(2_000)
    port = site.server.port
    site.server.stop()
    kill_at(site, "payout.batched.v1", *export)
    give_bank_details("Café Ltd")
    site.run(*export, status=None)
    site.run(*export, status=None)
    site.serve(port)
    site.run("payouts", "mark", "paid", "--batch", "2", *ANN)
    site.run("payouts", "mark", "returned", returned, "--reason", "account_closed", *ANN)
    withheld, _ = ask(3_000), ask(11_000)
    site.run(*export, status=None)
    site.run("payouts", "mark", "failed", withheld, "--reason", "withheld", *ANN)
    site.run("payouts", "approve", "3", *BOB)
    site.run(*export)
    ask(12_000)
    site.run(*export, status=None)
    return 4


def leave_work_under_way(site, shop):
    sandbox = site.sandbox
    challenged = shop.pay(
        via=["beta"], token="pm_card_threeDSecure2Required", return_url="https://shop.example/"
    )
    disputed = shop.charge(2_200, via=["gamma"])
    sandbox.wait_for_webhooks("gamma")
    reconcile(site, "gamma", "gamma-second.csv", sandbox.settle("gamma"))
    site.run("webhooks", "pause", "gamma", "CHARGEBACK", *WHY)
    sandbox.post(f"gamma/charges/{site.charges(disputed)[0]['id']}/dispute")
    sandbox.wait_for_webhooks("gamma")
    sandbox.settle("gamma")

    sandbox.delivery("gamma", drop=True)
    sandbox.fault("gamma", "error_500", count=1)
    escalated = shop.pay(3_200, via=["gamma"])
    wait_for(site, "attempt.escalated.v1")

    for amount in range(4_401, 4_404):
        shop.charge(amount)
    first, *rest = rows_of(sandbox.settle("alpha"))
    fee = dict.fromkeys(first, "") | {name: first[name] for name in ("created", "available_on")}
    fee |= {"currency": "usd", "gross": "-0.02", "fee": "0.00", "net": "-0.02"}
    fees = [
        fee | {"balance_transaction_id": f"txn_more{n}", "reporting_category": "fee"}
        for n in range(600)
    ]
    file = write(site, "half-imported.csv", text_of([first, *fees, *rest]))

    # Neither a webhook nor a lookup comes before the service stops.
    with site.edit() as settings:
        settings["providers"]["beta"]["not_found_is_final_after_seconds"] = 600
    restart(site, payments={"check_first_seconds": 600, "check_longest_seconds": 600})
    sandbox.settle("beta")
    sandbox.delivery("beta", drop=True)
    sandbox.fault("beta", "drop_response", count=1)
    unknown = shop.pay(3_300, via=["beta"])
    write(site, "names-the-unknown.csv", sandbox.settle("beta"))
    payments = {"challenged": challenged, "escalated": escalated, "unknown": unknown}
    return {name: payment["id"] for name, payment in payments.items()}, file


def tell(site):
    """Returns the keys and ids that somebody who opens the installation needs."""
    (site.root / "files").mkdir()
    configure(site)
    site.serve()
    shop = site.merchant("Café ☕", pricing={"percent": "2.9", "fixed": {"USD": 30}})
    others = [site.merchant(f"Shop {number}") for number in range(3)]
    onboard(site, shop)
    revoked_key = administer(site, shop)
    subscribe_to_events(site, shop)
    for provider in site.sandbox.providers:
        trade(site, shop, provider)
    for other in others:
        other.charge()
    meet_faults(site, shop)
    screen_for_fraud(site, shop)
    outlast_an_outage(site, shop)
    card, deleted_card = use_the_vault(site, shop)
    case = settle_with_differences(site, shop)
    batch = pay_out(site, shop)
    payments, file = leave_work_under_way(site, shop)
    site.server.stop()
    kill_at(site, "payment.settled.v1", "reconcile", "--provider", "alpha", file)
    return payments | {
        "admin_key": site.admin_key,
        "revoked_key": revoked_key,
        "merchants": {each.id: each.key for each in (shop, *others)},
        "password": PASSWORD,
        "card": card,
        "deleted_card": deleted_card,
        "case": case,
        "batch": batch,
        "closed_day": day(2),
        "last_day": day(0),
    }
