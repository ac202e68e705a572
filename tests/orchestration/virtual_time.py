"""An asyncio loop whose clock jumps to the next timer instead of waiting for it."""

import asyncio
import selectors
from functools import wraps

from domain.values import SECOND
from tests.memory import START


class _Jump(selectors.SelectSelector):
    """It watches no socket: nothing that runs on virtual time may do I/O or use a thread."""

    seconds = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise RuntimeError("Every task is waiting, and no timer will ever wake one.")
        self.seconds += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jump = _Jump()
        super().__init__(self._jump)
        # Days in, a float cannot hold a nanosecond, and a timer that is due would never fire.
        self._clock_resolution = 1 / SECOND

    def time(self):
        return self._jump.seconds


def clock():
    """The running loop's time as the domain counts it."""
    return START + round(asyncio.get_running_loop().time() * SECOND)


def run(main):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(main)


def on_virtual_time(test):
    @wraps(test)
    def plain(*args, **kwargs):
        return run(test(*args, **kwargs))

    return plain
