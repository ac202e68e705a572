"""The bank itself. It needs no socket, and takes its time and its chances from a `World`.

Nothing runs in the background. Each call first books whatever has fallen due, at its own time.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from devtools.sandbox.bank import ach_files, iso_files, text_statements
from devtools.sandbox.bank.records import (
    Account,
    Block,
    Booking,
    Document,
    EntryKind,
    PaymentFile,
    RejectedError,
    Statement,
    Transfer,
)
from devtools.sandbox.books import Books, ImpossibleError, Remittance
from devtools.sandbox.world import World

StatementFormat = Literal["camt.053", "mt940", "bai2"]
Code = Annotated[str, Field(pattern=r"^([A-Z]{2}[A-Z0-9]{2}|[RC][0-9]{2})$")]
_Seconds = Annotated[float, Field(ge=0, le=90 * 86_400)]
_Share = Annotated[float, Field(ge=0, le=1)]

_WRITERS = {
    "camt.053": (iso_files.camt_053, "xml"),
    "mt940": (text_statements.mt940, "sta"),
    "bai2": (text_statements.bai2, "bai"),
}


class Behavior(BaseModel):
    """How the bank treats what comes from now on."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    booking: Literal["single", "block", "itemized_block"] = "single"
    delay_seconds: _Seconds = 0
    """Until a file is paid, or a provider's payout is credited."""
    return_after_seconds: _Seconds = 0
    charge: int = Field(default=0, ge=0, lt=10**9)
    """Taken with each debit of payouts."""
    reject_files: Code | None = None
    reject_blocks: Code | None = None
    reject_rate: _Share = 0
    return_rate: _Share = 0
    repeat_rate: _Share = 0
    """How often an answer comes twice, or a statement repeats the one before."""
    overdraft: bool = False


class Trouble(BaseModel):
    """What happens to every transfer to one account. ACH cannot reject one, so it returns it."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    action: Literal["reject", "return", "change"]
    code: Code | None = None
    corrected: str = Field(default="", pattern=r"^[ -~]{0,29}$")


class Receipt(NamedTuple):
    """What a bank's portal says at the upload."""

    accepted: bool
    code: str | None = None
    why: str | None = None


