"""Runs the experiments of one trace, from the ends of its steps.

It surveys some steps, and then goes through rounds. In a job of several ranks, the first rank
chooses the trials and lays out each round by the steps' numbers. The others follow what it sends.
"""

import contextlib
import gc
import itertools
import math
import os
import sys
import time
from _thread import RLock  # gevent's locks do not keep real threads apart.
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import ClassVar

from gilmon.activities import Activity
from gilmon.analysis.roles import thread_role
from gilmon.errors import GilmonError, ignoring
from gilmon.messages import notify
from gilmon.record import broadcasts, ranks
from gilmon.record.experiments import plans
from gilmon.record.experiments.mailbox import Mailbox
from gilmon.record.experiments.plans import Block
from gilmon.record.experiments.results import Result, Step, mean_of, reported
from gilmon.record.experiments.survey import Seen, Survey, worth_trying
from gilmon.record.experiments.trials import ImpossibleError, Trial, mend_settings, peak_bytes
from gilmon.record.extension import native, note, own_work
from gilmon.record.faults import contained
from gilmon.record.helper_thread import HelperThread
from gilmon.record.step_ends import StepEnds
from gilmon.spool import layout

_WARM_UP_STEPS = 2
# A trial is undone if a step takes so many times as long as the longest that is usual.
_PATIENCE = 3
_LEAST_PATIENCE_NS = 100_000_000
# A plain step that is this much longer than any usual one still has work that had piled up.
_DRAINING = 1.25
_MOST_DRAINING_STEPS = 100
# The first rank waits this long for what the others have seen.
_GATHERING_SECONDS = 10
_EXPERIMENTS = "its experiments"

# Each `yield` lets one step pass.
Steps = Generator[None, None, None]


