"""`[webhooks]`: what providers send us."""

from infra.settings.base import Section


class WebhookSettings(Section):
    pass
