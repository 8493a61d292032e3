"""The changes that can be tried. Each puts back what it set, unless the program has changed it."""

import contextlib
import gc
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from gilmon.analysis.roles import thread_role
from gilmon.errors import ignoring
from gilmon.record.extension import native

_DEADLINE = 2**32 - 1
# Some versions of Python freeze a few hundred objects of their own.
_PYTHONS_OWN_FROZEN = 2000
# The collector goes back on once memory has grown by this much, and by a tenth of what it was.
_MOST_GROWTH_BYTES = 256 << 20
_MOST_GROWTH_ON_A_GPU_BYTES = 64 << 20
# The pasted lines collect everything once in so many periods, for the garbage that has grown old.
_PERIODS_TO_A_FULL_COLLECTION = 100

# It is called after each step under a trial, and returns why that step does not count, or "".
Check = Callable[[], str]


class ImpossibleError(Exception):
    """The trial cannot go on. Its message says why."""


@dataclass(frozen=True)
class Trial:
    kind: str
    # This is the name of the threads that are held back, or that a shorter interval slows down.
    thread: str = ""
    # This is the interval in seconds, or the steps between two collections.
    value: float = 0

    def applied(self, known_tids: list[int], patience_ns: int) -> AbstractContextManager[Check]:
        if self.kind == "hold_back":
            return _held_back(self, known_tids, patience_ns)
        if self.kind == "switch_interval":
            return _switching_every(self.value)
        return _frozen() if self.kind == "gc_freeze" else _collecting_every(int(self.value))

    def threads(self) -> list[int]:
        role = thread_role(self.thread)
        others = (t for t in threading.enumerate() if t is not threading.current_thread())
        return [t.native_id for t in others if t.native_id and thread_role(t.name) == role]

    def rests(self) -> int:
        """Grows whenever one of its threads blocks, as it does once it has run out of work."""
        return sum(map(native.rests_of, self.threads()))

    def cpu_ns(self) -> int:
        """Returns the CPU time of its threads so far."""
        total = 0
        for tid in self.threads():
            with ignoring(OSError):  # It has just ended.
                total += time.clock_gettime_ns(~tid << 3 | 6)  # Linux's clock of that thread.
        return total

    def lines(self, optimizer_steps: int) -> str | None:
        """Returns the fix. A training step has so many `optimizer_steps`."""
        if self.kind == "switch_interval":
            return f"import sys\nsys.setswitchinterval({self.value:.5f}".rstrip("0") + ")"
        if self.kind == "gc_freeze":
            return "import gc\ngc.collect()\ngc.freeze()"
        if self.kind == "hold_back":
            return None
        period = int(self.value) * max(optimizer_steps, 1)
        hook = "torch.optim.optimizer import register_optimizer_step_post_hook"
        return "\n".join(
            [
                "import gc, itertools",
                *[f"from {hook}"] * bool(optimizer_steps),
                "gc.disable()",
                "def collect_in_step(*_, steps=itertools.count(1)):",
                f"    if (step := next(steps)) % {period} == 0:",
                f"        gc.collect(1 if step % {period * _PERIODS_TO_A_FULL_COLLECTION} else 2)",
                "register_optimizer_step_post_hook(collect_in_step)"
                if optimizer_steps
                else "# Call collect_in_step() at the end of each step.",
            ]
        )


def _resting_threads() -> list[int]:
    """Returns those that wait for a job or a signal, and not for their turn at a lock."""
    frames = sys._current_frames()
    return [
        thread.native_id
        for thread in threading.enumerate()
        if (frame := frames.get(thread.ident or 0)) and thread.native_id
        if frame.f_code.co_filename.endswith(("/threading.py", "/futures/thread.py"))
        and frame.f_code.co_name in ("wait", "_worker")
    ]


@contextlib.contextmanager
def _held_back(trial: Trial, known_tids: list[int], patience_ns: int) -> Iterator[Check]:
    def check() -> str:
        if (reason := native.keep_parked(patience_ns)) == _DEADLINE:
            return "the step did not end while it was held back"
        names = (thread.name for thread in threading.enumerate() if thread.native_id == reason)
        return f"{next(names, 'another thread')} had to wait for it" if reason else ""

    # The ids of threads that have ended show at which lines their successors may be needed.
    suspects = {*trial.threads(), *known_tids} - {threading.get_native_id()}
    try:
        native.choose_parked(sorted(suspects, reverse=True), _resting_threads())
        native.keep_parked(patience_ns)
        yield check
    finally:
        native.keep_parked(0)


@contextlib.contextmanager
def _set(read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> Iterator[Check]:
    before = ours = read()

    def check() -> str:
        if read() != ours:
            raise ImpossibleError("the program changed that setting itself")
        return ""

    try:
        ours = value
        write(value)
        yield check
    finally:
        if read() == ours:
            write(before)


def _switching_every(seconds: float) -> AbstractContextManager[Check]:
    # Python rounds the interval down to microseconds, so each round trip could lose one.
    return _set(
        lambda: round(sys.getswitchinterval() * 1e6),
        lambda microseconds: sys.setswitchinterval((microseconds + 0.5) / 1e6),
        round(seconds * 1e6),
    )


@contextlib.contextmanager
def _frozen() -> Iterator[Check]:
    if gc.get_freeze_count() > _PYTHONS_OWN_FROZEN:
        raise ImpossibleError("the program has frozen objects of its own, which would be thawed")
    younger: list[object] | None = None
    try:
        gc.collect()
        gc.freeze()
        younger = []
        yield lambda: ""
    finally:
        # If this list is frozen too, the program has called gc.freeze() meanwhile.
        if younger is None or any(other is younger for other in gc.get_objects()):
            gc.unfreeze()


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _bytes_on_the_gpu() -> int:
    cuda: Any = sys.modules.get("torch.cuda")
    return int(cuda.memory_allocated()) if getattr(cuda, "_initialized", False) else 0


@contextlib.contextmanager
def _collecting_every(period: int) -> Iterator[Check]:
    """A threshold of zero stands for `gc.disable()`, so that the program's own use of that is left
    as it is."""
    limits = [
        (read, read() + max(read() // 10, growth))
        for read, growth in (
            (peak_bytes, _MOST_GROWTH_BYTES),
            (_bytes_on_the_gpu, _MOST_GROWTH_ON_A_GPU_BYTES),
        )
    ]
    steps = 0
    off = 0, *gc.get_threshold()[1:]
    with _set(gc.get_threshold, lambda limits: gc.set_threshold(*limits), off) as is_unchanged:

        def check() -> str:
            nonlocal steps
            steps += 1
            if any(read() > limit for read, limit in limits):
                raise ImpossibleError("memory grew too quickly with the collector off")
            if steps % period == 1:
                gc.collect(1)
            return is_unchanged()

        yield check
