"""Certifies that a dispute can be defended and accepted, on two payments that are charged back."""

from domain.disputes.commands import DisputeCall, DisputeResult
from domain.disputes.evidence import Evidence, EvidenceFile, EvidenceRules, checked
from domain.disputes.response import DisputeResponse, ResponseKind
from orchestration.disputes import DisputeClient
from orchestration.providers import ProviderUnreachableError

TEST_CARD = "pm_card_createDispute"


def _blank_pdf() -> bytes:
    objects = (
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<<>>>>",
    )
    body, table = b"%PDF-1.4\n", b"xref\n0 4\n0000000000 65535 f \n"
    for number, content in enumerate(objects, start=1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%b\nendobj\n" % (number, content)
    return body + table + b"trailer\n<</Size 4/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % len(body)


def _sample(rules: EvidenceRules) -> Evidence:
    """The least that the first defense needs."""
    defense = rules.defenses[0]
    types = [kind for kind, level in defense.file_types.items() if level == "required"]
    types += [kind for kind, level in defense.file_types.items() if level == "one_or_more"][:1]
    files = (EvidenceFile(x, None, _blank_pdf()) for x in types or list(defense.file_types)[:1])
    text = dict.fromkeys(list(rules.text_fields)[:1], "A test of `provider certify`.")
    return Evidence(text, tuple(files), defense.reason)


async def respond(client: DisputeClient, call: DisputeCall, kind: ResponseKind) -> DisputeResult:
    """Take the steps that the service takes, once each."""
    if kind == "accept":
        return await client.accept(call)
    try:
        rules = await client.rules(call)
    except ProviderUnreachableError as error:
        return DisputeResult("not_processed", str(error))
    if rules is None:
        return DisputeResult("rejected", "not_defendable")
    evidence = checked(_sample(rules), rules, call.provider)
    uploaded = await client.upload(call, evidence)
    if uploaded.outcome != "done":
        return uploaded
    response = DisputeResponse(kind, 0, 0, None, None, file_refs=uploaded.file_refs)
    return await client.submit(call._replace(response=response), evidence)
