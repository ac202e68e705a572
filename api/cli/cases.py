"""`counterfoil cases`: listing, annotating and ending cases."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Literal

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    console,
    fail,
    print_json,
    run,
    service_in,
)
from api.cli.previews import DryRunOption, Preview, YesOption
from domain.core.money import MAX_AMOUNT, format_money
from domain.operations.cases import Resolution
from domain.operations.wording import case_title
from domain.settlement.cases import ApproveResolution, AssignCase, NoteCase, RejectResolution
from domain.transfers.splits import Split
from finance.reports.formats import printable
from projections.paging import PageRequest
from reconciliation.importing.case_service import CaseService, Document
from service.workers.settlement import case_service

CaseId = Annotated[str, typer.Argument(help="The case's id, which begins with cas_.")]
By = Annotated[str, typer.Option("--by", help="Your name.")]
Why = Annotated[str, typer.Option("--why", help="The reason. It is kept permanently.")]
PaymentOption = Annotated[str | None, typer.Option("--payment", help="A payment's id.")]
AmountOption = Annotated[
    int | None,
    typer.Option(
        min=-MAX_AMOUNT,
        max=MAX_AMOUNT,
        help="If the case has no amount in suspense: the merchant's gain, in minor units.",
    ),
]


def register(app: typer.Typer) -> None:
    group = add_group(
        app, "cases", "Resolve differences between the ledger and providers' or banks' records."
    )
    add_commands(
        group,
        ("list", list_cases),
        show,
        assign,
        note,
        rematch,
        match,
        adopt,
        adjust,
        write_off,
        split,
        dismiss,
        approve,
        reject,
    )


async def list_cases(
    folder: DirOption = DEFAULT_DIR,
    status: Annotated[
        Literal["open", "closed", "all"], typer.Option(help="Which to list.")
    ] = "open",
    kind: Annotated[str | None, typer.Option(help="Such as amount_mismatch.")] = None,
    provider: Annotated[str | None, typer.Option(help="Only this provider's.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this person's.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="The most to show.")] = 100,
    cursor: Annotated[str | None, typer.Option(help="Where the last page ended.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List cases, newest first."""
    async with service_in(folder) as service:
        rows, next_cursor = await case_service(service, actor()).page(
            PageRequest(limit, cursor),
            is_open=None if status == "all" else status == "open",
            kind=kind,
            provider=provider,
            owner=owner,
        )
    if as_json:
        print_json({"data": rows, "next_cursor": next_cursor})
        return
    for case in rows:
        _print(case, whole=False)
    if next_cursor:
        print(f"There are more: add --cursor {next_cursor}")
    elif not rows:
        print("No cases.")


