"""What `provider certify` expects of an account, and where each thing is set in its dashboard."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from domain.payments.providers import SetupFault


@dataclass(frozen=True, kw_only=True)
class Guide:
    events: Mapping[str, str]
    """For each flow, the type of the webhook that it raises."""
    setup_faults: Mapping[SetupFault, str]
    errors: Mapping[str, str]
    """Advice by provider error code, for rejections that are not setup faults."""
    endpoint: str
    event_types: str
    secret: str
    three_d_secure: str
    disputes: str
    enable_method: str
    test_iban: str
    wallet_token: str | None = None
    """A test token that stands for a wallet's, if the provider has one."""
    details: Mapping[str, str] = field(default_factory=dict)
    """The setting to switch on for each response field that an account may omit."""
    declined_card: Mapping[str, str] | None = None
    """Fields that make the declined test card give a card network's code."""
    customer: str | None = None
    """Set if a card can be saved for a customer who was not made beforehand."""
