"""`serve`, with a fault in its watch for a hold, and an outage at each step of one restart."""

import itertools

from api.cli import main
from api.http import held_copy, server
from orchestration.ports import UnavailableError


def strike(module, name, outcomes):
    """The calls with these numbers raise or return something else."""
    real, numbers = getattr(module, name), itertools.count(1)

    async def returning(outcome):
        return outcome

    def call(*arguments, **options):
        outcome = outcomes.get(next(numbers))
        if isinstance(outcome, Exception):
            raise outcome
        return returning(outcome) if outcome else real(*arguments, **options)

    setattr(module, name, call)


if __name__ == "__main__":
    held_copy._POLL_SECONDS = 0.05
    strike(held_copy, "restoration_of", {2: RuntimeError("unforeseen"), 3: "held"})
    strike(held_copy, "open_to_serve", {2: UnavailableError("The database is unavailable.")})
    strike(server, "open_process", {2: UnavailableError("The database is unavailable.")})
    main()
