"""Checkout details in memory. A run erases none, and every region has them all."""

from orchestration.checkout_details import CheckoutDetails


class MemoryDetails:
    def __init__(self) -> None:
        self._kept: list[CheckoutDetails] = []

    async def store(
        self, database: object, keyring: object, payment_id: str, details: CheckoutDetails, now: int
    ) -> str:
        self._kept.append(details)
        return str(len(self._kept))

    async def discard(self, database: object, details_id: str) -> None:
        pass

    async def load(self, payment_id: str, details_id: str) -> CheckoutDetails:
        return self._kept[int(details_id) - 1]
