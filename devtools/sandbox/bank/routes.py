"""The routes under /control/bank."""

from dataclasses import asdict
from typing import Literal

from pydantic import Field

from devtools.sandbox.bank.core import Bank, Behavior, Code, StatementFormat, Trouble
from devtools.sandbox.bank.records import Account, Transfer
from devtools.sandbox.books import ImpossibleError
from devtools.sandbox.controls import ControlRequest, read_body, refusal
from devtools.sandbox.money import ISO_EXPONENTS
from devtools.sandbox.wire import Json, Refusal, Request, Response, json_response

PREFIX = "/control/bank/"
_TEXT = r"^[ -~]{0,140}$"


class _NewAccount(ControlRequest):
    number: str = Field(pattern=r"^[0-9A-Z]{4,34}$")
    currency: str
    balance: int = Field(default=0, gt=-(10**15), lt=10**15)
    routing_number: str | None = Field(default=None, pattern=r"^[0-9]{9}$")


class _NewEntry(ControlRequest):
    amount: int = Field(ge=1, lt=10**15)
    kind: Literal["credit", "debit", "fee", "interest"]
    text: str = Field(default="", pattern=_TEXT)
    party: str = Field(default="", pattern=_TEXT)


class _NewStatement(ControlRequest):
    format: StatementFormat = "camt.053"


class _Return(ControlRequest):
    code: Code | None = None


def control_bank(bank: Bank, request: Request) -> Response:
    try:
        bank.catch_up()
        return _route(bank, request, request.path.removeprefix(PREFIX).split("/"))
    except Refusal as refused:
        return refused.response
    except ImpossibleError as error:
        return refusal(409, str(error)).response


def _route(bank: Bank, request: Request, route: list[str]) -> Response:
    match request.method, route:
        case "POST", ["accounts"]:
            new = read_body(_NewAccount, request)
            if new.currency not in ISO_EXPONENTS:
                raise refusal(400, "currency: is no ISO 4217 code")
            return json_response(_account_row(bank.open_account(**dict(new))))
        case "GET", ["accounts"]:
            return json_response({"data": list(map(_account_row, bank.accounts.values()))})
        case "POST", ["accounts", number, "entries"]:
            entry = read_body(_NewEntry, request)
            amount = -entry.amount if entry.kind in ("debit", "fee") else entry.amount
            bank.post(number, amount, entry.kind, entry.text, entry.party)
            return json_response(_account_row(bank.accounts[number]))
        case "POST", ["accounts", number, "statement"]:
            statement = bank.statement(number, read_body(_NewStatement, request).format)
            return json_response(statement._asdict())
        case "POST", ["files"]:
            return json_response(bank.submit(request.body)._asdict())
        case "POST", ["answers"]:
            return json_response({"data": [each._asdict() for each in bank.take_answers()]})
        case "GET", ["transfers"]:
            return json_response({"data": list(map(_transfer_row, bank.transfers))})
        case "POST", ["transfers", reference, "return"]:
            returned = bank.send_back(reference, read_body(_Return, request).code)
            return json_response(_transfer_row(returned))
        case "POST", ["behavior"]:
            bank.behavior = read_body(Behavior, request)
            return json_response(bank.behavior.model_dump())
        case "POST", ["payees", number]:
            bank.troubles[number] = read_body(Trouble, request)
            return json_response(bank.troubles[number].model_dump())
        case "DELETE", ["payees", number]:
            return json_response({"removed": bank.troubles.pop(number, None) is not None})
        case _:
            raise refusal(404, f"there is no route {request.method} {request.path}")


def _account_row(account: Account) -> Json:
    return {x: getattr(account, x) for x in ("number", "currency", "routing_number", "balance")}


def _transfer_row(transfer: Transfer) -> Json:
    return {name: value for name, value in asdict(transfer).items() if not name.startswith("ach_")}