class Bank:
    def __init__(self, world: World, providers: Iterable[Books] = ()) -> None:
        self.behavior = Behavior()
        self.troubles: dict[str, Trouble] = {}
        """By the payee's IBAN or account number."""
        self.accounts: dict[str, Account] = {}
        self.transfers: list[Transfer] = []
        """Every order in a file that was taken. Call `catch_up` before reading them."""
        self._world = world
        self._answers: list[Document] = []
        self._seen: set[tuple[str, str]] = set()
        self._serials = itertools.count(1)
        self._due: list[tuple[float, int, Callable[[float], object]]] = []
        for books in providers:
            books.on_payout = self.receive

    def open_account(
        self, number: str, currency: str, balance: int = 0, routing_number: str | None = None
    ) -> Account:
        """The newest account in a currency receives the providers' payouts."""
        self.catch_up()
        self.accounts.pop(number, None)
        account = Account(number, currency, routing_number, self._world.now(), balance, balance)
        self.accounts[number] = account
        return account

    def catch_up(self) -> None:
        while self._due and self._due[0][0] <= self._world.now():
            at, _, work = heapq.heappop(self._due)
            work(at)

    def receive(self, sent: Remittance) -> None:
        account = self._newest(lambda each: each.currency == sent.currency)
        if account and sent.amount:
            kind: EntryKind = "credit" if sent.amount > 0 else "debit"
            entry = Booking("", 0, sent.amount, kind, sent.text, sent.sender)
            at = self._world.now() + self.behavior.delay_seconds
            self._later(at, partial(self._book, account, entry))

    def post(self, number: str, amount: int, kind: EntryKind, text: str, party: str = "") -> None:
        """Book something that no file ordered, such as a fee or a stranger's money."""
        self.catch_up()
        self._book(
            self._account(number), Booking("", 0, amount, kind, text, party), self._world.now()
        )

    def submit(self, data: bytes) -> Receipt:
        """Take a pain.001 or NACHA file. A pain.001 file that has an id gets a status report."""
        self.catch_up()
        is_ach, file = data.startswith(b"1"), None
        try:
            file = ach_files.read_nacha(data) if is_ach else iso_files.read_pain_001(data)
            if ("file", file.message_id) in self._seen:
                raise RejectedError("DU01", "a file with this id has been received before")
            if code := self.behavior.reject_files:
                raise RejectedError(code, "the bank refuses it")
            reasons = self._take(file)
            self._seen.add(("file", file.message_id))
        except RejectedError as error:
            if not is_ach and (message_id := file.message_id if file else error.message_id):
                self._report(file or PaymentFile("pain.001", message_id, []), error.code, {})
            return Receipt(False, error.code, str(error))
        if not is_ach:
            self._report(file, None, reasons)
        self.catch_up()
        return Receipt(True)

    def send_back(self, reference: str, code: str | None = None) -> Transfer:
        """Return a transfer that was paid."""
        self.catch_up()
        for transfer in self.transfers:
            if (transfer.reference, transfer.status) == (reference, "paid"):
                self._return(self._account(transfer.debtor), transfer, code, self._world.now())
                return transfer
        raise ImpossibleError(f"no paid transfer has the reference {reference}")

    def take_answers(self) -> list[Document]:
        """The status reports, returns and notices of change since the last call."""
        self.catch_up()
        answers, self._answers = self._answers, []
        return answers

    def statement(self, number: str, format: StatementFormat = "camt.053") -> Document:
        """Close a statement of all that was booked since the last one."""
        self.catch_up()
        account, now = self._account(number), self._world.now()
        ends = [(0, account.opened_at), *account.statements]
        overlaps = len(ends) > 1 and self._world.chance(self.behavior.repeat_rate)
        start, since = ends[-2 if overlaps else -1]
        account.statements.append((len(account.entries), now))
        entries = account.entries[start:]
        opening = account.balance - sum(each.amount for each in entries)
        write, extension = _WRITERS[format]
        text = write(Statement(account, len(ends), since, now, opening, entries))
        return Document(f"statement-{number[-6:]}-{len(ends):05}.{extension}", text)

    def _account(self, number: str) -> Account:
        if number not in self.accounts:
            raise ImpossibleError(f"the bank has no account {number}")
        return self.accounts[number]

    def _newest(self, fits: Callable[[Account], bool]) -> Account | None:
        return next(filter(fits, reversed(self.accounts.values())), None)

    def _later(self, at: float, work: Callable[[float], object]) -> None:
        heapq.heappush(self._due, (at, next(self._serials), work))

    def _book(self, account: Account, entry: Booking, at: float) -> None:
        account.entries.append(entry._replace(id=f"BK{next(self._serials):010}", at=at))
        account.balance += entry.amount

    def _hand_out(self, kind: str, extension: str, text: str) -> None:
        for _ in range(1 + self._world.chance(self.behavior.repeat_rate)):
            self._answers.append(Document(f"{kind}-{next(self._serials):06}.{extension}", text))

    def _report(self, file: PaymentFile, reason: str | None, reasons: dict[str, str]) -> None:
        report_id, now = f"STS{next(self._serials):010}", self._world.now()
        self._hand_out(
            "status", "xml", iso_files.status_report(report_id, now, file, reason, reasons)
        )

    def _take(self, file: PaymentFile) -> dict[str, str]:
        """Return the reason for each block that is rejected whole."""
        is_ach = file.format == "nacha"
        accounts = [self._debtor_of(block, is_ach=is_ach) for block in file.blocks]
        if is_ach and accounts[0] and not self._covers(accounts[0], file.blocks):
            raise RejectedError("AM04", "the account's balance does not cover it")
        reasons = {}
        for block, account in zip(file.blocks, accounts, strict=True):
            reason = None if is_ach else self._objection(block, account)
            self._seen.add(("block", block.id))
            for transfer in block.transfers:
                transfer.message_id, transfer.block_id = file.message_id, block.id
                transfer.debtor = account.number if account else block.debtor
                self._judge(transfer, reason)
            self.transfers += block.transfers
            if reason:
                reasons[block.id] = reason
            elif account:
                account.committed += sum(each.amount for each in _accepted(block))
                at = self._world.now() + self.behavior.delay_seconds
                self._later(at, partial(self._pay, account, block, self.behavior))
        return reasons

    def _debtor_of(self, block: Block, *, is_ach: bool) -> Account | None:
        if not is_ach:
            return self.accounts.get(block.debtor)
        wanted = block.debtor, "USD"
        if account := self._newest(lambda x: ((x.routing_number or "")[:8], x.currency) == wanted):
            return account
        raise RejectedError("AC02", "no account in USD has its routing number")

    def _covers(self, account: Account, blocks: Iterable[Block]) -> bool:
        total = sum(each.amount for block in blocks for each in _accepted(block))
        return self.behavior.overdraft or total <= account.balance - account.committed

    def _objection(self, block: Block, account: Account | None) -> str | None:
        if ("block", block.id) in self._seen:
            return "DU02"
        if account is None:
            return "AC02"
        if any(each.currency != account.currency for each in block.transfers):
            return "AM03"
        return self.behavior.reject_blocks or (None if self._covers(account, [block]) else "AM04")

    def _judge(self, transfer: Transfer, reason: str | None) -> None:
        trouble = self.troubles.get(transfer.account)
        if not (reason or transfer.ach_entry):
            if trouble and trouble.action == "reject":
                reason = trouble.code or "AC01"
            elif self._world.chance(self.behavior.reject_rate):
                reason = "AC01"
        if reason:
            transfer.status, transfer.reason = "rejected", reason

    def _pay(self, account: Account, block: Block, behavior: Behavior, at: float) -> None:
        paid, charge = _accepted(block), behavior.charge
        as_one = behavior.booking != "single" if block.as_one is None else block.as_one
        for group in [paid] if as_one and paid else [[each] for each in paid]:
            total = sum(each.amount for each in group)
            listed = () if as_one and behavior.booking != "itemized_block" else tuple(group)
            entry = Booking("", 0, -total - charge, "payout", transfers=listed, charge=charge)
            self._book(account, entry._replace(block_id=block.id if as_one else None), at)
            account.committed -= total
        for transfer in paid:
            transfer.status = "paid"
            trouble = self.troubles.get(transfer.account)
            if trouble and trouble.action == "change":
                self._answer_ach(transfer, trouble.code or "C01", trouble.corrected, at)
            elif trouble or self._world.chance(behavior.return_rate):
                sending_back = partial(
                    self._return, account, transfer, trouble.code if trouble else None
                )
                self._later(at + behavior.return_after_seconds, sending_back)

    def _return(self, account: Account, transfer: Transfer, code: str | None, at: float) -> None:
        if transfer.status != "paid":
            return
        if not code or (len(code) == 3) != bool(transfer.ach_entry):
            code = "R02" if transfer.ach_entry else "AC04"
        transfer.status, transfer.reason = "returned", code
        entry = Booking("", 0, transfer.amount, "return", transfers=(transfer,))
        self._book(account, entry, at)
        self._answer_ach(transfer, code, "", at)

    def _answer_ach(self, transfer: Transfer, code: str, corrected: str, at: float) -> None:
        if transfer.ach_entry:
            text = ach_files.answer(transfer, code, corrected, next(self._serials), at)
            self._hand_out("change" if code.startswith("C") else "return", "ach", text)


def _accepted(block: Block) -> list[Transfer]:
    return [each for each in block.transfers if each.status == "accepted"]
