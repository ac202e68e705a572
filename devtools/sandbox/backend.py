"""The state of one simulated provider that does not depend on its protocol."""

from collections.abc import Mapping

from devtools.sandbox.books import Books
from devtools.sandbox.cards import built_in_tokens
from devtools.sandbox.challenges import Challenges
from devtools.sandbox.faults import Faults
from devtools.sandbox.methods import WalletTokens
from devtools.sandbox.money import Pricing
from devtools.sandbox.outbox import Outbox
from devtools.sandbox.world import World


class Backend:
    def __init__(
        self, world: World, origin: str, pricing: Pricing, exponents: Mapping[str, int]
    ) -> None:
        self.world = world
        self.books = Books(world, pricing, exponents)
        self.faults = Faults(world)
        self.outbox = Outbox(world)
        self.challenges = Challenges(world, origin)
        self.tokens = built_in_tokens()
        self.wallets = WalletTokens(world)
