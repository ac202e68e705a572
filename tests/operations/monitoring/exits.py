"""`serve`, with `WORK:SIGNAL` from the command line in place of the service."""

import asyncio
import fcntl
import os
import signal
import sys
import termios

import structlog

from api.cli import build_app
from api.cli import serving as serve_command
from api.cli.common import until_signalled


async def starting(name):
    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.Signals[name])
    await asyncio.Event().wait()


async def serving(name):
    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.Signals[name])
    await until_signalled()


async def losing_its_terminal(_):
    os.setsid()
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)

    def reload():
        structlog.get_logger().info("reloaded")
        os.close(screen)

    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGHUP)
    await until_signalled(reload)


async def stray(_):
    awaited = asyncio.Future()
    awaited.cancel()
    await awaited


async def timing_out(_):
    raise TimeoutError


if __name__ == "__main__":
    # A test run in the background would pass these on as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    work, _, name = sys.argv[1].partition(":")
    serve_command._lead = lambda *_, **__: globals()[work](name)
    build_app("serve")(["serve"])
