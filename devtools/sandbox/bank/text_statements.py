"""Statements as MT940 and BAI2. Neither lists what a block holds."""

from devtools.sandbox.bank.records import Booking, Statement, decimal, stamp

_DAY = "%y%m%d"
_SWIFT = {"fee": "NCHG", "interest": "NINT", "return": "NRTI", "debit": "NDDT"}
_BAI = {"payout": 455, "return": 168, "credit": 165, "debit": 451, "fee": 698, "interest": 354}


def _reference(entry: Booking) -> str:
    return entry.block_id or (entry.transfers[0].reference if entry.transfers else "")


def mt940(statement: Statement) -> str:
    currency = statement.account.currency

    def figure(amount: int) -> str:
        whole, _, fraction = decimal(amount, currency).partition(".")
        return f"{whole},{fraction}"

    def balance(amount: int, at: float) -> str:
        return f"{'D' if amount < 0 else 'C'}{stamp(at, _DAY)}{currency}{figure(amount)}"

    lines = [f":20:STMT{statement.number}", f":25:{statement.account.number}"]
    lines += [f":28C:{statement.number}", f":60F:{balance(statement.opening, statement.since)}"]
    for entry in statement.entries:
        reference, side = _reference(entry), "D" if entry.amount < 0 else "C"
        lines.append(
            f":61:{stamp(entry.at, _DAY + '%m%d')}{side}{figure(entry.amount)}"
            f"{_SWIFT.get(entry.kind, 'NTRF')}{reference[:16] or 'NONREF'}//{entry.id}"
        )
        fields = {
            "PREF" if entry.block_id else "EREF": reference,
            "RTRN": entry.transfers[0].reason if entry.kind == "return" else "",
            "CHGS": entry.charge and f"{currency}{figure(entry.charge)}",
            "NAME": entry.party,
            "REMI": entry.text,
        }
        text = "".join(f"/{tag}/{value}" for tag, value in fields.items() if value)
        if text:
            lines.append(":86:" + "\r\n".join(text[i : i + 65] for i in range(0, len(text), 65)))
    return "\r\n".join([*lines, f":62F:{balance(statement.closing, statement.until)}", "-", ""])


def bai2(statement: Statement) -> str:
    account, day = statement.account, stamp(statement.until, _DAY)
    bank = account.routing_number or "SANDBOX"
    lines = [
        f"01,{bank},CUSTOMER,{day},{stamp(statement.until, '%H%M')},{statement.number},,,2/",
        f"02,CUSTOMER,{bank},1,{day},,{account.currency},2/",
        f"03,{account.number},{account.currency},010,{statement.opening},,,"
        f"015,{statement.closing},,/",
    ]
    for entry in statement.entries:
        reason = f"RETURN {entry.transfers[0].reason}" if entry.kind == "return" else ""
        text = " ".join(filter(None, (reason, entry.party, entry.text))) or "/"
        facts = f"{_BAI[entry.kind]},{abs(entry.amount)},Z,{entry.id},{_reference(entry)}"
        lines.append(f"16,{facts},{text}")
    total = statement.opening + statement.closing + sum(abs(x.amount) for x in statement.entries)
    count = len(lines)
    lines += [
        f"49,{total},{count - 1}/",
        f"98,{total},1,{count + 1}/",
        f"99,{total},1,{count + 3}/",
    ]
    return "\n".join([*lines, ""])
