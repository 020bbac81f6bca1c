"""SIGTERM outside an event loop."""

import signal
import sys


def exit_on_sigterm() -> None:
    """Unwind and exit 0, so that children are stopped and files closed."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
