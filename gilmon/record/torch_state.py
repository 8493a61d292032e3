"""What must be known of torch's profiler to start and stop it without crashing the program."""

import contextlib
import gc
import os
import re
import sys
from types import FrameType
from typing import Any

import torch

from gilmon.record.core import native

_TORCH = re.escape(os.path.dirname(torch.__file__))
# Python code that torch calls from inside an op, whose slice is open and out of our reach.
_INSIDE_AN_OP = re.compile(
    rf"{_TORCH}/(autograd/function|_dynamo/|_inductor/|_functorch/|_ops\.|_library/|library\.|jit/)"
)


def user_has_profiler() -> bool:
    flag = getattr(torch.autograd.profiler, "_is_profiler_enabled", False)
    return torch.autograd._profiler_enabled() or flag or any_profiler_is_prepared()


def any_profiler_is_prepared() -> bool:
    """On any thread. While a schedule warms up, torch's own flags are still off."""
    return any(
        getattr(other, "entered", False) and other.kineto_results is None
        for other in _instances(torch.autograd.profiler.profile)
    )


def in_backward() -> bool:
    """backward() restores the thread's profiler state when it returns, whatever was done to it."""
    return bool(torch._C._current_graph_task_id() != -1)


def inside_an_op() -> bool:
    """A slice that one profiler opens and the next closes is written into freed memory."""
    frame: FrameType | None = sys._getframe()
    # Our own frames, and those of torch._dynamo.disable around them.
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gilmon."):
        frame = frame.f_back
    if frame is not None and frame.f_code.co_filename.endswith("_dynamo/eval_frame.py"):
        frame = frame.f_back
    while frame is not None:
        code = frame.f_code
        if _INSIDE_AN_OP.match(code.co_filename) or code.co_name == "__torch_dispatch__":
            return True
        frame = frame.f_back
    return False


def end_open_regions() -> None:
    """Ends every `record_function` now, for the reason in `inside_an_op`. Ending twice is safe."""
    for region in _instances(torch.autograd.profiler.record_function):
        if getattr(region, "record", None) is not None:
            with contextlib.suppress(RuntimeError):
                torch.ops.profiler._record_function_exit._RecordFunction(region.record)


def end_session() -> None:
    """Ends the process-wide half of another thread's profiler, which would block a new one."""
    with contextlib.suppress(RuntimeError):
        torch.autograd.profiler.profile(use_kineto=True)._start_trace()
        torch.autograd._disable_profiler()
        set_enabled_flag(False)


def drop_running_profiler(has_session: bool) -> None:
    """Stops this thread's profiler and throws its events away."""
    with contextlib.suppress(RuntimeError):
        if torch.autograd._profiler_enabled():
            end_open_regions()
            if not has_session:  # Stopping without one crashes.
                torch.autograd.profiler.profile(use_kineto=True)._prepare_trace()
            torch.autograd._disable_profiler()
            set_enabled_flag(False)


def set_enabled_flag(enabled: bool) -> None:
    """The one that torch keeps on the Python side."""
    name = "_run_on_profiler_start" if enabled else "_run_on_profiler_stop"
    getattr(torch.autograd.profiler, name, lambda: None)()


def _instances(kind: type) -> list[Any]:
    kinds = [kind]
    for known in kinds:
        kinds.extend(known.__subclasses__())
    found = [other for other in gc.get_referrers(*kinds) if type(other) in kinds]
    if gc.get_freeze_count():
        found += (other for known in kinds for other in native.frozen_instances(known))
    return found