class Experiments:
    _is_running: ClassVar[bool] = False
    # The ranks' keys in the store are apart for each trace.
    _traces: ClassVar[Iterator[int]] = itertools.count()

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = RLock()
        self._ends = StepEnds()
        self._prefix = f"gilmon/experiments/{next(self._traces)}/"
        self._steps: Steps | None = self._run()
        self._results: dict[Trial, Result] = {}
        self._survey: Survey | None = None
        self._trial = ExitStack()
        self._guard = HelperThread(self._undo_if_stuck)
        self._undo_at_ns = math.inf
        self._optimizer_steps = self._round_steps = self._usual_ns = self._patience_ns = 0
        self._was_surveyed = self._is_alone = False
        self._put_off = 0
        self._surveyed_from, self._gc_period = 0, 1
        self._latest = Step(0, True, 0, False, 0)
        self._began_ns = 0
        self._device = native.device_progress()

    @property
    def _step(self) -> int:
        """This is the step's number in the plan, which only a rank that is alone can put off."""
        return self._ends.count - self._put_off

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if Experiments._is_running:
            raise GilmonError("experiments are already running in this process.")
        with ExitStack() as stack:
            Experiments._is_running = True
            stack.callback(setattr, Experiments, "_is_running", False)
            stack.callback(self._guard.stop)
            stack.callback(native.stop_parking)
            with contained(_EXPERIMENTS):
                native.start_parking()
                self._guard.start("gilmon-trials")
            stack.callback(self._end)
            stack.enter_context(broadcasts.stepped.connected(self._on_step))
            yield

    def _end(self) -> None:
        is_child = self._pid != os.getpid()
        # In a forked child, the thread that held the lock or ran the steps may be gone.
        with contextlib.nullcontext() if is_child else self._lock:
            self._trial.close()
            mend_settings()
            steps, self._steps = self._steps, None
            if steps is not None:
                with ignoring(ValueError):
                    steps.close()
        if not is_child:
            self._note_results()

    def _on_step(self, optimizer: int | None) -> None:
        now = time.perf_counter_ns()
        if self._undo_at_ns == math.inf:
            mend_settings()
        if self._steps is None:
            return
        self._optimizer_steps += optimizer is not None
        if not self._ends.ends_a_step(optimizer):
            return
        with self._lock, contained(_EXPERIMENTS):
            launches, meetings, lead = device = native.device_progress()
            added = (launches - self._device[0]) % 2**32
            has_met = meetings != self._device[1]
            self._latest = Step(now - self._began_ns, True, added, has_met, lead)
            self._device, self._began_ns = device, now
            # A finalizer or a signal's handler may end a step in the middle of this.
            steps, self._steps = self._steps, None
            if steps is not None and next(steps, True) is None:
                self._steps = steps

    def _undo_if_stuck(self) -> float | None:
        """A setting must not stay changed through an evaluation, or after the loop has ended."""
        if time.perf_counter_ns() >= self._undo_at_ns:
            with self._lock, contained(_EXPERIMENTS):
                if time.perf_counter_ns() >= self._undo_at_ns:
                    self._trial.close()
        left = (self._undo_at_ns - time.perf_counter_ns()) / 1e9
        return None if left == math.inf else max(left, 0.001)

    def _run(self) -> Steps:
        while self._ends.count < _WARM_UP_STEPS:
            yield
        job = ranks.from_process_group()
        size = job.world_size or 1 if job else 1
        self._is_alone = size == 1
        with ExitStack() as stack:
            mailbox = Mailbox(job.store, self._prefix, size) if job and size > 1 else None
            if mailbox is not None:
                stack.callback(mailbox.close)
            if job and mailbox and job.rank:
                yield from self._follow(mailbox, job.rank)
            else:
                yield from self._lead(mailbox, size)

    def _look(self, fewest: int) -> Generator[None, None, Seen]:
        with own_work():
            self._survey = survey = Survey()
        self._began_ns = time.perf_counter_ns()
        self._surveyed_from = self._ends.count
        try:
            while not survey.has_seen_enough(fewest):
                yield
                survey.add(self._latest.length_ns, self._device[1])
        except BaseException:
            survey.drop()
            if self._pid == os.getpid():
                native.end_survey()
            raise
        with own_work():
            seen = survey.end()
        self._was_surveyed = True
        self._usual_ns = sorted(survey.lengths)[-1 - len(survey.lengths) // 50]
        self._patience_ns = max(_PATIENCE * self._usual_ns, _LEAST_PATIENCE_NS)
        self._gc_period = math.ceil(seen.gc_period)
        return seen

    def _lead(self, mailbox: Mailbox | None, size: int) -> Steps:
        numbers = itertools.count()
        # What is rare or begins late shows only in a longer survey.
        for attempt in itertools.count():
            seen = [(yield from self._look(_surveyed_steps(attempt)))]
            if mailbox:
                keys = [f"seen/{attempt}/{rank}" for rank in range(1, size)]
                deadline = time.monotonic() + _GATHERING_SECONDS
                while not mailbox.received.keys() >= set(keys) and time.monotonic() < deadline:
                    mailbox.ask_for(keys)
                    yield
                if not mailbox.received.keys() >= set(keys):
                    return
                seen += (Seen(**mailbox.received.pop(key)) for key in keys)
            if trials := list(worth_trying(seen)):
                break
            if mailbox:
                mailbox.send(f"round/{next(numbers)}", [])
        self._results = {trial: Result(trial) for trial in trials}
        before: list[Trial] = []
        while trials or before:
            blocks = plans.lay_out(self._step, trials, seen, before)
            if mailbox:
                mailbox.send(f"round/{next(numbers)}", [block.fields() for block in blocks])
            yield from self._go_through(blocks, before)
            before, trials = trials, [t for t in trials if self._results[t].rounds_to_go]
            self._show_progress(len(trials))

    def _follow(self, mailbox: Mailbox, rank: int) -> Steps:
        attempts = itertools.count()
        blocks: list[Block] = []
        for number in itertools.count():
            if not blocks:
                attempt = next(attempts)
                seen = yield from self._look(_surveyed_steps(attempt))
                mailbox.send(f"seen/{attempt}/{rank}", asdict(seen))
            before = [block.trial for block in blocks if block.trial]
            with self._marked(Activity.SETTLING) if before else contextlib.nullcontext():
                yield from self._receive(mailbox, key := f"round/{number}", blocks)
            if key not in mailbox.received:
                return
            blocks = list(map(Block.of, mailbox.received.pop(key)))
            yield from self._go_through(blocks, before)
            if len(blocks) == 1:
                return

    def _receive(self, mailbox: Mailbox, key: str, before: list[Block]) -> Steps:
        """A round is sent as the one before ends. If it is not, the first rank has gone."""
        deadline = time.monotonic() + _GATHERING_SECONDS if before else math.inf
        last_chance = self._ends.count + (before[-1].end - before[0].timed_from if before else 0)
        while key not in mailbox.received:
            if time.monotonic() > deadline and self._ends.count > last_chance:
                return
            mailbox.ask_for([key])
            yield

    def _go_through(self, blocks: list[Block], before: list[Trial]) -> Steps:
        trials = [block.trial for block in blocks if block.trial]
        if trials:
            self._round_steps = blocks[-1].end - self._step
        plain, shares = None, {}
        for block in blocks:
            if block.trial is None:
                timing = _Shares(trials)
                plain = yield from self._plain_block(block, before)
                shares, before = timing.so_far(), []
            else:
                result = self._results.setdefault(block.trial, Result(block.trial))
                timing = _Shares([block.trial])
                tried = yield from self._trial_block(block, result)
                before = [*before, block.trial]
                if plain and tried:
                    after_ns = tried[0]
                    for trial, share in timing.so_far().items():
                        result.shares.append((shares[trial], share))
                        if share and trial.is_tied_to_the_steps():
                            after_ns = max(after_ns, plain[0] * shares[trial] / share)
                    result.pairs.append((plain[0], after_ns))
                    result.steps += tried[1]
        self._note_results()

    def _plain_block(
        self, block: Block, before: list[Trial]
    ) -> Generator[None, None, tuple[float, int] | None]:
        steps: list[Step] = []
        owes_a_collection = any(trial.kind.startswith("gc") for trial in before)
        held = [trial for trial in before if trial.kind == "hold_back"]
        # A thread that used to rest has caught up once it rests again.
        rests = {trial: count for trial in held if (count := trial.rests())}
        is_draining = bool(held)
        with self._marked(Activity.SETTLING) if before else contextlib.nullcontext():
            while self._step < block.end and (self._step < block.timed_from or is_draining):
                # A full collection starts the collector's count afresh. Each rank has it at the
                # point of the period where its own were, or all would now collect together.
                if owes_a_collection and self._is_due_to_collect(block):
                    owes_a_collection = False
                    gc.collect()
                yield
                steps.append(self._latest)
                is_behind = any(trial.rests() == count for trial, count in rests.items())
                is_slow = self._latest.length_ns > _DRAINING * self._usual_ns
                is_draining &= is_behind or is_slow
                if is_draining and self._is_alone and len(steps) < _MOST_DRAINING_STEPS:
                    self._put_off += 1
                elif is_behind and len(steps) > max(block.end - block.timed_from, 0) // 2:
                    rests = {}
        settling = len(steps)
        while self._step < block.end:
            yield
            steps.append(self._latest)
        return mean_of(steps, settling)

    def _is_due_to_collect(self, block: Block) -> bool:
        if not gc.isenabled() or self._survey is None:
            return False
        since = self._ends.count - self._surveyed_from - self._survey.collected_in
        return since % self._gc_period == 0 or self._step + 1 >= block.timed_from

    def _trial_block(
        self, block: Block, result: Result
    ) -> Generator[None, None, tuple[float, int] | None]:
        trial = result.trial
        steps: list[Step] = []
        settling = block.timed_from - self._step
        known = self._survey.tids.get(thread_role(trial.thread), []) if self._survey else []
        peak, problem, earlier = peak_bytes(), "", ""
        try:
            with self._marked(Activity[trial.kind.upper()]), self._trial as undoing:
                if trial.kind == "hold_back" and self._patience_ns > plans.LONGEST_STEP_NS:
                    raise ImpossibleError("the steps are too long to hold a thread back for them")
                if result.impossible:
                    raise ImpossibleError(result.impossible)
                undoing.callback(setattr, self, "_undo_at_ns", math.inf)
                check = undoing.enter_context(trial.applied(known, self._patience_ns))
                self._undo_at_ns = time.perf_counter_ns() + 2 * self._patience_ns
                self._guard.channel.wake()
                while self._step < block.end:
                    yield
                    is_undone = self._undo_at_ns == math.inf
                    now = "a step took far longer than usual" if is_undone else check()
                    steps.append(self._latest._replace(counts=not (now or earlier)))
                    problem, earlier = now or problem, now
                    if not is_undone:
                        self._undo_at_ns = time.perf_counter_ns() + 2 * self._patience_ns
        except ImpossibleError as error:
            result.impossible = str(error)
            while self._step < block.end:
                yield
            return None
        result.grown_bytes += peak_bytes() - peak
        if (tried := mean_of(steps, max(settling, 1))) is None:
            result.failures.append(problem or "too few of its steps could be timed")
        return tried

    @contextlib.contextmanager
    def _marked(self, activity: Activity) -> Iterator[None]:
        try:
            native.mark(layout.Mark.SPAN_BEGIN, activity)
            yield
        finally:
            native.mark(layout.Mark.SPAN_END, activity)

    def _steps_needed(self) -> int:
        rounds = max((result.rounds_to_go for result in self._results.values()), default=0)
        return self._ends.count + rounds * self._round_steps

    def _note_results(self) -> None:
        """Each note replaces the one before, so a run that is killed keeps its results too."""
        per_step = round(self._optimizer_steps / max(self._ends.count, 1))
        results = reported(list(self._results.values()))
        rows = [result.fields(per_step, self._steps_needed()) for result in results]
        needed = 0 if self._was_surveyed else plans.FEWEST_IN_ALL
        native.add_notes(note("experiments", results=rows, steps_needed=needed))

    def _show_progress(self, open_trials: int) -> None:
        with ignoring(AttributeError, ValueError):
            if sys.stderr.isatty() and self._round_steps:
                done = f"{len(self._results) - open_trials} of {len(self._results)} trials are done"
                rest = f"; the rest need about {self._steps_needed():,} steps" * bool(open_trials)
                notify(f"at step {self._ends.count:,}, {done}{rest}.")
                self._round_steps *= bool(open_trials)


class _Shares:
    """The share of a core that a convoy's thread gets, which a shorter interval may lessen."""

    def __init__(self, trials: list[Trial]) -> None:
        self._began_ns = time.perf_counter_ns()
        self._cpu_ns = {t: t.cpu_ns() for t in trials if t.kind == "switch_interval"}

    def so_far(self) -> dict[Trial, float]:
        elapsed_ns = time.perf_counter_ns() - self._began_ns
        return {t: max(t.cpu_ns() - ns, 0) / elapsed_ns for t, ns in self._cpu_ns.items()}


def _surveyed_steps(attempt: int) -> int:
    return 10 << min(2 * attempt, 6)
