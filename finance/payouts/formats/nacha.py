"""ACH credits in a NACHA file: records of 94 characters, in blocks of ten."""

import re
import string
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from domain.core.money import major_units
from domain.core.values import to_instant
from domain.payouts import files
from domain.payouts.batches import PayoutBatch
from domain.payouts.files import Block, Debtor, PayoutFile, Scheme
from finance.payouts.formats.rows import FileRow
from finance.payouts.formats.text import latin
from infra.security.beneficiaries import BankDetails

MODIFIERS = string.ascii_uppercase + string.digits
MOST_IN_AN_ENTRY = 10**10 - 1
MOST_IN_A_FILE = 10**12 - 1
LONGEST_ACCOUNT_NUMBER = 17

_WIDTH = 94
_CREDITS_ONLY = 220


def _field(text: str | None, width: int) -> str:
    return latin(text or "", width).upper().ljust(width)


def _totals(records: Sequence[str]) -> tuple[int, str]:
    """The count of entries and addenda, and then the entry hash, debits and credits."""
    entries = [each for each in records if each[0] == "6"]
    entry_hash = sum(int(each[3:11]) for each in entries) % 10**10
    credits = sum(int(each[29:39]) for each in entries)
    return sum(each[0] in "67" for each in records), f"{entry_hash:010}{0:012}{credits:012}"


def _file_control(records: Sequence[str]) -> str:
    count, sums = _totals(records)
    batches, blocks = sum(each[0] == "5" for each in records), len(records) // 10 + 1
    return f"9{batches:06}{blocks:06}{count:08}{sums}".ljust(_WIDTH)


def write(batch: PayoutBatch, file: PayoutFile, payees: Mapping[str, BankDetails]) -> str:
    amounts, traces = {x.payout_id: x.amount for x in batch.lines}, file.traces(batch.number)
    debtor, created = file.debtor, datetime.fromisoformat(file.local_time)
    routing, company = debtor.routing_number or "", f"{debtor.company_id or '':10}"
    effective = datetime.fromisoformat(file.execution_date)
    records = [
        f"101 {routing}{debtor.immediate_origin or routing:>10}{created:%y%m%d%H%M}{file.modifier}"
        f"094101{_field(debtor.bank_name, 23)}{_field(debtor.name, 23)}"
        f"{(file.message_id or '')[-8:]:8}"
    ]
    for place, block in enumerate(file.blocks, 1):
        ending = f"{routing[:8]}{batch.number % 10**6:06}{place}"
        own = [
            f"5{_CREDITS_ONLY}{_field(debtor.name, 16)}{block.id:20}{company}{block.scheme}"
            f"{'PAYOUT':10}{'':6}{effective:%y%m%d}{'':3}1{ending}"
        ]
        for payout_id in block.payout_ids:
            payee, trace = payees[payout_id], traces[payout_id]
            code = 32 if payee.account_type == "savings" else 22
            remittance = f"REF*TN*{files.full_reference(payout_id)}\\"
            own += [
                f"6{code}{payee.routing_number}{payee.account_number:17}{amounts[payout_id]:010}"
                f"{files.payout_reference(payout_id)}{_field(payee.name, 22)}{'':2}1{trace}",
                f"705{remittance:80}0001{trace[8:]}",
            ]
        count, sums = _totals(own)
        records += [*own, f"8{_CREDITS_ONLY}{count:06}{sums}{company}{'':25}{ending}"]
    records.append(_file_control(records))
    records += ["9" * _WIDTH] * (-len(records) % 10)
    return "\n".join(records) + "\n"


def read(data: bytes) -> tuple[PayoutFile, list[FileRow]]:
    """Read a file that `write` made. Raises `ValueError` for any other, or a damaged one."""
    lines = [line.ljust(_WIDTH) for line in data.decode("ascii", "replace").splitlines()]
    records = [line for line in lines if line.strip("9 ")]
    kinds = "".join(each[0] for each in records)
    is_sound = all(
        each[3:11].isdecimal() and each[29:39].isdecimal() for each in records if each[0] == "6"
    )
    if not (re.fullmatch("1(5(67)+8)+9", kinds) and is_sound):
        raise ValueError("its records are not as an export writes them, or it is cut off")
    if records[-1] != _file_control(records[:-1]):
        raise ValueError("its payouts do not add up to its control record")
    rows, blocks = [], []
    for found in re.finditer("5[67]+", kinds):
        header, *rest = records[found.start() : found.end()]
        number = files.batch_number_in(block_id := header[20:40].strip())
        own = [
            FileRow.checked(number, addenda[10:44], major_units(int(entry[29:39]), "USD"), "USD")
            for entry, addenda in zip(rest[::2], rest[1::2], strict=True)
        ]
        scheme: Scheme = "PPD" if header[50:53] == "PPD" else "CCD"
        blocks.append(Block(block_id, scheme, tuple(each.payout_id for each in own)))
        rows += own
    head, first = records[:2]
    # The file does not give its time zone.
    created = datetime.strptime(head[23:33], "%y%m%d%H%M").replace(tzinfo=UTC)
    effective = datetime.strptime(first[69:75], "%y%m%d").replace(tzinfo=UTC)
    file = PayoutFile(
        format="nacha",
        debtor=Debtor(
            name=head[63:86].strip(), routing_number=head[4:13], company_id=first[40:50].strip()
        ),
        created_at=to_instant(created),
        local_time=created.isoformat(),
        execution_date=effective.date().isoformat(),
        message_id=blocks[0].id[:-1],
        blocks=tuple(blocks),
        modifier=head[33],
    )
    return file, rows
