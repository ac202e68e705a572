"""The bank accounts that merchants are paid to."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Query, Request
from pydantic import BaseModel, Field

from api.http.fields import CurrencyCode, Listing, TimeBounds
from api.http.guard import guarded_router
from api.http.routes.payouts import Account, Signed, payout_service, signatory_of
from domain.core.values import to_instant
from domain.payouts.beneficiaries import FlagCause
from infra.security.beneficiaries import BankDetails

reading = guarded_router("Payouts", "finance", "admin")
# A merchant's key cannot say where its money goes, so a stolen one cannot redirect it.
acting = guarded_router("Payouts", "admin")
routers = [reading, acting]


class NewBeneficiary(Signed):
    account: BankDetails | None = Field(description="`null` stops payouts in this currency.")


class BankCorrection(BaseModel):
    account_ends_in: str
    changed_fields: list[str]


class BankDetailsFlag(BaseModel):
    cause: FlagCause
    code: str | None = Field(description="The bank's reason, such as AC04 or R03.")
    payout_id: str
    correction: BankCorrection | None = Field(description="What the bank asks for instead.")
    summary: str


class Beneficiary(Account):
    currency: str
    flag: BankDetailsFlag | None = Field(description="While it is set, payouts are held.")


@reading.get("/v1/merchants/{merchant_id}/beneficiaries", response_model=Listing[Beneficiary])
async def list_beneficiaries(
    request: Request, merchant_id: str, query: Annotated[TimeBounds, Query()]
) -> Any:
    """Lists the bank account that the merchant is paid to in each currency."""
    found = [
        each
        for each in await payout_service(request).beneficiaries(merchant_id)
        if query.includes(to_instant(datetime.fromisoformat(each["given_at"])))
    ]
    return {"data": found, "next_cursor": None}


@acting.put(
    "/v1/merchants/{merchant_id}/beneficiaries/{currency}", response_model=Listing[Beneficiary]
)
async def set_beneficiary(
    request: Request, merchant_id: str, currency: CurrencyCode, body: NewBeneficiary
) -> Any:
    """Sets or removes the bank account that the merchant is paid to in one currency.

    Payouts that are already in a batch keep the old account, unless it is removed.
    """
    signatory = signatory_of(request, body)
    await payout_service(request).set_beneficiary(signatory, merchant_id, currency, body.account)
    return await list_beneficiaries(request, merchant_id, TimeBounds())


@acting.post(
    "/v1/merchants/{merchant_id}/beneficiaries/{currency}/confirm",
    response_model=Listing[Beneficiary],
)
async def confirm_beneficiary(
    request: Request, merchant_id: str, currency: CurrencyCode, body: Signed
) -> Any:
    """Says that flagged bank details are right, so that they are paid again. Safe to repeat."""
    signatory = signatory_of(request, body)
    await payout_service(request).confirm_details(signatory, merchant_id, currency)
    return await list_beneficiaries(request, merchant_id, TimeBounds())


@acting.post(
    "/v1/merchants/{merchant_id}/beneficiaries/{currency}/accept_change",
    response_model=Listing[Beneficiary],
)
async def accept_beneficiary_change(
    request: Request, merchant_id: str, currency: CurrencyCode, body: Signed
) -> Any:
    """Sets the bank details that a notification of change asks for, as if you had given them."""
    signatory = signatory_of(request, body)
    await payout_service(request).accept_correction(signatory, merchant_id, currency)
    return await list_beneficiaries(request, merchant_id, TimeBounds())
