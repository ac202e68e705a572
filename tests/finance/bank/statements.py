"""Statements written by hand, and a firm's accountant who imports them."""

import itertools
from collections import Counter
from typing import NamedTuple

from domain.operations.cases import Resolution
from domain.payouts.files import payout_reference
from domain.settlement.cases import ApproveResolution
from domain.settlement.claiming import ClaimLines, ImportedLine
from finance.audit.shard import verify_shards
from projections import bank_queries
from projections.paging import PageRequest
from reconciliation.importing.line_poster import end_of_day
from service.workers.bank import bank_importer
from service.workers.settlement import bank_matcher, case_service, reversal_of
from tests.finance.bank.support import ACCOUNTS, OUR_IBAN
from tests.finance.support import BOB, at
from tests.reconciliation.memory import line

SAVINGS_IBAN = "DE02500105170137075030"
SETTINGS = {
    "bank_accounts": {
        "main": ACCOUNTS["main"],
        "savings": {"currency": "EUR", "name": "Example Platform GmbH", "iban": SAVINGS_IBAN},
    },
    "bank": {
        "rules": {
            "fees": {"account": "bank_fees", "text": "account fee", "max_amount": 5_000},
            "interest": {"account": "interest", "text": "interest", "direction": "credit"},
        }
    },
}
DAY_1, DAY_2, DAY_3 = "2024-03-01", "2024-03-02", "2024-03-03"


def _amount(amount):
    side = "CRDT" if amount >= 0 else "DBIT"
    size = f"{abs(amount) // 100}.{abs(amount) % 100:02}"
    return f'<Amt Ccy="EUR">{size}</Amt><CdtDbtInd>{side}</CdtDbtInd>'


def _tag(path, text):
    for name in reversed(path.split("/")) if text else ():
        text = f"<{name}>{text}</{name}>"
    return text or ""


class Entry(NamedTuple):
    amount: int
    text: str = ""
    day: str | None = None
    party: str | None = None
    iban: str | None = None
    payouts: tuple[tuple[str, int], ...] = ()
    """The id and the signed amount of each."""
    block: str | None = None
    charges: int = 0
    reason: str | None = None
    bank_reference: str | None = None

    def xml(self, day):
        role = "Dbtr" if self.amount > 0 else "Cdtr"
        party = _tag(f"{role}/Nm", self.party) + _tag(f"{role}Acct/Id/IBAN", self.iban)
        charges = self.charges and f"<Chrgs><Rcrd>{_amount(-self.charges)}</Rcrd></Chrgs>"
        rest = _tag("RltdPties", party) + _tag("RmtInf/Ustrd", self.text)
        rest += _tag("RtrInf/Rsn/Cd", self.reason)
        details = [
            _tag("Refs/EndToEndId", payout_reference(payout_id)) + _amount(amount) + (charges or "")
            for payout_id, amount in self.payouts
        ]
        listed = "".join(_tag("TxDtls", each + rest) for each in details or [""])
        return (
            f"<Ntry>{_amount(self.amount)}<Sts>BOOK</Sts>{_tag('BookgDt/Dt', self.day or day)}"
            f"{_tag('AcctSvcrRef', self.bank_reference)}"
            f"{_tag('NtryDtls', _tag('Btch/PmtInfId', self.block) + listed)}</Ntry>\n"
        )


def camt(day, opening, *entries, iban=OUR_IBAN, name="1", since=None, closing=None, kind="053"):
    entries = [each if isinstance(each, Entry) else Entry(each) for each in entries]
    closing = opening + sum(each.amount for each in entries) if closing is None else closing
    balances = "".join(
        f"<Bal>{_tag('Tp/CdOrPrtry/Cd', code)}{_amount(amount)}{_tag('Dt/Dt', on)}</Bal>"
        for code, amount, on in (("OPBD", opening, since or day), ("CLBD", closing, day))
    )
    part = {
        "052": "BkToCstmrAcctRpt/Rpt",
        "053": "BkToCstmrStmt/Stmt",
        "054": "BkToCstmrDbtCdtNtfctn/Ntfctn",
    }[kind]
    body = f"<Id>{name}</Id><Acct>{_tag('Id/IBAN', iban)}<Ccy>EUR</Ccy></Acct>"
    body += balances * (kind == "053") + "".join(each.xml(day) for each in entries)
    namespace = f"urn:iso:std:iso:20022:tech:xsd:camt.{kind}.001.04"
    return f'<?xml version="1.0"?>\n<Document xmlns="{namespace}">{_tag(part, body)}</Document>'


