"""The baseline: FastAPI routes that validate what they are given and do nothing else."""

from fastapi import FastAPI

from api.http.payment_schemas import NewPayment

app = FastAPI()


@app.post("/v1/payments", status_code=201)
async def validate(body: NewPayment) -> dict[str, int]:
    return {"amount": body.amount}


@app.get("/v1/payments/{payment_id}")
async def echo(payment_id: str) -> dict[str, str]:
    return {"id": payment_id}
