"""One merchant's clients, who retry their keys at both regions while the providers fail."""

import asyncio
from contextlib import asynccontextmanager

from tests.launcher import LONG
from tests.resilience.shoppers import PRICING, PROVIDERS, Shoppers

_FAULTS = {
    "alpha": {"mode": "drop_response", "rate": 0.15},
    "beta": {"mode": "hang", "rate": 0.1, "seconds": 0.5},
    "gamma": {"mode": "drop_response", "rate": 0.15},
}


class Load(Shoppers):
    def __init__(self, home, regions, shop=None):
        charged = shop is None and any(map(home.sandbox.charges, PROVIDERS))
        assert not charged, "The model would take the sandbox's earlier charges for lost payments."
        self.shop = shop or home.merchant(pricing=PRICING)
        super().__init__(home, regions, [self.shop])

    async def goes_on(self, payments=30 if LONG else 12):
        await super().goes_on(payments)

    @asynccontextmanager
    async def running(self):
        """On leaving, the books are judged at `self.site`."""
        for provider, fault in _FAULTS.items():
            self.site.sandbox.post(f"{provider}/faults", **fault)
        async with self.shopping(clients=12 if LONG else 6, rest_seconds=0.15):
            await self.goes_on()
            yield self
            await self.goes_on()
            self.site.sandbox.heal()
        found, _ = await asyncio.to_thread(self.verdict)
        assert found == [], found