def counts(outcome):
    kinds = [case["kind"] for case in outcome["cases"]]
    return outcome["entries"], outcome["matched"], outcome["already_seen"], *kinds


class Accountant:
    def __init__(self, treasury):
        self.treasury = treasury
        self.firm = treasury.firm
        self.service = self.firm.service
        self.matcher = bank_matcher(self.service)
        self.cases = case_service(self.service, "test")
        self._numbers = itertools.count()
        self.firm.set_time("2024-03-01T08:00Z")

    async def take(self, *texts, actor="test", **options):
        self.firm.set_time("2024-03-20T12:00Z")
        paths = [self.treasury.folder / f"statement-{next(self._numbers)}" for _ in texts]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        importer = bank_importer(self.service, actor)
        return await importer.take([(path, path.name) for path in paths], **options)

    async def payouts(self, *amounts):
        """Exported, each to a merchant of its own."""
        ids = []
        for amount in amounts:
            book = await self.firm.merchant()
            await self.firm.fund(book, 200_000, "EUR", at("2024-01-01T00:00Z"))
            await self.treasury.give_details(book, "EUR")
            ids.append(await self.firm.payout(book, amount, "EUR"))
        await self.treasury.export()
        if (await self.firm.payout_service.batch(1)).stage == "awaiting_approval":
            await self.firm.payout_service.approve(BOB, 1)
            await self.treasury.export()
        return ids

    async def block_id(self):
        (block,) = await self.matcher.payouts.blocks_of([1])
        return block.id

    async def stages(self, *payout_ids):
        return [(await self.treasury.stage(each))[0] for each in payout_ids]

    async def reported(self, amount, reference=None, kind="payout", day=DAY_1, **fields):
        """A line of provider `a`'s that pays out this amount, unless it is of another kind."""
        net = -amount if kind == "payout" else amount
        each = line(kind, net, currency="EUR", provider_ref=reference, date=day, **fields)
        imported = ImportedLine(each, end_of_day(day, "UTC"), None)
        (claim,) = await self.firm.do(ClaimLines(provider="a", file_id="", lines=(imported,)))
        await self.matcher.follow_settlement()
        return claim.line_id

    async def open_cases(self):
        return (await self.cases.page(PageRequest(100), is_open=True)).rows

    async def resolve(self, case, action, **fields):
        resolution = Resolution(action=action, **fields)
        return await self.approved(
            await self.cases.propose(case["id"], resolution, by="Ann", why="Checked")
        )

    async def approved(self, case):
        if not case["proposal"]:
            return case
        return await self.cases.approve(
            ApproveResolution(actor="test", case_id=case["id"], by="Bob")
        )

    async def reverse(self, outcome):
        reversal = await reversal_of(self.service, outcome["files"][0]["id"], "test")
        result = await reversal.propose(by="Ann", why="The wrong file")
        if result["proposal"]:
            reversal = await reversal_of(self.service, reversal.file.id, "test")
            result = await reversal.approve(by="Bob")
        return result

    async def totals(self, *accounts):
        """Those of these accounts, or else of all that are not zero."""
        totals = Counter()
        for account, amount in await self.firm.sql("SELECT account, amount FROM account_totals"):
            totals[account] += int(amount)
        if accounts:
            return tuple(totals[each] for each in accounts)
        return {account: amount for account, amount in totals.items() if amount}

    async def on_its_way(self):
        reads = self.matcher.shards.reads
        cut_overs = bank_queries.cut_overs_of(await reads[0].query(bank_queries.cash_accounts))
        found = [await each.query(bank_queries.outstanding, cut_overs, "UTC") for each in reads]
        return sorted(item.amount for items in found for item in items)

    async def audit(self):
        await self.matcher.shards.catch_up()
        return (await verify_shards([each.database for each in self.service.shards])).problems
