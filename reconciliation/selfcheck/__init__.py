"""The checks of `audit verify`, done in small steps by the serving process."""

from reconciliation.selfcheck.worker import SelfCheck

__all__ = ["SelfCheck"]
