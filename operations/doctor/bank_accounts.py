"""Checks our bank accounts: which one pays each currency, and what a bank would object to."""

from functools import partial

from infra.settings.bank_accounts import paying_account
from infra.settings.installation import Installation
from operations.doctor.findings import Findings, fault, ok, warning


async def check_accounts(installation: Installation) -> Findings:
    settings = installation.settings
    accounts = settings.bank_accounts
    for name, account in accounts.items():
        warn, currency = partial(warning, name), account.currency
        if unknown := sorted(set(account.providers) - settings.providers.keys()):
            detail = f"Its providers name {', '.join(unknown)}, which is not configured."
            yield fault(name, detail, "Correct the name.")
        if paying_account(accounts, currency) != name:
            yield ok(name, f"It holds {currency}, and pays no payouts.")
            continue
        yield ok(name, f"It pays {currency} as {account.format}.")
        rivals = [
            other
            for other, each in accounts.items()
            if other != name and each.currency == currency and each.pays_out is None
            if bool(each.payout_format) == bool(account.payout_format)
        ]
        if rivals and not account.pays_out:
            detail = f"It pays {currency} only because it is listed before {', '.join(rivals)}."
            yield warn(detail, "Set pays_out = true on the account that should.")
        if account.format == "nacha" and not account.company_id:
            detail = "It has no company_id, so its files give one made from the routing number."
            yield warn(detail, "Set the company id that your bank has agreed for ACH.")
        if account.format.startswith("pain") and currency != "EUR" and not account.town:
            detail = "It has no address, which banks need for a transfer to another country."
            yield warn(detail, "Set its street, postcode, town and country.")
