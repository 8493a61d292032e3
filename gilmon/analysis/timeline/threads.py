"""The threads of all of a rank's processes in one numbering, and whose waits count."""

import numpy as np

from gilmon.activities import PROBE_THREAD
from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import Selection
from gilmon.analysis.timeline.steps import autograd_threads
from gilmon.intervals import Numbering, distinct, min_by
from gilmon.model import (
    Ints,
    Mask,
    Process,
    Rank,
    Spans,
    Thread,
    does_own_work,
    is_autograd,
    is_helper,
)


class Threads:
    """The training process's threads come first, so they keep their own numbers."""

    def __init__(self, rank: Rank, selection: Selection, training: Mask | None) -> None:
        self.processes = processes = rank.processes
        counts = [len(process.threads) for process in processes]
        self.first: list[int] = np.cumsum([0, *counts]).tolist()
        self.all = [thread for process in processes for thread in process.threads]
        self.process_of: Ints = np.repeat(np.arange(len(processes)), counts)
        self.role = Numbering[tuple[bool, str]]().of(
            (index > 0, thread_role(thread.name))
            for index, process in enumerate(processes)
            for thread in process.threads
        )
        self.hidden = np.array([does_own_work(thread.name) for thread in self.all], bool)
        self.serving: Mask = np.concatenate(list(map(_serving, processes)))
        self.victims: Mask = np.concatenate([_victims(p, selection, training) for p in processes])
        if selection.victim != PROBE_THREAD:
            self.victims &= ~np.array([is_helper(thread.name) for thread in self.all], bool)
        # A step is held up while any of these waits. Without steps they are autograd's threads.
        self.training = np.zeros(len(self), bool)
        self.training[: counts[0]] = autograd_threads(rank) if training is None else training
        self.autograds = np.array([is_autograd(thread.kernel_name) for thread in self.all], bool)
        # One of the threads that train together stands for them all, and each other for itself.
        self.team: Ints = np.where(
            self.training, np.append(self.training, True).argmax(), np.arange(len(self))
        )
        born = [thread.start for thread in self.all]
        self.lives = Spans.of(np.arange(len(self)), born, [thread.end for thread in self.all])
        # One that was blocked when the recording began may have been idle until it first ran.
        began = np.concatenate(list(map(_first_seen, processes)))
        self.working_lives = Spans(self.lives.thread, began, self.lives.end)

    def __len__(self) -> int:
        return len(self.all)

    def of_process(self, index: int) -> range:
        return range(self.first[index], self.first[index + 1])

    def main_thread(self, index: int) -> int:
        pid = self.processes[index].facts.pid
        return next(
            (t for t in self.of_process(index) if self.all[t].tid == pid), self.first[index]
        )

    def only(self, threads: int | Ints | list[int]) -> Mask:
        return np.isin(self.lives.thread, threads)

    def process(self, thread: int) -> Process:
        return self.processes[int(self.process_of[thread])]

    def worker(self, thread: int) -> str:
        return self.process(thread).facts.worker

    def name(self, thread: int) -> str:
        """A worker's main thread goes by the worker's name, to tell it from the trainer's."""
        facts = self.process(thread).facts
        own = self.all[thread]
        return facts.name if self.process_of[thread] and own.tid == facts.pid else own.name

    def common_name(self, threads: Ints) -> str:
        return common_name(self.all[thread].name for thread in distinct(threads).tolist())


def _first_seen(process: Process) -> Ints:
    if process.facts.gil_disabled:
        return np.array([thread.start for thread in process.threads], np.int64)
    active = Spans.join([process.holds, process.waits])
    ends = np.array([thread.end for thread in process.threads], np.int64)
    return np.minimum(min_by(active.thread, active.start, len(ends)), ends)


def _victims(process: Process, selection: Selection, training: Mask | None) -> Mask:
    is_worker = process.facts.is_worker
    # A server's workers are the ones that serve.
    if is_worker and not (selection.workers or (training is None and _serving(process).any())):
        return np.zeros(len(process.threads), bool)
    if selection.victim is not None:
        return np.array([selection.victim in thread.name for thread in process.threads], bool)
    return _working(process) if training is None or is_worker else training


def _lasts(thread: Thread, process: Process) -> bool:
    ran_ns = thread.loop.end - thread.loop.start if thread.loop else 0
    after_imports_ns = process.end - process.start - process.facts.imports_ns
    return ran_ns >= guess.LASTING_LOOP_SHARE * after_imports_ns


def runs_the_programs_loop(thread: Thread, process: Process) -> bool:
    """Tells whether running this thread's event loop is what the program is for."""
    if thread.loop is None:
        return False
    is_main = thread.tid == process.facts.pid and not process.facts.is_worker
    return thread.loop.listened is not None or (is_main and _lasts(thread, process))


def _serving(process: Process) -> Mask:
    def serves(thread: Thread) -> bool:
        turns = thread.loop.turns if thread.loop and not process.facts.is_worker else 0
        is_busy = turns >= guess.BUSY_LOOP_TURNS and _lasts(thread, process)
        return is_busy or runs_the_programs_loop(thread, process)

    return np.array(list(map(serves, process.threads)), bool)


def _working(process: Process) -> Mask:
    """Leaves out those that were done before the program's loop began, such as a model's
    loaders."""
    loops = [t.loop for t in process.threads if t.loop and runs_the_programs_loop(t, process)]
    if not loops or process.facts.gil_disabled:
        return np.ones(len(process.threads), bool)
    working = _serving(process)
    active = Spans.join([process.holds, process.waits])
    working[active.thread[active.end > min(loop.start for loop in loops)]] = True
    return working