def _age(seconds: int) -> str:
    days, hours = divmod(seconds // 3600, 24)
    return f"{days} d {hours} h" if days or hours else f"{seconds // 60} min"


def _print(case: Document, *, whole: bool) -> None:
    owner = f"with {case['owner']}" if case["owner"] else "no owner"
    lines = [
        f"{case['id']}  {case['kind']}  {case['status']}, {_age(case['age_seconds'])}, {owner}",
        f"  {case_title(case['kind'])}: {case['summary']}",
    ]
    if whole:
        lines += [f"  {name}: {case[name]}" for name in ("provider", "payment_id") if case[name]]
        lines += [f"  {each['at'][:10]} {each['by']}: {each['text']}" for each in case["notes"]]
        lines += _bank_entry(case) if case.get("bank_entry") else []
        for each in case["endings"]:
            amount = " --amount" if each["takes_amount"] else ""
            accounts = f" --account {'|'.join(each['accounts'])}" if each["accounts"] else ""
            accounts += "|other_system:NAME" if accounts else ""
            lines.append(
                f"  Possible resolution: {each['action'].replace('_', '-')}{amount}{accounts}"
            )
        ways = {"rematch": case["can_rematch"], "adopt": case["can_adopt"]}
        lines += [f"  Possible resolution: {command}" for command, fits in ways.items() if fits]
    if proposal := case["proposal"]:
        amount = format_money(abs(proposal["amount"]), proposal["currency"])
        words = [
            part
            for name, part in proposal["remedy"].items()
            if part and name not in ("splits", "items")
        ]
        words += proposal["remedy"].get("items", ())
        for each in proposal["remedy"].get("splits", ()):
            fee = "" if each["fee"] is None else f":{each['fee']}"
            words.append(f"{each['merchant_id']}={each['amount']}{fee}")
        resolution = " ".join(map(str, words))
        lines.append(f"  Awaits a second approver: {resolution}, {amount}")
        lines.append(f"  Proposed by {proposal['by']}: {proposal['why']}")
    if ending := case["ending"]:
        people = " and ".join(filter(None, (ending["by"], ending["approved_by"]))) or "itself"
        lines.append(f"  Ended by {people} ({ending['resolution']}): {ending['why']}")
    if next_case := case.get("next_case_id"):
        lines.append(f"  Its line opened a new case. See `counterfoil cases show {next_case}`.")
    console().print("\n".join(lines), soft_wrap=True)


def _bank_entry(case: Document) -> list[str]:
    shown = ("counterparty", "text", "bank_reference", "code")
    entry = case["bank_entry"]
    lines = [
        f"  {name.replace('_', ' ')}: {printable(entry[name])}" for name in shown if entry[name]
    ]
    for each in case["suggestions"]:
        amount = format_money(each["amount"], case["currency"])
        facts = ", ".join(filter(None, (each["description"], amount, each["day"])))
        lines.append(f"  Suggested match: {each['item']}  {facts}. {each['why']}.")
    return lines


async def _take(folder: DirOption, step: Callable[[CaseService], Awaitable[Document]]) -> Document:
    async with service_in(folder) as service:
        return await step(case_service(service, actor()))


def _resolve(folder: DirOption, step: Callable[..., Awaitable[Document]], preview: Preview) -> None:
    case = run(_take(folder, partial(step, dry_run=True)))
    if preview.allows(case.get("consequences", ())):
        _work(folder, preview.as_json, step)
    elif preview.as_json:
        print_json(case)


def _work(
    folder: DirOption, as_json: bool, step: Callable[[CaseService], Awaitable[Document]]
) -> None:
    case = run(_take(folder, step))
    if as_json:
        print_json(case)
    else:
        _print(case, whole=True)


def show(case: CaseId, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show a case with its notes and its possible resolutions."""
    _work(folder, as_json, lambda worker: worker.show(case))


def assign(
    case: CaseId,
    owner: Annotated[
        str | None, typer.Argument(help="The owner's name. Leave it out to unassign.")
    ] = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Give a case an owner."""
    command = AssignCase(actor=actor(), case_id=case, owner=owner)
    _work(folder, as_json, lambda worker: worker.do(command))


def note(
    case: CaseId,
    text: Annotated[str, typer.Argument(help="The note. It is kept permanently.")],
    by: By,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Add a note. A case with a note counts as explained, so it does not block a close."""
    command = NoteCase(actor=actor(), case_id=case, by=by, text=text)
    _work(folder, as_json, lambda worker: worker.do(command))


def rematch(
    case: CaseId,
    by: By,
    why: Why,
    payment: PaymentOption = None,
    line: Annotated[
        str | None, typer.Option(help="For a missing item: its line's balance transaction id.")
    ] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Match the case's settlement line to a payment."""
    step = partial(
        CaseService.rematch, case_id=case, by=by, why=why, payment_id=payment, line_key=line
    )
    _resolve(folder, step, Preview(dry_run, yes, as_json))


def match(
    case: CaseId,
    items: Annotated[
        list[str],
        typer.Argument(help="What `cases show` suggests, a payout's id, or batch:NUMBER."),
    ],
    by: By,
    why: Why,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Match the case's bank entry to provider payouts, our payouts or manual entries."""
    step = partial(CaseService.match, case_id=case, items=items, by=by, why=why)
    _resolve(folder, step, Preview(dry_run, yes, as_json))


def adopt(
    case: CaseId,
    by: By,
    why: Why,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Recreate a lost payment from its settlement line, and match the line to it."""
    step = partial(CaseService.adopt, case_id=case, by=by, why=why)
    _resolve(folder, step, Preview(dry_run, yes, as_json))


def adjust(
    case: CaseId,
    by: By,
    why: Why,
    account: Annotated[
        str,
        typer.Option(
            help="Such as merchant_available, or other_system:NAME for another system's money."
        ),
    ] = "adjustments",
    payment: PaymentOption = None,
    amount: AmountOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Resolve a case by booking its amount to an account."""
    resolution = Resolution(action="adjust", account=account, payment_id=payment, amount=amount)
    step = partial(CaseService.propose, case_id=case, resolution=resolution, by=by, why=why)
    _resolve(folder, step, Preview(dry_run, yes, as_json))


def write_off(
    case: CaseId,
    by: By,
    why: Why,
    amount: AmountOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Resolve a case as the platform's own gain or loss."""
    resolution = Resolution(action="write_off", amount=amount)
    step = partial(CaseService.propose, case_id=case, resolution=resolution, by=by, why=why)
    _resolve(folder, step, Preview(dry_run, yes, as_json))


def split(
    case: CaseId,
    shares: Annotated[
        list[str],
        typer.Argument(
            metavar="SELLER=AMOUNT[:FEE]...", help="Each seller's id and part, in minor units."
        ),
    ],
    by: By,
    why: Why,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Give the splits of a payment or refund that came back without them after a loss of data."""
    resolution = Resolution(action="split", splits=tuple(map(_split, shares)))
    step = partial(CaseService.propose, case_id=case, resolution=resolution, by=by, why=why)
    _resolve(folder, step, Preview(dry_run, yes, as_json))


def _split(text: str) -> Split:
    if not (found := re.fullmatch(r"(\w+)=(\d{1,15})(?::(\d{1,15}))?", text, re.ASCII)):
        fail(f"{text!r} is not SELLER=AMOUNT or SELLER=AMOUNT:FEE, in whole minor units.")
    seller, amount, fee = found.groups()
    return Split(merchant_id=seller, amount=int(amount), fee=int(fee) if fee else None)


def dismiss(
    case: CaseId,
    by: By,
    why: Why,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Close a case that needs no entry, or whose line the provider listed in error."""
    resolution = Resolution(action="dismiss")
    step = partial(CaseService.propose, case_id=case, resolution=resolution, by=by, why=why)
    _resolve(folder, step, Preview(dry_run, yes, as_json))


def approve(
    case: CaseId,
    by: By,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Approve and book a resolution that somebody else proposed."""
    command = ApproveResolution(actor=actor(), case_id=case, by=by)
    _resolve(folder, partial(CaseService.approve, command=command), Preview(dry_run, yes, as_json))


def reject(
    case: CaseId, by: By, why: Why, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Reject or withdraw a proposed resolution. The case stays open."""
    command = RejectResolution(actor=actor(), case_id=case, by=by, why=why)
    _work(folder, as_json, lambda worker: worker.do(command))
