"""`[notifications]`: webhooks to merchants."""

from infra.settings.base import Section


class NotificationSettings(Section):
    pass
