"""Tells a spool's threads apart and gathers what is known of each."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Final, TypeVar

import numpy as np
from msgspec import structs

from gilmon.activities import Blocked
from gilmon.blame.stacks import Stacks
from gilmon.intervals import FOREVER, distinct
from gilmon.model import B, EventLoop, Ints, S, Spans, Thread, Work
from gilmon.sites import Frame, Site, stage_frame
from gilmon.spool import notes
from gilmon.spool.layout import AWAITED_HOLDING, Mark
from gilmon.spool.reader import Marks, Samples, Spool

_LISTENING_SHARE = 0.1
_LINES_KEPT = 20
_STACKS_KEPT = 2
_MANNERS: Final = "holding", "running", "asleep"
_READINGS_KEPT = 64
_N = TypeVar("_N", notes.Thread, notes.Exit, notes.Scheduler)


class Threads:
    """The kernel reuses ids, so a thread is known by its id and by when Python announced it."""

    def __init__(self, spool: Spool, tids: Ints, start: int, end: int) -> None:
        self._clock = spool.clock
        self._start = start
        self._end = end
        # From outside, a Python thread may be gone before its name is read.
        self._unnamed = "thread" if spool.identity.is_sampled else "native thread"
        self.threads: list[Thread] = []
        self._is_new: list[bool] = []
        self._ended: list[bool] = []
        self._lives: dict[int, tuple[int, list[int]]] = {}
        names = _by_tid(spool.notes.of(notes.Thread))
        exits = _by_tid(spool.notes.of(notes.Exit))
        readings = _by_tid(spool.notes.of(notes.Scheduler))
        starters = {*names, spool.identity.pid}
        self._inherited_names = {note.name for tid in starters for note in readings[tid]}
        for tid in distinct(tids).tolist():
            reuses = [note.ticks for note in names[tid][1:] if note.new]
            self._lives[tid] = len(self.threads), [self._clock.time(ticks) for ticks in reuses]
            for since, until in zip([0, *reuses], [*reuses, FOREVER * 2], strict=True):
                named = [note for note in names[tid] if since <= note.ticks < until]
                read = [note for note in readings[tid] if since <= note.ticks < until]
                self._is_new.append(bool(named and named[0].new))
                self._ended.append(until in reuses or any(n.ticks >= since for n in exits[tid]))
                self.threads.append(self._describe(tid, named, read, self._is_new[-1]))

    def _describe(
        self, tid: int, names: list[notes.Thread], readings: list[notes.Scheduler], is_new: bool
    ) -> Thread:
        kernel_name = readings[-1].name if readings else ""
        # A thread that nobody has named has the name of the one that started it.
        is_named = kernel_name and kernel_name not in self._inherited_names
        name = names[-1].name if names else kernel_name if is_named else f"{self._unnamed} {tid}"
        thread = Thread(tid, name, self._start, self._end, kernel_name)
        if readings:
            times = self._clock.times([reading.ticks for reading in readings])
            before = int(np.searchsorted(times, self._start, "right"))
            last = readings[min(int(np.searchsorted(times, self._end)), len(readings) - 1)]
            thread.cpu_ns = last.cpu_ns
            thread.run_queue_ns = last.run_queue_ns
            usage = np.array([(0, note.cpu_ns, note.run_queue_ns) for note in readings], np.int64)
            if before or not is_new:
                first = readings[max(before - 1, 0)]
                thread.cpu_ns = max(thread.cpu_ns - first.cpu_ns, 0)
                thread.run_queue_ns = max(thread.run_queue_ns - first.run_queue_ns, 0)
                usage -= usage[max(before - 1, 0)]
            usage[:, 0] = times - self._start
            usage = usage[(times > self._start) & (times < self._end)].clip(0)
            thread.usage = tuple(map(tuple, usage[:: len(usage) // _READINGS_KEPT + 1].tolist()))
        return thread

    def index(self, tids: Ints, times: Ints) -> Ints:
        """Returns the index of the thread that had each id at each time, or -1 if none did."""
        known = np.array([*self._lives, FOREVER])
        position = np.searchsorted(known, tids)
        first = np.array([*(index for index, _ in self._lives.values()), -1])
        result = np.where(known[position] == tids, first[position], -1)
        for tid, (_, reuses) in self._lives.items():
            if reuses:
                result[tids == tid] += np.searchsorted(reuses, times[tids == tid], "right")
        return result

    def indexed(self, spans: S) -> S:
        """Returns the spans with their thread ids replaced by indexes into `threads`."""
        spans = replace(spans, thread=self.index(spans.thread, spans.end))
        return spans[spans.thread >= 0]

    def with_wakers(self, blocks: B) -> B:
        """Does what `indexed` does, and also replaces the wakers that are threads by indexes."""
        wakers = self.index(blocks.waker, blocks.end)
        waker = np.where(blocks.kind == Blocked.WORKER, blocks.waker, wakers)
        return self.indexed(replace(blocks, waker=waker)).by_start()

    def note_sightings(self, counts: Counter[tuple[int, int]], stacks: Stacks) -> None:
        """Notes where each thread was seen holding the GIL. `counts` is by thread id and stack."""
        lines: dict[int, Counter[Frame]] = defaultdict(Counter)
        for (tid, stack), count in counts.items():
            if tid in self._lives and (frame := stage_frame(stacks.python(stack))):
                lines[self._lives[tid][0]][frame] += count
        for index, seen in lines.items():
            self.threads[index].seen_holding = tuple(seen.most_common(_LINES_KEPT))

    def note_awaited(self, counts: Counter[tuple[int, int, int]], stacks: Stacks) -> None:
        """`counts` is by thread id, stack and kind of sample."""
        lines: dict[int, dict[object, Work]] = defaultdict(dict)
        for (tid, stack, kind), count in counts.most_common():
            work = Work(stacks.python(stack), _MANNERS[kind - AWAITED_HOLDING], 0)
            work = lines[tid].setdefault(key := (Site(work.stack).line, kind), work)
            lines[tid][key] = structs.replace(work, seen=work.seen + count)
        for tid in lines.keys() & self._lives.keys():
            ranked = sorted(lines[tid].values(), key=lambda work: -work.seen)
            rest = Work((), "running", sum(work.seen for work in ranked[_STACKS_KEPT:]))
            self.threads[self._lives[tid][0]].work = (*ranked[:_STACKS_KEPT], rest)

    def note_collections(self, counts: Counter[tuple[int, ...]], stacks: Stacks) -> None:
        """Notes each thread's main finalizer, or else the line that causes most collecting.

        `counts` has the samples taken in collections, by thread id, stack and whether the thread
        was in a finalizer.
        """
        frames: dict[int, tuple[Counter[Frame], Counter[Frame]]] = {}
        for (tid, stack, is_finalizing), count in counts.items():
            if tid in self._lives and (frame := Site(stacks.python(stack)).frame):
                frames.setdefault(tid, (Counter(), Counter()))[bool(is_finalizing)][frame] += count
        for tid, (triggers, finalizers) in frames.items():
            thread = self.threads[self._lives[tid][0]]
            if finalizers.total() > triggers.total():
                thread.finalizer = finalizers.most_common(1)[0][0]
            elif 2 * (usual := triggers.most_common(1)[0])[1] > triggers.total():
                thread.collects_at = usual[0]

    def note_listeners(self, counts: Counter[tuple[int, bool]]) -> None:
        """Notes which threads often wait for input.

        `counts` has the samples by thread id and by whether the thread was waiting for input.
        """
        for tid in {tid for tid, _ in counts} & self._lives.keys():
            share = counts[tid, True] / (counts[tid, True] + counts[tid, False])
            self.threads[self._lives[tid][0]].listens = share >= _LISTENING_SHARE

    def note_loops(self, loops: list[notes.Loop]) -> None:
        for note in {(note.tid, note.began): note for note in loops}.values():
            start, end, listened = self._clock.times(
                [note.began, note.ticks, note.listened]
            ).tolist()
            start, end = max(start, self._start), min(end, self._end)
            index = self.index(np.array([note.tid]), np.array([end]))[0]
            if index >= 0 and start < end:
                loop = EventLoop(start, end, note.turns, listened if note.listened else None)
                self.threads[index].loop = loop

    def fit_lives(self, activity: Spans) -> None:
        """A thread that began or ended in the recording lived from its first event to its last."""
        first = np.full(len(self.threads), self._end)
        last = np.full(len(self.threads), self._start)
        np.minimum.at(first, activity.thread, activity.start)
        np.maximum.at(last, activity.thread, activity.end)
        for index, thread in enumerate(self.threads):
            if self._is_new[index]:
                thread.start = int(first[index])
            if self._ended[index]:
                thread.end = max(int(last[index]), thread.start)


def _by_tid(items: Iterable[_N]) -> dict[int, list[_N]]:
    result = defaultdict(list)
    for item in items:
        result[item.tid].append(item)
    return result


def announcements(spool: Spool, start: int, end: int) -> Spans:
    """Returns the instants at which threads were named, or found to have ended.

    With no GIL, a thread may leave no other sign that it existed.
    """
    named = spool.notes.of(notes.Thread)
    exits = spool.notes.of(notes.Exit)
    both: list[notes.Thread | notes.Exit] = [*named, *exits]
    tids = np.array([n.tid for n in both])
    times = spool.clock.times([n.ticks for n in both])
    is_exit = np.arange(len(both)) >= len(named)
    has_lived = np.isin(tids, tids[~is_exit & (times <= end)])
    has_lived &= ~np.isin(tids, tids[is_exit & (times < start)])
    times = np.clip(times, start, end)
    return Spans.of(tids, times, times)[has_lived]


def imports_end(samples: Samples, stacks: Stacks) -> int:
    """Returns the time up to which these samples found a thread mostly importing."""
    votes = [1 if Site(stacks.python(stack)).is_import else -1 for stack in samples.stack.tolist()]
    return int(np.append(0, samples.time)[np.cumsum([0, *votes]).argmax()])


def scheduler_readings(spool: Spool, tids: set[int]) -> Marks:
    notes_of_them = [note for note in spool.notes.of(notes.Scheduler) if note.tid in tids]
    when = spool.clock.times([note.ticks for note in notes_of_them])
    whose = [note.tid for note in notes_of_them]
    return Marks.join(
        [
            Marks.of(when, whose, Mark.CPU_TIME, [note.cpu_ns for note in notes_of_them]),
            Marks.of(when, whose, Mark.RUN_QUEUE, [note.run_queue_ns for note in notes_of_them]),
        ]
    )


def parse_cpu_list(text: str) -> list[int]:
    """Turns the kernel's "0-2,5" into [0, 1, 2, 5]."""
    cpus: list[int] = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        if (first + last).isdecimal() and first and len(first) < 6 and len(last) < 6:
            cpus.extend(range(int(first), int(last or first) + 1))
    return cpus
