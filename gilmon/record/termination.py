"""Writes the trace of a server that shuts down on SIGTERM and then dies of it.

uvicorn, for one, handles the signal, puts the default action back and sends the signal to itself.
Such a program has chosen to take its time, so it can wait for its trace. One that never handles
SIGTERM dies at once, as it would untraced, and leaves its recording.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from gilmon.record.patches import patched, preceded

_LOSS = "its file, if the program ends by SIGTERM"


@contextlib.contextmanager
def watched(stop_all: Callable[[], None]) -> Iterator[None]:
    def before_raise(number: Any = None, *_: object) -> None:
        # The first process of a container is not killed by a signal that it leaves to the default.
        is_fatal = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and os.getpid() != 1
        if number == signal.SIGTERM and is_fatal:
            stop_all()

    def before_kill(pid: Any = None, number: Any = None, *_: object) -> None:
        if pid == os.getpid():
            before_raise(number)

    def before_signal(number: Any = None, handler: Any = None, *_: object) -> None:
        is_reset = number == signal.SIGTERM and handler == signal.SIG_DFL
        if is_reset and callable(signal.getsignal(signal.SIGTERM)):
            senders.close()
            senders.enter_context(
                patched(signal, "raise_signal", preceded(before_raise, _LOSS), _LOSS)
            )
            senders.enter_context(patched(os, "kill", preceded(before_kill, _LOSS), _LOSS))

    # signal.signal itself is left alone, because programs import it by name and pickle it as a
    # pool's initializer.
    setter = patched(sys.modules["_signal"], "signal", preceded(before_signal, _LOSS), _LOSS)
    with ExitStack() as senders, setter:
        yield
