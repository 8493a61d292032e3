"""gilmon's own torch.profiler: one window, muted when its budget is spent, and stopped at the end
or when the program starts a profiler of its own.

It goes below `torch.profiler.profile`, whose start imports torch.compile's settings. It never runs
beside a GPU: even for the CPU's ops alone it attaches the GPU's profiling library, which slows
every launch and cannot safely be detached.
"""

import functools
import gc
import json
import os
import threading
from _thread import RLock  # gevent's locks do not keep real threads apart.
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

import torch

from gilmon.messages import notify
from gilmon.record import broadcasts
from gilmon.record.extension import native, note, notice, own_work
from gilmon.record.faults import contained, degrade
from gilmon.record.patches import patched
from gilmon.record.torch import devices
from gilmon.record.torch.budget import SET_UP_OPS, Budget
from gilmon.record.torch.cycles import Cycle, check_export

_EVENTS = "torch's events"
_MUTED = (
    "torch.profiler used up its budget, so the trace has torch's ops for part of the run, and the "
    "GIL for all of it. To choose the steps, pass `profiler=torch.profiler.profile(schedule=...)` "
    "to `gilmon.trace` and call `step()`."
)
_GAVE_WAY = (
    "The program runs a torch profiler of its own, so gilmon leaves torch's events to it. For one "
    "timeline, pass that profiler to `gilmon.trace`, or `gilmon merge` the two files."
)
_GAVE_WAY_TO_A_TRACE = (
    "The program started a trace of its own, which has torch's events from then on."
)
_BESIDE_A_GPU = (
    "The trace has no torch ops or GPU kernels, since torch.profiler can slow a GPU job for the "
    "rest of its run. To record them anyway, pass `profiler=torch.profiler.profile(schedule=...)` "
    "to `gilmon.trace` and call `step()`."
)
_kineto: Any = torch._C._autograd


class OwnProfiler:
    # torch has room for one profiler: a second one stops the first, whose export then crashes.
    current: ClassVar["OwnProfiler | None"] = None

    def __init__(self, new_cycle: Callable[[], Cycle]) -> None:
        self._new_cycle = new_cycle
        self._pid = os.getpid()
        self._cycle: Cycle | None = None
        self._lock = RLock()
        self._watching = ExitStack()
        self._budget: Budget | None = None  # This is None until the profiler has begun.
        self._notes = b""

    def start(self) -> None:
        if not _kineto.kineto_available():
            degrade(
                "The trace has no torch events: this build of torch lacks Kineto, its profiler."
            )
            return
        give_way(_GAVE_WAY_TO_A_TRACE)
        if devices.is_within_reach():
            self._notes = notice("profiler", _BESIDE_A_GPU)
            return
        if program_has_profiler():
            self._notes = notice("profiler", _GAVE_WAY)
            return
        autograd = torch.autograd
        OwnProfiler.current = self
        for module, name in (
            (autograd, "_prepare_profiler"),
            (autograd, "_enable_profiler"),
            (autograd, "_enable_profiler_legacy"),
            (autograd.profiler, "_prepare_profiler"),
            (autograd.profiler, "_enable_profiler"),
            (vars(autograd).get("profiler_legacy"), "_enable_profiler_legacy"),
        ):
            patch = patched(module, name, _giving_way, _EVENTS)
            if module is not None and not self._watching.enter_context(patch):
                self._step_aside()
                return
        self._watching.enter_context(broadcasts.stepped.connected(self._on_step))
        self._begin()

    def step(self) -> None:
        """Does nothing: all steps, the optimizers' too, arrive through `broadcasts.stepped`."""

    def last_notes(self) -> bytes:
        """Returns the notes that go at the end of the spool."""
        if OwnProfiler.current is self:
            self._note_muting()
        return self._notes

    def stop(self) -> None:
        # In a forked child the parent's session is left alone until another needs the room.
        if self._pid == os.getpid() or self._budget is None:
            self._end()

    def make_room(self, why: str) -> None:
        if self._pid == os.getpid():
            self._note_muting()
            self._notes += notice("profiler", why)
            self._end()
        else:
            self._step_aside()
            # The parent's events stayed behind the gate, so this stop has none to work through.
            _kineto._enable_profiler(*_settings())
            _kineto._disable_profiler()

    def _on_step(self, optimizer: int | None) -> None:
        if self._pid == os.getpid() and self._budget is not None:
            if not self._budget.has_stepped:
                _describe_job()  # The group may be younger than the profiler, and gone by its end.
            self._budget.on_step(optimizer)

    def _begin(self) -> None:
        with self._lock, own_work(), contained(_EVENTS):
            if OwnProfiler.current is not self:
                return
            try:
                config, activities = _settings()
                prepare = functools.partial(_kineto._prepare_profiler, config, activities)
                enable = functools.partial(_kineto._enable_profiler, config, activities)
                self._budget = Budget()
                native.start_profiler(prepare, enable, _kineto._disable_profiler, SET_UP_OPS)
            except BaseException:
                self._end()
                raise
            self._cycle = self._new_cycle()
            _describe_job()

    def _note_muting(self) -> None:
        switches = native.profiler_switches()
        tid = threading.get_native_id()
        for began, ended in zip(switches[::2], [*switches[1::2], native.ticks()], strict=False):
            self._notes += note("muted", tid=tid, began=began, ended=ended)
        if switches:
            self._notes += notice("profiler_budget", _MUTED)
            notify(_MUTED)

    def _end(self) -> None:
        if self._pid != os.getpid():
            self._step_aside()
            return
        with self._lock:
            if OwnProfiler.current is not self:
                return
            try:
                if self._budget is not None:
                    _describe_job()
            finally:
                self._export()

    def _export(self) -> None:
        try:
            with contained(_EVENTS):
                if self._budget is not None:
                    cycle = self._cycle or self._new_cycle()
                    path = cycle.path
                    cycle.end()
                    if native.stop_profiler(_kineto._disable_profiler, str(path)):
                        check_export(path)
        finally:
            self._step_aside()

    def _step_aside(self) -> None:
        if OwnProfiler.current is self:
            OwnProfiler.current = None
        self._watching.close()


def _settings() -> tuple[Any, set[Any]]:
    config = torch.autograd.profiler.profile(use_kineto=True).config()
    return config, {torch.profiler.ProfilerActivity.CPU}


def _describe_job() -> None:
    """Adds the process groups to the trace as torch.profiler does, for the tools that read it."""
    profile: Any = torch.profiler.profile
    with contained("torch's description of the process groups"):
        if job := profile._get_distributed_info(None):
            _kineto._add_metadata_json("distributedInfo", json.dumps(job, default=int))


def _giving_way(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        give_way()
        return function(*args, **kwargs)

    return wrapper


def give_way(why: str = _GAVE_WAY) -> None:
    """Ends gilmon's own profiler, if it runs, so that another can start."""
    if (current := OwnProfiler.current) is not None:
        with own_work(), contained(_EVENTS):
            current.make_room(why)


def program_has_profiler() -> bool:
    """Returns whether the program runs a profiler on any thread. It also searches the heap, because
    torch's own flags are still off while a schedule warms up."""
    profiler: Any = torch.autograd.profiler
    if torch.autograd._profiler_enabled() or getattr(profiler, "_is_profiler_enabled", False):
        return True
    kinds = [profiler.profile]
    for known in kinds:
        kinds.extend(known.__subclasses__())
    found = [other for other in gc.get_referrers(*kinds) if type(other) in kinds]
    if gc.get_freeze_count():
        found += (other for known in kinds for other in native.frozen_instances(known))
    return any(getattr(other, "entered", False) and other.kineto_results is None for other in found)
