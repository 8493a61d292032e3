"""Lets a command that records end in good order."""

import contextlib
import signal
from collections.abc import Iterator

# A closed terminal and a scheduler's time limit must not lose the trace either.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


@contextlib.contextmanager
def noted() -> Iterator[list[int]]:
    """Yields a list to which the signals that come are added, instead of ending the process."""
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in (getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)):
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                previous = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, previous)
        yield received
