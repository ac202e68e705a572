"""Setting merchants' bank details, and dealing with those that a bank has flagged."""

from collections.abc import Mapping
from typing import Any

from domain.core.refusals import conflict, invalid
from domain.operations.approvals import person
from domain.operations.wording import spaced
from domain.payouts.beneficiaries import ChangeBeneficiary, ClearFlag
from finance.payouts.bank_detail_changes import differences, shown
from finance.payouts.exporting import Signatory
from finance.payouts.withholding import Withholding
from infra.event_store.routing import for_shard_of
from infra.security.beneficiaries import BankDetails
from projections import payout_files, payout_queries

_CAUSES = {
    "returned": "A payout to them was returned",
    "rejected": "The bank rejected a payout to them",
    "change_notice": "The payee's bank asks for a change",
}


def _flag_sentence(flag: Mapping[str, Any]) -> str:
    sentence = _CAUSES[flag["cause"]] + (f" ({flag['code']})." if flag["code"] else ".")
    if new := flag["correction"]:
        fields = spaced(" and ".join(new["changed_fields"]))
        sentence += f" It gives another {fields}, for an account ending {new['account_ends_in']}."
    return sentence


class BankDetailKeeping(Withholding):
    """The part of `PayoutService` that says where merchants are paid."""

    async def set_beneficiary(
        self, signatory: Signatory, book: str, currency: str, details: BankDetails | None
    ) -> bool:
        """Return whether anything changed. Payouts that are already batched keep their details."""
        by = person(signatory.name)
        await self._known_merchant(book)
        if details and details.only_currency not in (None, currency):
            detail = (
                f"account: these domestic details receive only {details.only_currency}. For "
                f"{currency}, give an iban, or an account_number with only a bic"
            )
            raise invalid("currency_not_receivable", detail, "account")
        if obstacle := details and self.paying.obstacle(currency, details):
            raise invalid(obstacle.reason, f"account: {obstacle.detail}", "account")
        digest = await self._store.keep(book, details) if details else None
        return await self.bus.submit(
            ChangeBeneficiary(
                actor=signatory.actor, book=book, currency=currency, digest=digest, by=by
            )
        )

    async def beneficiaries(self, book: str) -> list[dict[str, Any]]:
        changes, flags, found = await self._on_record(book)

        def flag_of(digest: str) -> dict[str, Any] | None:
            if (flag := flags.get(digest)) is None:
                return None
            new = found.get((book, flag["correction"]))
            correction = new and {
                "account_ends_in": new.ends_in,
                "changed_fields": differences(found.get((book, digest)), new),
            }
            facts = {x: flag[x] for x in ("cause", "code", "payout_id")} | {
                "correction": correction
            }
            return facts | {"summary": _flag_sentence(facts)}

        return [
            {"currency": change["currency"], "flag": flag_of(change["digest"])}
            | shown(change, found.get((book, change["digest"])))
            for change in changes
        ]

    async def confirm_details(self, signatory: Signatory, book: str, currency: str) -> bool:
        """Pay to flagged details again. Returns whether they were flagged."""
        await self._known_merchant(book)
        return await self.bus.submit(
            ClearFlag(actor=signatory.actor, book=book, currency=currency, by=signatory.name)
        )

    async def accept_correction(self, signatory: Signatory, book: str, currency: str) -> bool:
        """Give the details that the bank asks for. They are reviewed like any others."""
        changes, flags, found = await self._on_record(book)
        for change in changes:
            flag = flags.get(change["digest"]) if change["currency"] == currency else None
            if corrected := flag and found.get((book, flag["correction"])):
                return await self.set_beneficiary(signatory, book, currency, corrected)
        detail = f"No bank has asked to correct the details of {book} in {currency}."
        raise conflict("no_correction", detail)

    async def _on_record(
        self, book: str
    ) -> tuple[list[dict[str, Any]], Mapping[str, Any], Mapping[tuple[str, str], BankDetails]]:
        await self._known_merchant(book)
        async with for_shard_of(book, self._shards).fresh() as connection:
            changes = await payout_queries.beneficiaries(connection, book)
            flags = await payout_files.flags(connection, book)
        digests = [x["digest"] for x in changes] + [x["correction"] for x in flags.values()]
        return changes, flags, await self._store.find([(book, each) for each in digests if each])
