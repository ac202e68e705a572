"""What `tests.launcher` imports once, for every command that it forks."""

import gc

from api.cli import build_app
from domain.catalog import EVENTS

build_app()
for event in EVENTS.values():
    event.model_rebuild()
gc.freeze()
