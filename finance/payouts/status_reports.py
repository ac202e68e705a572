"""Works out what a pain.002 report means for each payout of the file that it is about."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from domain.bank.answers import PaymentStatus
from domain.payouts import files
from reconciliation.own_payouts import FiledPayout, Mentions

Meaning = Literal["accepted", "pending", "rejected", "duplicate", "unclear"]


class PayoutStatus(NamedTuple):
    filed: FiledPayout
    meaning: Meaning
    status: PaymentStatus
    """The status that says most about this payout."""


def texts_of(status: PaymentStatus) -> list[str]:
    ids = status.message_id, status.block_id, status.end_to_end_id, status.instruction_id
    return [each for each in ids if each]


def payouts_under(status: PaymentStatus, mentions: Mentions) -> list[FiledPayout]:
    """Nothing, unless every id and amount that the status gives agrees with our file."""
    message_id = files.squeezed(status.message_id or "")
    if status.level == "transaction":
        found = mentions.payouts_in(status.end_to_end_id or "")
        found = found or mentions.payouts_in(status.instruction_id or "")
        found = [
            each
            for each in found
            if status.amount in (None, each.payout.amount)
            and status.currency in (None, each.payout.currency)
        ]
        found = found if len(found) == 1 else []
    else:
        own_id = files.squeezed((status.block_id or "") if status.level == "block" else message_id)
        found = [
            FiledPayout(payout, block.batch)
            for block in mentions.blocks_in(own_id)
            if status.level == "file" or block.id == own_id
            for payout in block.payouts
        ]
    if files.batch_number_in(message_id) is None:
        return found
    # After a restore the bank may answer a lost file whose payouts have since gone in another.
    return [x for x in found if x.batch.file and x.batch.file.message_id == message_id]


def _meaning(status: PaymentStatus) -> Meaning:
    if status.outcome != "rejected":
        return "pending" if status.outcome == "pending" else "accepted"
    if status.is_duplicate or "duplicat" in status.text.lower():
        return "duplicate"
    # Some banks say RJCT of a whole when they reject only the parts that they list. To fail a
    # payout that is then paid would free its money twice, so a person has to ask.
    return "unclear" if status.itemized and not status.reasons else "rejected"


def by_payout(statuses: Sequence[PaymentStatus], mentions: Mentions) -> dict[str, PayoutStatus]:
    """A lower level overrides a higher one, except that whatever is in a duplicate stays one."""
    found: dict[str, PayoutStatus] = {}
    for status in statuses:
        meaning = _meaning(status)
        for filed in payouts_under(status, mentions):
            earlier = found.get(filed.payout.id)
            if earlier is None or earlier.meaning != "duplicate":
                found[filed.payout.id] = PayoutStatus(filed, meaning, status)
    return found
