"""`[reconciliation]`: settlement files and their matching."""

from infra.settings.base import Section


class ReconciliationSettings(Section):
    pass
