"""Books in memory with sellers in two shards. Nothing crosses between them until `deliver`."""

from collections import Counter

from domain.ledger.chart import AVAILABLE, HELD, IN_TRANSIT, PENDING, RESERVED
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from domain.payments.commands import TakePayment
from domain.payments.operation_commands import CapturePayment, RefundPayment
from domain.payments.request import OperationRequest, PaymentRequest
from domain.transfers.commands import MakeTransfer
from domain.transfers.delivery import ListDeliveries, NoteDeliveries, Receive
from domain.transfers.share import Share, share_id
from domain.transfers.splits import Split
from domain.transfers.transfer import TransferTerms, transfer_id
from tests.memory import SHOP
from tests.reconciliation.memory import SettlingBooks, line

NEAR, FAR, FARTHER = SELLERS = "mer_0000000000a1", "mer_0100000000b2", "mer_0200000000c3"


def splits(*parts):
    """Each part is a seller, an amount and perhaps a fee."""
    names = ("merchant_id", "amount", "fee")
    return tuple(Split(**dict(zip(names, part, strict=False))) for part in parts) or None


class Marketplace(SettlingBooks):
    def __init__(self, sellers=SELLERS, **terms):
        super().__init__(**terms)
        self.sellers = sellers
        for seller in sellers:
            profile = MerchantProfile(name="Seller", **terms)
            self.do(CreateMerchant(merchant_id=seller, profile=profile, key_digest=seller))

    def _sellers(self):
        return {seller: self.state(seller) for seller in self.sellers}

    def take(self, amount, *parts, key=None, **fields):
        request = PaymentRequest(
            amount=amount, currency="USD", tokens={"a": "token"}, splits=splits(*parts), **fields
        )
        payment_id = self.new_id("pay", key)
        self.do(TakePayment(payment_id=payment_id, request=request, sellers=self._sellers()))
        return payment_id

    def sell(self, amount, *parts):
        payment_id = self.take(amount, *parts)
        self.answer("approved", provider_ref=f"ref-{payment_id}", captured=amount)
        self.deliver(payment_id)
        return payment_id

    def split_capture(self, payment_id, amount, *parts, **fields):
        return self._ask(CapturePayment, payment_id, amount, parts, None, **fields)

    def split_refund(self, payment_id, amount, *parts, key=None, **fields):
        return self._ask(RefundPayment, payment_id, amount, parts, key, **fields)

    def _ask(self, kind, payment_id, amount, parts, key, **fields):
        operation_id = self.new_id(kind.action[:3], key)
        command = kind(
            payment_id=payment_id,
            operation_id=operation_id,
            amount=amount,
            asked=OperationRequest(splits=splits(*parts), **fields),
            sellers=self._sellers(),
        )
        self.do(command)
        return operation_id

    def due(self, source_id, **options):
        return self.do(ListDeliveries(source_ids=(source_id,), **options))

    def receive(self, *deliveries):
        return self.do(Receive(deliveries=deliveries))

    def note(self, *receipts):
        self.do(NoteDeliveries(receipts=receipts))

    def deliver(self, source_id):
        while due := self.due(source_id):
            self.note(*self.receive(*due))

    def release(self, payment_id):
        capture = line("capture", self.state(payment_id).captured)
        self.settle(payment_id, capture)
        return capture

    def empty(self, seller):
        """Takes all of a merchant's available money, as a payout would."""
        if (amount := self.funds(seller)[1]) > 0 and sum(self.funds(seller)) >= amount:
            self.transfer(seller, "platform", amount)

    def transfer(self, sender, recipient, amount):
        terms = TransferTerms(sender=sender, recipient=recipient, amount=amount, currency="USD")
        new_id = transfer_id(terms.book, str(len(self.log)))
        self.do(MakeTransfer(transfer_id=new_id, terms=terms, within_limit=True))
        return new_id

    def share(self, payment_id, seller):
        return self.state(share_id(seller, payment_id))

    def funds(self, book):
        """Pending, available and held."""
        return tuple(-self.account(name, book=book) for name in (PENDING, AVAILABLE, HELD))

    def worth(self):
        """The payment's own merchant first, and then each seller."""
        return [sum(self.funds(book)) for book in (SHOP, *self.sellers)]

    def check(self):
        super().check()
        for seller in self.sellers:
            pending = sum(s.pending for s in self.all(Share) if s.split.merchant_id == seller)
            assert self.funds(seller)[0] == pending

    def check_at_rest(self):
        """Every movement has arrived whole, with one date, and no refund has money set aside."""
        self.check()
        moved = Counter()
        for entry in self.entries():
            for account, _, amount in entry.postings:
                if account == IN_TRANSIT:
                    moved[entry.source.partition(":")[0], entry.effective_at] += amount
        assert not any(moved.values())
        assert self.account(RESERVED) == 0
