"""Draws a process's GIL as Chrome trace events."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gilmon.activities import Activity
from gilmon.intervals import Coverage, group, hold_of, run_starts, sum_by
from gilmon.model import GRID_NS, Ints, Mask, Process, Site, Spans
from gilmon.traces import events
from gilmon.traces.schema import StoredProcess

# Past these, only the longest get an arrow, a place in the count of waiters, or a written stack.
ARROW_BUDGET = 50_000
STACK_BUDGET = 50_000
_FRAMES_SHOWN = 12
_BATCH = 20_000

# Partly overlapping slices on one tid are dropped, so each kind has a row of its own.
_GIL_ROW, _REUSED_TID_STEP = events.FIRST_ROW, 10_000_000
_CALL_ROW, _GC_ROW, _STEP_ROW, _ACTIVITY_ROW, _MUTED_ROW = (n * 100_000_000 for n in range(15, 20))
_ACTIVITY_NAMES = {
    Activity.OWN_WORK: "profiler's own work",
    Activity.DATA: "next batch",
    Activity.BACKWARD: "backward",
    Activity.COLLECTIVE: "waiting for a collective",
    Activity.BARRIER: "barrier",
}


def _json(value: Any) -> str:
    return events.encode(value).decode()


def culprit(site: Site) -> str:
    doing = f"gc, generation {site.generation}" if site.cause == "gc" else site.native_call
    place = site.frame.place if site.frame else ""
    return f"{place} ({doing})" if place and doing else place or doing or "unknown"


def _stack_text(site: Site) -> str:
    frames = list(site.stack[:_FRAMES_SHOWN])
    if site.frame is not None and site.frame not in frames:
        frames.append(site.frame)
    return " < ".join(f"{frame.function} ({frame.place})" for frame in frames)


def _longest(spans: Spans, budget: int) -> Mask:
    chosen = np.zeros(len(spans), bool)
    chosen[np.argsort(-spans.duration, kind="stable")[:budget]] = True
    return chosen


class GilEvents:
    def __init__(self, process: Process, pid: int, base_ns: int, flow_ids: Iterator[int]) -> None:
        """`base_ns` is the time that `ts` counts from."""
        self._process, self._pid, self._base, self._flow_ids = process, pid, base_ns, flow_ids
        # Far from the base, a double resolves only whole microseconds reliably.
        self._coarse = abs(process.end - base_ns) >= 2**43 * 1000
        self._tids = [thread.tid for thread in process.threads]
        lives: Counter[int] = Counter()
        self._rows = []
        for tid in self._tids:
            self._rows.append(_GIL_ROW + tid + _REUSED_TID_STEP * (lives[tid] % 50))
            lives[tid] += 1
        self._extra_rows: dict[int, tuple[int, str]] = {}
        self._blamed_hold = hold_of(process.holds, process.blame)
        self._contended = np.zeros(len(process.holds), bool)
        self._contended[self._blamed_hold] = True

    def batches(self) -> Iterator[bytes]:
        lines = itertools.chain(
            self._metadata(),
            self._plain_holds(),
            self._contended_holds(),
            self._waits(),
            self._arrows(),
            self._waiter_counts(),
            self._activities(),
            self._steps(),
            self._calls(),
            self._extra_row_names(),
        )
        while batch := list(itertools.islice(lines, _BATCH)):
            yield ",\n".join(batch).encode()

    def _relative(self, times: Ints) -> Ints:
        return (times - self._base) // 1000 * 1000 if self._coarse else times - self._base

    def _stamps(self, nanoseconds: Ints) -> Iterator[str]:
        """Microseconds as JSON numbers, which msgspec writes far faster than Python does."""
        for first in range(0, len(nanoseconds), _BATCH):
            part = nanoseconds[first : first + _BATCH]
            yield from _json((part // 1000 if self._coarse else part / 1000).tolist())[1:-1].split(
                ","
            )

    def _times(self, spans: Spans) -> Iterator[tuple[int, str, str]]:
        """Each span's thread, and the JSON that follows `"ts":` and `"dur":`."""
        start, end = self._relative(spans.start), self._relative(spans.end)
        durations = self._stamps(end - start)
        if self._coarse:
            rests = ((times - self._base) % 1000 for times in (spans.start, spans.end))
            durations = map('{},"rest_ns":[{},{}]'.format, durations, *(r.tolist() for r in rests))
        return zip(spans.thread.tolist(), self._stamps(start), durations, strict=True)

    def _opening(self, category: str, row: int) -> str:
        return f'{{"ph":"X","cat":"{category}","pid":{self._pid},"tid":{row},"ts":'

    def _plain_holds(self) -> Iterator[str]:
        holds = self._process.holds[~self._contended]
        openings = [self._opening(events.GIL, row) for row in self._rows]
        closings = [f',"name":"{events.HELD}","args":{{"tid":{tid}}}}}' for tid in self._tids]
        for thread, ts, dur in self._times(holds[holds.label == 1]):
            yield f'{openings[thread]}{ts},"dur":{dur}{closings[thread]}'
        folded = holds[holds.label != 1]
        rows = zip(self._times(folded), folded.label.tolist(), folded.value.tolist(), strict=True)
        for (thread, ts, dur), count, held in rows:
            yield (
                f'{openings[thread]}{ts},"dur":{dur},"name":"{events.HELD} (folded)",'
                f'"args":{{"tid":{self._tids[thread]},"holds":{count},"held_ns":{held}}}}}'
            )

    def _contended_holds(self) -> Iterator[str]:
        process = self._process
        order = np.argsort(self._blamed_hold, kind="stable")
        holds, blame = process.holds[self._contended], process.blame[order]
        rows = self._blamed_hold[order]
        numbers = np.stack(
            (blame.start - process.holds.start[rows], blame.duration, blame.value, blame.label),
            axis=1,
        )
        firsts = np.flatnonzero(run_starts(rows)).tolist()
        # The name goes to the site with the most time in the hold.
        first, same = group(rows, blame.label)
        ranked = first[np.lexsort((-sum_by(same, blame.duration, len(first)), rows[first]))]
        main_sites = blame.label[ranked[run_starts(rows[ranked])]]
        openings = [self._opening(events.GIL, row) for row in self._rows]
        words = {
            site: self._describe(process.sites[site]) for site in np.unique(main_sites).tolist()
        }
        for (thread, ts, dur), count, held, site, detailed, begin, end in zip(
            self._times(holds),
            holds.label.tolist(),
            holds.value.tolist(),
            main_sites.tolist(),
            _longest(holds, STACK_BUDGET).tolist(),
            firsts,
            [*firsts[1:], len(rows)],
            strict=False,
        ):
            name, details = words[site]
            folded = f',"holds":{count},"held_ns":{held}' if count != 1 else ""
            pieces = " ".join(map(str, numbers[begin:end].ravel().tolist()))
            yield (
                f'{openings[thread]}{ts},"dur":{dur},"name":{name},"args":{{"tid":'
                f'{self._tids[thread]}{folded}{details if detailed else ""},"blame":"{pieces}"}}}}'
            )

    @staticmethod
    def _describe(site: Site) -> tuple[str, str]:
        details = {
            "culprit": culprit(site),
            "cause": site.cause,
            "syscall": site.syscall,
            "stack": _stack_text(site),
            "native": " < ".join(frame.function for frame in site.native[-_FRAMES_SHOWN:]),
        }
        listed = _json({key: value for key, value in details.items() if value})
        return _json(f"{events.HELD}: {culprit(site)}"), f",{listed[1:-1]}"

    def _waits(self) -> Iterator[str]:
        waits = self._process.waits
        openings = [self._opening(events.GIL, row) for row in self._rows]
        details = {}
        for label in np.unique(waits.label).tolist():
            frame = self._process.sites[label].frame
            details[label] = f',"at":{_json(frame.place)},"label":{label}' if frame else ""
        for (thread, ts, dur), label in zip(self._times(waits), waits.label.tolist(), strict=True):
            yield (
                f'{openings[thread]}{ts},"dur":{dur},"name":"{events.WAIT}",'
                f'"args":{{"tid":{self._tids[thread]}{details[label]}}}}}'
            )

    def _arrows(self) -> Iterator[str]:
        """From the hold that kept a waiter longest to the waiter's next hold.

        Perfetto would reverse an arrow that ended in the wait, which starts earlier.
        """
        holds, blame, waits = self._process.holds, self._process.blame, self._process.waits
        waits = waits[_longest(waits, ARROW_BUDGET)]
        first = np.searchsorted(blame.start, waits.start - GRID_NS)
        first -= (first > 0) & (np.append(blame.end, 0)[first - 1] > waits.start)
        last = np.searchsorted(blame.start, waits.end)
        woken = Spans.of(waits.thread, waits.end + GRID_NS, waits.end + GRID_NS)
        usable = (last > first) & (hold_of(holds, woken) >= 0)
        woken, since, duration = woken[usable], waits.start[usable], blame.duration
        ranges = zip(first[usable].tolist(), last[usable].tolist(), strict=True)
        causes = blame[np.array([a + duration[a:b].argmax() for a, b in ranges], np.int64)]
        middle = (np.maximum(causes.start, since) + np.minimum(causes.end, woken.start)) // 2
        # Just inside the hold, where rounding cannot put it in the wait before.
        arrival = woken.start + GRID_NS // 2
        for holder, waiter, leaves, arrives in zip(
            causes.thread.tolist(),
            woken.thread.tolist(),
            self._stamps(self._relative(middle)),
            self._stamps(self._relative(arrival)),
            strict=True,
        ):
            common = (
                f'"cat":"{events.HANDOFF}","name":"GIL","id":{next(self._flow_ids)},'
                f'"pid":{self._pid}'
            )
            yield f'{{"ph":"s",{common},"tid":{self._rows[holder]},"ts":{leaves}}}'
            yield f'{{"ph":"f","bp":"e",{common},"tid":{self._rows[waiter]},"ts":{arrives}}}'

    def _waiter_counts(self) -> Iterator[str]:
        waits = self._process.waits
        waiters = Coverage(waits[_longest(waits, ARROW_BUDGET)])
        times = self._relative(np.maximum(waiters.times, self._process.start))
        opening = (
            f'{{"ph":"C","cat":"{events.WAITERS}","name":"GIL","pid":{self._pid},"tid":0,"ts":'
        )
        for ts, count in zip(self._stamps(times), waiters.level.tolist(), strict=True):
            yield f'{opening}{ts},"args":{{"waiters":{count}}}}}'

    def _on_extra_rows(
        self, spans: Spans, category: str, first_row: int, title: str, endings: Iterable[str]
    ) -> Iterator[str]:
        """`endings` has each slice's name and the start of its arguments."""
        openings = {}
        for thread in np.unique(spans.thread).tolist():
            row = first_row + self._tids[thread]
            self._extra_rows[row] = thread, title
            openings[thread] = self._opening(category, row)
        for (thread, ts, dur), ending in zip(self._times(spans), endings, strict=False):
            yield (
                f'{openings[thread]}{ts},"dur":{dur},"name":{ending}"tid":{self._tids[thread]}}}}}'
            )

    def _activities(self) -> Iterator[str]:
        spans = self._process.activities
        collections, others = (
            spans[spans.label <= Activity.GC_2],
            spans.labelled(*_ACTIVITY_NAMES),
        )
        endings = (
            f'"GC, generation {n}","args":{{"label":{n},' for n in collections.label.tolist()
        )
        yield from self._on_extra_rows(collections, events.GC, _GC_ROW, "GC", endings)
        endings = (f'"{_ACTIVITY_NAMES[n]}","args":{{"label":{n},' for n in others.label.tolist())
        yield from self._on_extra_rows(others, events.ACTIVITY, _ACTIVITY_ROW, "phases", endings)
        muted = spans.labelled(Activity.MUTED)
        endings = (f'"torch.profiler muted","args":{{"label":{n},' for n in muted.label.tolist())
        yield from self._on_extra_rows(muted, events.ACTIVITY, _MUTED_ROW, "profiler", endings)

    def _steps(self) -> Iterator[str]:
        steps = self._process.steps
        endings = (
            f'"step {number}","args":{{"label":{number},"run_queue_ns":{queued},'
            for number, queued in zip(steps.label.tolist(), steps.value.tolist(), strict=True)
        )
        return self._on_extra_rows(steps, events.STEP, _STEP_ROW, "steps", endings)

    def _calls(self) -> Iterator[str]:
        names = [f'{_json(name)},"args":{{' for name in self._process.call_names]
        endings = (names[label] for label in self._process.calls.label.tolist())
        return self._on_extra_rows(self._process.calls, events.CALL, _CALL_ROW, "calls", endings)

    def _metadata_event(self, name: str, tid: int, args: object) -> str:
        ts = next(self._stamps(self._relative(np.array([self._process.start]))))
        if self._coarse:
            ts += f',"rest_ns":[{(self._process.start - self._base) % 1000},0]'
        return (
            f'{{"ph":"M","name":"{name}","pid":{self._pid},"tid":{tid},"ts":{ts},'
            f'"args":{_json(args)}}}'
        )

    def _row_name(self, row: int, index: int, title: str) -> Iterator[str]:
        thread = self._process.threads[index]
        # Perfetto before v53 ignores the sort index, so the name has to say whose row it is.
        name = f"{thread.name} {title}"
        yield self._metadata_event("thread_name", row, {"name": name})
        yield self._metadata_event("thread_sort_index", row, {"sort_index": thread.tid})

    def _metadata(self) -> Iterator[str]:
        stored = StoredProcess.of(
            self._process, self._rows, events.FORMAT_VERSION, self._process.start
        )
        yield self._metadata_event(events.PROCESS_EVENT, 0, stored)
        for index, row in enumerate(self._rows):
            yield from self._row_name(row, index, "GIL")

    def _extra_row_names(self) -> Iterator[str]:
        for row, (index, title) in self._extra_rows.items():
            yield from self._row_name(row, index, title)
