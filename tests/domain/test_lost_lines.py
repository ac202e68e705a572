"""A loss cuts the house's shard and a merchant's at different points. Each line settles once."""

from types import SimpleNamespace

import pytest

from domain.core.ids import derive_id
from domain.ledger.chart import receivable
from domain.payments.commands import TakePayment
from domain.payments.request import PaymentRequest
from domain.settlement.allocation import Retry, RetryLines, Target
from domain.settlement.posting import PostLines
from domain.settlement.results import RecordLineResults
from domain.settlement.reversal import ReverseLines
from domain.settlement.unposting import PostedEntry, UnpostLines
from infra.event_store.mapper import encode
from operations.recovery.lost_lines import recover_lines
from tests.domain.marketplace import FAR
from tests.domain.test_lost_transfers import EmptyShard, LossyBooks
from tests.reconciliation.memory import line

PAYMENT = derive_id("pay", FAR, "sale", callers_key=True)
CAPTURE = line("capture", 10_000, approval_ref=f"ref-{PAYMENT}")


class Books(LossyBooks):
    def sell(self):
        request = PaymentRequest(amount=10_000, currency="USD", tokens={"a": "token"})
        self.do(TakePayment(payment_id=PAYMENT, request=request))
        self.answer("approved", provider_ref=f"ref-{PAYMENT}", captured=10_000)

    def post_capture(self):
        claimed = self.claimed(CAPTURE)
        (result,) = self.do(PostLines(book=FAR, lines=(claimed,)))
        assert result.outcome == "posted"
        revisions = (claimed.revision,)
        self.do(RecordLineResults(posted=(claimed.id,), exceptions=(), revisions=revisions))

    def import_capture(self):
        if self.claim(CAPTURE, PAYMENT).to_post:
            self.post_capture()

    async def posted(self, _, payments, sources):
        return self.entries_from(sources)

    def entries_from(self, sources):
        own = (each for each in self.entries() if each.source in sources)
        return tuple(PostedEntry(x.kind, x.source, x.effective_at, x.postings) for x in own)

    def reverse_import(self):
        claimed = self.claimed(CAPTURE)
        entries = self.entries_from([claimed.posting_key])
        self.do(UnpostLines(book=FAR, lines=(claimed,), entries=entries))
        self.do(ReverseLines(revisions={claimed.id: claimed.revision}))

    async def fetch_all(self, _, values):
        return [(s, v, event.topic, encode(event)) for s, v, event in self.log if s in values[0]]

    def lines_recovered(self):
        reads = SimpleNamespace(query=self.posted)
        shards = [SimpleNamespace(database=each, reads=reads) for each in (self, EmptyShard())]
        with pytest.raises(StopIteration) as stop:
            recover_lines(self, shards).send(None)
        return stop.value.value


@pytest.mark.parametrize("lost", ["the entries", "the payment", "the claim"])
def test_a_line_settles_once_whichever_side_of_it_is_lost(lost):
    books = Books()
    before_sale = len(books.log)
    books.sell()
    before_import = len(books.log)
    books.import_capture()
    due = books.funds(FAR)
    assert books.lines_recovered() == 0

    if lost == "the claim":
        books.lose({0: before_import})
        books.import_capture()
    else:
        books.lose({1: before_import if lost == "the entries" else before_sale})
        books.import_capture()
        assert books.funds(FAR) != due
        assert (books.lines_recovered(), books.lines_recovered()) == (1, 0)
        if lost == "the payment":
            assert books.open_cases() == ["unknown_line"]
            books.comes_back(PAYMENT, marks=(0, 0))
            claimed = books.claimed(CAPTURE)
            retry = Retry(claimed.id, claimed.revision, Target(PAYMENT))
            books.do(RetryLines(provider="a", retries=(retry,)))
        books.post_capture()

    assert (books.funds(FAR), books.open_cases(), books.lines_recovered()) == (due, [], 0)


@pytest.mark.parametrize("is_imported_again", [False, True])
@pytest.mark.parametrize("shard", [0, 1])
def test_a_reversal_that_one_shard_has_lost_stands_if_the_house_book_has_it(
    shard, is_imported_again
):
    books = Books()
    books.sell()
    books.import_capture()
    cut = len(books.log)
    books.reverse_import()
    books.lose({shard: cut})
    if is_imported_again and shard:
        books.import_capture()

    if books.lines_recovered():
        books.post_capture()

    is_settled = is_imported_again or shard == 0
    assert books.funds(FAR) == ((0, 10_000, 0) if is_settled else (10_000, 0, 0))
    length = len(books.log)
    assert (books.lines_recovered(), len(books.log)) == (0, length)
    if is_settled:
        books.reverse_import()
    assert (books.funds(FAR), books.account(receivable("a"), book=FAR)) == ((10_000, 0, 0), 10_000)
