"""An operator over plain HTTP, and ways to give one something to do."""

import csv
import hmac
import io
import json
import re
import time
import uuid
from decimal import Decimal
from html import unescape

import httpx

from devtools.demo.fraud import use_sandbox_vendor
from domain.core.ids import stable_random
from domain.ledger.chart import CHART
from infra.settings.installation import Installation
from tests.site import checked, eventually

WHY = "Ticket 17"
IBAN = "DE89370400440532013000"


def prepare(site):
    """Two shards, no retries, account codes, and a fraud vendor."""
    with site.edit() as settings:
        settings["database"]["more_shards"] = [{}]
        settings["payments"]["max_retries"] = 0
        accounts = [name.removesuffix(":") for name in (*CHART, "bank_clearing")]
        settings.setdefault("finance", {})["account_codes"] = {name: name for name in accounts}
    use_sandbox_vendor(Installation.load(site.folder), site.sandbox.get("fraud"))
    with site.edit() as settings:
        # On a busy machine the default would be missed, and payments held for a later score.
        settings["fraud"]["deadline_ms"] = 10_000


def text_of(response):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def hidden(response, name):
    return unescape(re.search(rf'name="{name}" value="([^"]*)"', response.text)[1])


def secret_in(response):
    return unescape(re.search(r'<code id="secret">([^<]*)<', response.text)[1])


class Person:
    def __init__(self, url, **headers):
        self.http = httpx.Client(
            base_url=url, headers=headers, trust_env=False, verify=False, timeout=60
        )
        self.name = self.csrf = None

    def at(self, server):
        """The same session, at another process."""
        other = Person(server.url)
        other.http.cookies, other.csrf = self.http.cookies, self.csrf
        return other

    def enter(self, link, password=""):
        page = self.http.get(link)
        assert page.status_code == 200, page.text
        fields = {"csrf": hidden(page, "csrf"), "token": hidden(page, "token")}
        return self._entered(
            self.http.post(
                "/console/welcome", data=fields | {"password": password, "again": password}
            )
        )

    def sign_in(self, name, password, **more):
        csrf = hidden(self.http.get("/console/sign-in"), "csrf")
        fields = {"csrf": csrf, "name": name, "password": password, **more}
        return self._entered(self.http.post("/console/sign-in", data=fields))

    def _entered(self, response):
        if response.status_code == 303:
            self.csrf = hidden(self.get("/account"), "csrf")
        return response

    @property
    def is_signed_in(self):
        return self.http.get("/console/account").status_code == 200

    def get(self, path, status=200, /, **query):
        response = self.http.get(f"/console{path}", params=query or None, follow_redirects=True)
        assert response.status_code == status, text_of(response)
        return response

    def read(self, path, **query):
        return text_of(self.get(path, **query))

    def post(self, path, files=None, **fields):
        form = {"csrf": self.csrf, "nonce": uuid.uuid4().hex, "why": WHY} | fields
        return self.http.post(f"/console{path}", data=form, files=files)

    def do(self, path, files=None, **fields):
        """Returns the page that follows."""
        response = self.post(path, files, **fields)
        assert response.status_code in (200, 303), text_of(response)
        return self.http.get(response.headers["location"]) if response.is_redirect else response

    def upload(self, provider, content, name="settlement.csv", **options):
        """Returns the upload's page once it has ended."""
        files = {"file": (name, content)}
        url = self.do("/reconciliation/uploads", files, provider=provider, **options).url
        return eventually(lambda: "data-refresh" not in (page := self.http.get(url)).text and page)

    def invite(self, role, name=None):
        name = name or f"{role}.{uuid.uuid4().hex[:6]}"
        return name, secret_in(self.do("/operators", name=name, role=role))

    def colleague(self, role, password="", name=None):
        person = Person(self.http.base_url)
        person.name, link = self.invite(role, name)
        person.enter(link, password)
        return person


def first_admin(site, name="root"):
    return from_command_line(site, "admin", name)


def from_command_line(site, role, name=None):
    """An account that stands alone, and so can approve what another has proposed."""
    name = name or f"{role}.{uuid.uuid4().hex[:6]}"
    person = Person(site.server.url)
    person.name = name
    added = site.json("operators", "add", name, "--role", role, "--url", site.server.url)
    person.enter(added["link"])
    return person


def dead_refund(site, shop, amount=1000):
    payment = shop.charge(amount, via=("beta",))
    site.sandbox.fault("beta", "rate_limit", count=1)
    shop.refund(payment, 400)
    return payment


def dead_webhook(site):
    """Its id among the dead letters. Of two shards, the second stores it."""
    ids = iter(lambda: f"evt_{uuid.uuid4().hex}", None)
    event = {
        "id": next(x for x in ids if stable_random(x) % 2),
        "type": "refund.created",
        "livemode": False,
    }
    body, at = json.dumps(event | {"data": {"object": {}}}).encode(), int(time.time())
    secret = site.sandbox.providers["alpha"]["webhook_secret"].encode()
    signature = hmac.digest(secret, b"%d.%b" % (at, body), "sha256").hex()
    headers = {"Stripe-Signature": f"t={at},v1={signature}"}
    site.admin.http.post("/webhooks/alpha", content=body, headers=headers).raise_for_status()
    admin = site.admin

    def listed():
        letters = admin.everything("/v1/dead_letters", kind="webhook")
        return next((each["id"] for each in letters if each["event"] == event["id"]), None)

    return eventually(listed)


def unknown(site, shop, amount=1000):
    """Gamma has no lookup, and its key keeps the 500. Its webhooks stay dropped until healed."""
    site.sandbox.delivery("gamma", drop=True)
    site.sandbox.fault("gamma", "error_500", count=1)
    return shop.pay(amount, via=("gamma",), capture="manual")


def disputed(site, shop, provider="beta", **options):
    """A payment and its dispute, once the money is withdrawn and the deadline is known."""
    payment = shop.charge(via=(provider,))
    site.sandbox.post(f"{provider}/charges/{site.charges(payment)[0]['id']}/dispute", **options)
    shop.wait_for(payment, amount_disputed=payment["amount"])
    return payment, eventually(
        lambda: (x := shop.get("/v1/disputes")["data"][0])["respond_by"] and x
    )


def doubtful(shop, amount=6400):
    shopper = {"email": "doubtful@example.com", "ip_address": "203.0.113.7"}
    return shop.wait_for(shop.pay(amount, via=("beta",), shopper=shopper), reason="held_for_review")


def settlement(site, short=None):
    """Alpha's next file, with each of these payments' lines short by so much."""
    rows = list(csv.DictReader(io.StringIO(site.sandbox.settle("alpha"))))
    for row in rows:
        for payment_id, amount in (short or {}).items():
            if payment_id in row.values() and row["reporting_category"] == "charge":
                row |= {
                    name: str(Decimal(row[name]) - Decimal(amount)) for name in ("gross", "net")
                }
    changed = io.StringIO()
    writer = csv.DictWriter(changed, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return changed.getvalue().encode()


def case_of(site, payment):
    (case,) = site.admin.get("/v1/cases", payment_id=payment["id"])["data"]
    return case


def give_bank_details(site, shop, name="Corner Bookshop Ltd"):
    body = {"by": "Onboarding", "account": {"name": name, "iban": IBAN}}
    checked(site.admin.http.put(f"/v1/merchants/{shop.id}/beneficiaries/USD", json=body))
