"""NACHA: checks a file of credits as a bank does, and writes returns and notices of change."""

import re
from itertools import pairwise

from stdnum.us import rtn

from devtools.sandbox.bank.records import Block, PaymentFile, RejectedError, Transfer, stamp

_PADDING = "9" * 94
_ORDER = re.compile(r"1(5(67?)+8)+9")
_HEADER = re.compile(r"101 [0-9]{9}.{10}[0-9]{10}[A-Z0-9]094101.{54}")
_BATCH = re.compile(r"5220\S.{35}\S.{9}(CCD|PPD)\S.{15}[0-9]{6}   1[0-9]{15}")
_ENTRY = re.compile(r"6[23]2[0-9]{9}\S.{16}[0-9]{10}.{15}\S.{23}[01][0-9]{15}")


def _require(condition: object, why: str) -> None:
    if not condition:
        raise RejectedError("FF01", why)


def _totals(records: list[str], count_digits: int) -> str:
    """The count, hash, debits and credits that a control record states."""
    entries = [each for each in records if each[0] == "6"]
    count = sum(each[0] in "67" for each in records)
    routing = sum(int(each[3:11]) for each in entries) % 10**10
    credits = sum(int(each[29:39]) for each in entries)
    return f"{count:0{count_digits}}{routing:010}{0:012}{credits:012}"


def _file_control(records: list[str]) -> str:
    batches, blocks = sum(each[0] == "5" for each in records), len(records) // 10 + 1
    return f"9{batches:06}{blocks:06}{_totals(records, 8)}".ljust(94)


def _batch_control(records: list[str]) -> str:
    header = records[0]
    return f"8{header[1:4]}{_totals(records, 6)}{header[40:50]}{'':25}{header[79:]}"


def read_nacha(data: bytes) -> PaymentFile:
    lines = data.decode("latin-1").replace("\r\n", "\n").removesuffix("\n").split("\n")
    for number, line in enumerate(lines, 1):
        _require(re.fullmatch(r"[ -~]{94}", line), f"line {number} is not 94 ASCII characters")
    _require(len(lines) % 10 == 0, "it is not padded to a block of ten records")
    while len(lines) > 1 and lines[-1] == _PADDING:
        lines.pop()
    kinds = "".join(line[0] for line in lines)
    _require(_ORDER.fullmatch(kinds), "its records are out of order")
    _require(_HEADER.fullmatch(lines[0]), "its header is not valid")
    blocks = [_batch(lines[slice(*each.span())]) for each in re.finditer("5[67]+8", kinds)]
    _require(lines[-1] == _file_control(lines[:-1]), "its control record is wrong")
    traces = [line[79:] for line in lines if line[0] == "6"]
    _require(traces == sorted(set(traces)), "its trace numbers do not ascend")
    return PaymentFile("nacha", lines[0][13:34].strip(), blocks)


def _batch(records: list[str]) -> Block:
    header, transfers = records[0], []
    _require(_BATCH.fullmatch(header), "a batch header is not that of CCD or PPD credits")
    for entry, following in pairwise(records):
        if entry[0] != "6":
            continue
        _require(_ENTRY.fullmatch(entry) and int(entry[29:39]), "an entry is not a valid credit")
        _require(rtn.is_valid(entry[3:12]), "a routing number's check digit is wrong")
        _require(entry[79:87] == header[79:87], "a trace number is not the originating bank's")
        addenda = following if following[0] == "7" else ""
        _require((entry[78] == "1") == bool(addenda), "an addenda indicator is wrong")
        _require(addenda[:3] + addenda[83:] in ("", f"7050001{entry[87:]}"), "addenda are wrong")
        reference, name, account = entry[39:54].strip(), entry[54:76].strip(), entry[12:29].strip()
        transfer = Transfer(
            reference, int(entry[29:39]), "USD", name, account, addenda[3:83].strip()
        )
        transfer.ach_entry, transfer.ach_header = entry, header
        transfers.append(transfer)
    _require(records[-1] == _batch_control(records[:-1]), "a batch's control record is wrong")
    return Block(header[20:40].strip() or header[87:], header[79:87], transfers)


def answer(transfer: Transfer, code: str, corrected: str, serial: int, now: float) -> str:
    """A return or, for a code that begins with C, a notification of change."""
    entry, sent = transfer.ach_entry or "", transfer.ach_header or ""
    is_change, theirs, trace = code.startswith("C"), entry[3:11], f"{entry[3:11]}{serial:07}"
    ours = sent[79:87] + rtn.calc_check_digit(sent[79:87])
    amount = "0" * 10 if is_change else entry[29:39]
    batch = [
        f"{sent[:50]}{'COR' if is_change else sent[50:53]}{sent[53:79]}{theirs}{1:07}",
        f"6{entry[1]}1{ours}{entry[12:29]}{amount}{entry[39:78]}1{trace}",
        f"7{98 if is_change else 99}{code}{entry[79:]}{'':6}{theirs}{corrected:44}{trace}",
    ]
    header = f"101 {ours} {entry[3:12]}{stamp(now, '%y%m%d%H%M')}A094101{'':23}SANDBOX BANK"
    records = [header.ljust(94), *batch, _batch_control(batch)]
    return "\n".join([*records, _file_control(records), *[_PADDING] * 4, ""])
