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
from gilmon.record.experiments.inboxes import Inboxes
from gilmon.record.extension import native
from gilmon.record.heap import has_frozen_objects

_DEADLINE = 2**32 - 1
# The collector goes back on once memory has grown by this much, and by a tenth of what it was.
_MOST_GROWTH_BYTES = 256 << 20
_MOST_GROWTH_ON_A_GPU_BYTES = 64 << 20
# The pasted lines freeze the heap again after so many steps, since the first ones often load data.
_LOADING_STEPS = 10
# No program makes so many objects between two collections, or would choose this threshold itself.
_THRESHOLD_NEVER_REACHED = 20_000_003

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
            return _switching_every(self)
        return _frozen() if self.kind == "gc_freeze" else _collecting_every(int(self.value))

    def threads(self) -> list[threading.Thread]:
        role = thread_role(self.thread)
        others = (t for t in threading.enumerate() if t is not threading.current_thread())
        return [thread for thread in others if thread_role(thread.name) == role]

    def tids(self) -> set[int]:
        return {thread.native_id for thread in self.threads() if thread.native_id}

    def rests(self) -> int:
        """Grows whenever one of its threads blocks, as it does once it has run out of work."""
        return sum(map(native.rests_of, self.tids()))

    def cpu_ns(self) -> int:
        """Returns the CPU time of its threads so far."""
        total = 0
        for tid in self.tids():
            with ignoring(OSError):  # It has just ended.
                total += time.clock_gettime_ns(~tid << 3 | 6)  # Linux's clock of that thread.
        return total

    def is_tied_to_the_steps(self) -> bool:
        """Behind a bounded queue, its threads cannot fall behind the trainer for long."""
        return Inboxes(self.threads()).have_jobs()

    def lines(self, optimizer_steps: int) -> str | None:
        """Returns the fix. A training step has so many `optimizer_steps`."""
        if self.kind == "switch_interval":
            return f"import sys\nsys.setswitchinterval({self.value:.5f}".rstrip("0") + ")"
        if self.kind == "hold_back":
            return None
        per_step = max(optimizer_steps, 1)
        lines = ["gc.collect()", "gc.freeze()"]
        if self.kind == "gc_freeze" and not optimizer_steps:
            return "\n".join(["import gc", *lines, "# Repeat that after steps that load data."])
        name = "freeze_again" if self.kind == "gc_freeze" else "collect_in_step"
        lines += [
            f"def {name}(*_, steps=itertools.count(1)):",
            f"    if (step := next(steps)) == {_LOADING_STEPS * per_step}:",
            "        gc.collect()",
            "        gc.freeze()",
        ]
        if self.kind == "gc_in_step":
            lines.insert(2, "gc.disable()")
            lines += [f"    elif step % {int(self.value) * per_step} == 0:", "        gc.collect()"]
        if optimizer_steps:
            lines.insert(0, "from torch.optim.optimizer import register_optimizer_step_post_hook")
            lines.append(f"register_optimizer_step_post_hook({name})")
        else:
            lines.append(f"# Call {name}() at the end of each step.")
        return "\n".join(["import gc, itertools", *lines])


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
    suspects, inboxes = trial.tids(), Inboxes(trial.threads())
    is_let_go = False

    def let_go() -> None:
        nonlocal is_let_go
        is_let_go = True
        native.keep_parked(0)

    def check() -> str:
        if trial.tids() - suspects or not suspects.issuperset(known_tids):
            raise ImpossibleError("its threads come and go, and a new one cannot be held back")
        inboxes.note_step()
        reason = 0 if is_let_go else native.keep_parked(patience_ns)
        if is_let_go or inboxes.are_filling():
            let_go()
            return "its queue is bounded, and would have overflowed"
        if reason == _DEADLINE:
            return "the step did not end while it was held back"
        names = (thread.name for thread in threading.enumerate() if thread.native_id == reason)
        return f"{next(names, 'another thread')} had to wait for it" if reason else ""

    try:
        with inboxes.watched(let_go):
            native.choose_parked(sorted(suspects), _resting_threads())
            native.keep_parked(patience_ns)
            yield check
    finally:
        native.keep_parked(0)


class _Setting:
    """A program may save a trial's value and bring it back later. So the trials use values that no
    program would choose, and one that turns up again gives way to what it had replaced."""

    def __init__(self, read: Callable[[], int], write: Callable[[int], None]) -> None:
        self._read, self._write = read, write
        self._replaced: dict[int, int] = {}

    def mend(self) -> None:
        if self._replaced and (before := self._replaced.get(self._read())) is not None:
            self._write(before)

    @contextlib.contextmanager
    def set_to(self, value: int) -> Iterator[Check]:
        def check() -> str:
            if self._read() != value:
                raise ImpossibleError("the program changed that setting itself")
            return ""

        self.mend()
        self._replaced[value] = self._read()
        try:
            self._write(value)
            yield check
        finally:
            self.mend()


_THRESHOLD = _Setting(lambda: gc.get_threshold()[0], gc.set_threshold)
# Python rounds the interval down to microseconds, so each round trip could lose one.
_INTERVAL_US = _Setting(
    lambda: round(sys.getswitchinterval() * 1e6),
    lambda microseconds: sys.setswitchinterval((microseconds + 0.5) / 1e6),
)


def mend_settings() -> None:
    """Call it only while no trial is applied."""
    _THRESHOLD.mend()
    _INTERVAL_US.mend()


@contextlib.contextmanager
def _switching_every(trial: Trial) -> Iterator[Check]:
    inboxes = Inboxes(trial.threads())
    with inboxes.watched(), _INTERVAL_US.set_to(round(trial.value * 1e6) + 1) as is_unchanged:

        def check() -> str:
            inboxes.note_step()
            if inboxes.are_filling():
                raise ImpossibleError(f"{trial.thread} fell behind, and its queue would fill up")
            return is_unchanged()

        yield check


@contextlib.contextmanager
def _frozen() -> Iterator[Check]:
    if has_frozen_objects():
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
    """A high threshold stands for `gc.disable()`, so that the program's own use of that is left as
    it is. With the heap frozen, a full collection is quick, and no garbage outlives a period."""
    limits = [
        (read, read() + max(read() // 10, growth))
        for read, growth in (
            (peak_bytes, _MOST_GROWTH_BYTES),
            (_bytes_on_the_gpu, _MOST_GROWTH_ON_A_GPU_BYTES),
        )
    ]
    steps = 0
    frozen = contextlib.nullcontext() if has_frozen_objects() else _frozen()
    with frozen, _THRESHOLD.set_to(_THRESHOLD_NEVER_REACHED) as is_unchanged:

        def check() -> str:
            nonlocal steps
            steps += 1
            if any(read() > limit for read, limit in limits):
                raise ImpossibleError("memory grew too quickly with the collector off")
            if steps % period == 1:
                gc.collect()
            return is_unchanged()

        yield check
