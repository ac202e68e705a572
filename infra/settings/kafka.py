"""`[kafka]`: where the log is published."""

from infra.settings.base import Section


class KafkaSettings(Section):
    pass
