"""Has another thread run a function. torch's profiler can be stopped only by its own thread."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from gilmon.errors import GilmonError
from gilmon.record.calls import monitoring_tool
from gilmon.record.core import native


@contextlib.contextmanager
def requested(ident: int, function: Callable[[], None]) -> Iterator[None]:
    """The thread runs `function` when it next runs Python code, which may be after this ends."""
    if dynamo := sys.modules.get("torch._dynamo"):
        # It may land in compiled code, and must not be compiled itself.
        function = getattr(dynamo, "disable", lambda same: same)(function)
    with contextlib.ExitStack() as stack:
        if ident == threading.main_thread().ident:
            native.call_on_main_thread(function)
        elif sys.version_info < (3, 12):
            native.call_on_thread(ident, function)
        else:
            pending = [function]

            def on_call(*_: object) -> None:
                if threading.get_ident() == ident and pending:
                    pending.pop()()

            with contextlib.suppress(GilmonError):
                tool = stack.enter_context(monitoring_tool("gilmon interrupt"))
                sys.monitoring.register_callback(tool, sys.monitoring.events.CALL, on_call)
                sys.monitoring.set_events(tool, sys.monitoring.events.CALL)
        yield
