"""Small bank files written for these tests."""
# ruff: noqa: E501

import io
from zipfile import ZIP_DEFLATED, ZipFile


def decimal(amount, mark="."):
    return f"{abs(amount) // 100}{mark}{abs(amount) % 100:02}"


def signed(amount):
    return f'<Amt Ccy="EUR">{decimal(amount)}</Amt><CdtDbtInd>{"DBIT" if amount < 0 else "CRDT"}</CdtDbtInd>'


def balance(kind, amount):
    return f"<Bal><Tp><CdOrPrtry><Cd>{kind}</Cd></CdOrPrtry></Tp>{signed(amount)}<Dt><Dt>2025-03-04</Dt></Dt></Bal>\n"


def entry(amount, inside="", status="BOOK"):
    return f"<Ntry>{signed(amount)}<Sts>{status}</Sts><BookgDt><Dt>2025-03-04</Dt></BookgDt>{inside}</Ntry>\n"


def details(*transactions, batch=""):
    return f"<NtryDtls>{batch}{''.join(f'<TxDtls>{each}</TxDtls>' for each in transactions)}</NtryDtls>"


def camt(body, version="camt.053.001.02"):
    message, part = {
        "053": ("BkToCstmrStmt", "Stmt"),
        "052": ("BkToCstmrAcctRpt", "Rpt"),
        "054": ("BkToCstmrDbtCdtNtfctn", "Ntfctn"),
    }[version[5:8]]
    return f"""<?xml version="1.0" encoding="UTF-8"?>
<Document xmlns="urn:iso:std:iso:20022:tech:xsd:{version}"><{message}>
<{part}><Id>S1</Id><Acct><Id><IBAN>DE02120300000000202051</IBAN></Id></Acct>
{body}</{part}></{message}></Document>"""


def camt_of(opening, amounts):
    balances = balance("OPBD", opening) + balance("CLBD", opening + sum(amounts))
    return camt(balances + "".join(map(entry, amounts)))


def mt940(body, opening=0, closing=0, account="12030000/202051"):
    first, last = (
        f"{'D' if each < 0 else 'C'}250304EUR{decimal(each, ',')}" for each in (opening, closing)
    )
    return f":20:S1\n:25:{account}\n:28C:7/1\n:60F:{first}\n{body}:62F:{last}\n"


def mt940_of(opening, amounts):
    body = "".join(
        f":61:2503040304{'D' if each < 0 else 'C'}R{decimal(each, ',')}NTRFNONREF\n:86:166?00GUTSCHRIFT?20EREF+E1\n"
        for each in amounts
    )
    return mt940(body, opening, opening + sum(amounts))


def bai2(account, body, total, modifier=2):
    return f"01,BANK,US,250305,0600,1,,,2/\n02,US,021000021,1,250304,,,{modifier}/\n03,{account}/\n{body}49,{total},2/\n98,{total},1,4/\n99,{total},1,6/\n"


def bai2_of(opening, amounts):
    closing = opening + sum(amounts)
    body = "".join(f"16,{495 if each < 0 else 195},{abs(each)},Z,B1,C1,Wire/\n" for each in amounts)
    return bai2(
        f"4711,EUR,010,{opening},,,015,{closing},,",
        body,
        opening + closing + sum(map(abs, amounts)),
    )


def pain002(group, blocks=""):
    return f"""<Document xmlns="urn:iso:std:iso:20022:tech:xsd:pain.002.001.10"><CstmrPmtStsRpt>
<GrpHdr><MsgId>R1</MsgId><CreDtTm>2025-03-04T10:00:00</CreDtTm></GrpHdr>
<OrgnlGrpInfAndSts><OrgnlMsgId>M1</OrgnlMsgId>{group}</OrgnlGrpInfAndSts>
{blocks}</CstmrPmtStsRpt></Document>"""


def nacha(code="R03", amount=1250, corrected="", transaction_code="21"):
    addenda = f"7{'99' if code[0] == 'R' else '98'}{code}021000020000007{'':6}09100001{corrected:44}091000010000001"
    sums = f"0002100002{0:012}{amount:012}"
    records = [
        "101 021000021 0910000192503040600A094101",
        f"5220{'Platform':36}1234567890PPDPAYOUT",
        f"6{transaction_code}021000021{'4711':17}{amount:010}{'REF000000000001':15}{'Ada Lovelace':24}1091000010000001",
        addenda,
        f"8220000002{sums}1234567890",
        f"900000100000100000002{sums}",
    ]
    return "".join(f"{record:94}\n" for record in records)


def zipped(files, method=ZIP_DEFLATED):
    packed = io.BytesIO()
    with ZipFile(packed, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()
