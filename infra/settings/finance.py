"""`[finance]`: periods, approvals, payouts and reports."""

from infra.settings.base import Section


class FinanceSettings(Section):
    pass
