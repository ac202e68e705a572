"""`counterfoil beneficiary`."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from api.cli.commands import add_commands, add_group
from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, actor, fail, print_json, run
from api.cli.payouts import ByOption, account_text, payouts_in
from domain.core.money import known_currency
from finance.payouts.exporting import Signatory
from finance.reports.formats import printable
from infra.security.beneficiaries import BankDetails

CurrencyArgument = Annotated[str, typer.Argument(help="Such as EUR.")]
MerchantArgument = Annotated[str, typer.Argument(help="The merchant's id.")]

_MAX_DETAILS_BYTES = 64 * 1024


def register(app: typer.Typer) -> None:
    add_commands(
        add_group(app, "beneficiary", "Manage merchants' bank details."),
        ("set", set_beneficiary),
        ("remove", remove_beneficiary),
        ("show", show_beneficiaries),
        confirm,
        accept_change,
    )


def _currency(code: str) -> str:
    try:
        return known_currency(code)
    except ValueError as error:
        fail(f"{printable(code)} {error}.")


def _flag_text(book: str, shown: dict[str, Any]) -> str:
    command = "accept-change" if shown["flag"]["correction"] else "confirm"
    run_it = f"`counterfoil beneficiary {command} {book} {shown['currency']}`"
    sentence = shown["flag"]["summary"]
    return printable(f"FLAGGED. {sentence} Payouts are held: set other details, or run {run_it}.")


def set_beneficiary(
    merchant: MerchantArgument,
    currency: CurrencyArgument,
    details: Annotated[
        typer.FileBinaryRead,
        typer.Argument(help='A file of lines such as `iban = "DE89..."`, or - for standard input.'),
    ],
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Set a merchant's bank details. They are read from a file, to stay out of shell history."""
    try:
        text = details.read(_MAX_DETAILS_BYTES).decode("utf-8-sig")
        account = BankDetails(**tomllib.loads(text))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        fail(f"The details cannot be read as TOML: {error}")
    except ValidationError as error:
        faults = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        fail("; ".join(faults).replace("Value error, ", ""))
    run(_change(folder, Signatory(actor(), by), merchant, currency, account))


async def remove_beneficiary(
    merchant: MerchantArgument,
    currency: CurrencyArgument,
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Remove a merchant's bank details in a currency. Payouts that are not yet exported stop."""
    await _change(folder, Signatory(actor(), by), merchant, currency, None)


async def _change(
    folder: Path, signatory: Signatory, book: str, code: str, account: BankDetails | None
) -> None:
    currency = _currency(code)
    async with payouts_in(folder) as payouts:
        changed = await payouts.set_beneficiary(signatory, book, currency, account)
        print("Changed." if changed else "Nothing has changed.")
        for each in await payouts.beneficiaries(book):
            if each["currency"] == currency and each["flag"]:
                print(_flag_text(book, each))


async def show_beneficiaries(
    merchant: MerchantArgument, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Show a merchant's bank details in each currency."""
    async with payouts_in(folder) as payouts:
        accounts = await payouts.beneficiaries(merchant)
    if as_json:
        print_json({"data": accounts})
        return
    for each in accounts:
        print(f"{each['currency']}  {account_text(each)}")
        if each["flag"]:
            print(f"     {_flag_text(merchant, each)}")
    if not accounts:
        print("None.")


async def confirm(
    merchant: MerchantArgument,
    currency: CurrencyArgument,
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Say that flagged bank details are right after all, so that they are paid again."""
    code = _currency(currency)
    async with payouts_in(folder) as payouts:
        cleared = await payouts.confirm_details(Signatory(actor(), by), merchant, code)
    print("Confirmed. Held payouts join the next batch." if cleared else "They are not flagged.")


async def accept_change(
    merchant: MerchantArgument,
    currency: CurrencyArgument,
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Give the bank details that a notification of change asks for. See them with `show`."""
    code = _currency(currency)
    async with payouts_in(folder) as payouts:
        await payouts.accept_correction(Signatory(actor(), by), merchant, code)
    print("Changed. The next batch shows them as changed details.")
