"""Turns on exact calls, in a way that leaves other profilers, debuggers and coverage working."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gilmon.errors import GilmonError
from gilmon.record import broadcasts
from gilmon.record.extension import native
from gilmon.record.faults import contained, degrade
from gilmon.record.patches import patched, when_imported

# sys.monitoring reserves the others by convention: debugger, coverage, profiler and optimizer.
_SPARE_TOOL_IDS = (3, 4)


@contextlib.contextmanager
def _monitoring_tool(name: str) -> Iterator[int]:
    monitoring: Any = vars(sys)["monitoring"]
    tool = next((i for i in _SPARE_TOOL_IDS if monitoring.get_tool(i) is None), None)
    if tool is None:
        raise GilmonError("cannot watch calls: other tools have taken sys.monitoring's spare ids.")
    monitoring.use_tool_id(tool, name)
    try:
        yield tool
    finally:
        monitoring.set_events(tool, 0)
        for event in filter(None, vars(monitoring.events).values()):
            monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)


def regain_hook(*_: object) -> None:
    """Puts our profile function back. Before Python 3.12 each thread has only one, and whoever sets
    it pushes ours out."""
    if sys.version_info < (3, 12):
        native.chain_profile_functions()


def _without_hook(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        native.unchain_profile_functions()
        return method(*args, **kwargs)

    return wrapper


def _make_way_for_torch(until: contextlib.ExitStack) -> None:
    """Removes our hook whenever torch.profiler starts or stops, since its `with_stack` takes the
    hook too. If it started under ours, it would see a return without a call. If it stopped under
    ours, it would leave its own hook in place and free it."""
    with contained("calls"):
        profile = sys.modules["torch.autograd.profiler"].profile
        for name in ("_start_trace", "__exit__"):
            until.enter_context(patched(profile, name, _without_hook, "calls"))


def can_run_beside(profiler: object) -> bool:
    """Returns whether exact calls can be recorded beside `profiler`, and tells the user if not.

    A thread that is in a C call under our hook returns from it under torch's, and older releases of
    torch then fail as they stop.
    """
    if native.capabilities()["gil_disabled"]:
        degrade("The trace has no exact calls: they need the GIL, and it is off.")
        return False
    shares_hook = sys.version_info < (3, 12) and getattr(profiler, "with_stack", False)
    if shares_hook and sys.modules["torch"].__version__ < "2.8":
        degrade("The trace has no exact calls: this torch's `with_stack` cannot run beside them.")
        return False
    return True


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        native.start_calls()
        stack.callback(native.stop_calls)
        if sys.version_info < (3, 12):
            stack.enter_context(broadcasts.thread_started.connected(regain_hook))
            stack.enter_context(broadcasts.stepped.connected(regain_hook))
            patches = stack.enter_context(contextlib.ExitStack())
            stack.enter_context(when_imported("torch", lambda: _make_way_for_torch(patches)))
            regain_hook()
        else:
            tool = stack.enter_context(_monitoring_tool("gilmon"))
            events = sys.monitoring.events
            callbacks = {
                **dict.fromkeys(
                    (events.PY_START, events.PY_RESUME, events.PY_THROW), native.on_python_enter
                ),
                **dict.fromkeys(
                    (events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND), native.on_python_leave
                ),
                **dict.fromkeys((events.C_RETURN, events.C_RAISE), native.on_native_leave),
                events.CALL: native.on_call,
            }
            for event, callback in callbacks.items():
                sys.monitoring.register_callback(tool, event, callback)
            sys.monitoring.set_events(tool, sum(callbacks))
        yield
