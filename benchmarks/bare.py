"""The baseline: a FastAPI route that validates a payment's body and does nothing else."""

from fastapi import FastAPI

from api.http.payment_schemas import NewPayment

app = FastAPI()


@app.post("/v1/payments", status_code=201)
async def validate(body: NewPayment) -> dict[str, int]:
    return {"amount": body.amount}
