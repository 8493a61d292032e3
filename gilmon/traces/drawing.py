"""Lays a process out as slices, arrows and counts on rows, for either format to write."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from gilmon.activities import Activity, Blocked
from gilmon.intervals import (
    Coverage,
    EndToEnd,
    containing,
    following,
    group,
    hold_of,
    longest,
    max_by,
    run_starts,
    sum_by,
    union,
)
from gilmon.model import (
    GRID_NS,
    NOBODY,
    Blocks,
    FoldedBlame,
    FoldedBlocks,
    FoldedWaits,
    Ints,
    Process,
    Spans,
)
from gilmon.sites import Site
from gilmon.traces import events
from gilmon.traces.schema import FOLDED_BLAME_COLUMNS, FOLDED_WAIT_COLUMNS, StoredProcess

# Past these, only the longest get an arrow, a place in the count of waiters, or a written stack.
ARROW_BUDGET = 50_000
STACK_BUDGET = 50_000
WAKE_BUDGET = 10_000
_FRAMES_SHOWN = 12
_BATCH = 10_000

# Partly overlapping slices on one tid are dropped, so each kind has a row of its own.
_GIL_ROW, _REUSED_TID_STEP = events.FIRST_ROW, 10_000_000
_CALL_ROW, _GC_ROW, _STEP_ROW, _ACTIVITY_ROW, _MUTED_ROW, _FOLDED_ROW = (
    n * 100_000_000 for n in range(15, 21)
)
_BLOCKED_ROW, _FOLDED_BLOCKS_ROW, _ASLEEP_ROW = (n * 10_000_000 for n in range(210, 213))
_PAUSE_ROW, _PAUSING_ROW = (n * 10_000_000 for n in range(151, 153))
_ACTIVITY_NAMES = {
    Activity.OWN_WORK: "profiler's own work",
    Activity.DATA: "next batch",
    Activity.BACKWARD: "backward",
    Activity.COLLECTIVE: "waiting for a collective",
    Activity.BARRIER: "barrier",
    Activity.PINNING: "pinning a batch",
}
Args = dict[str, Any]


@dataclass
class Slices:
    pid: int
    category: str
    spans: Spans  # With rows for threads.
    names: list[str]
    args: list[Args]


@dataclass
class Arrows:
    pid: int
    category: str
    name: str
    ids: list[int]
    from_row: Ints
    leaves: Ints
    to_row: Ints
    arrives: Ints


@dataclass
class WaiterCounts:
    pid: int
    times: Ints
    counts: Ints


@dataclass
class Metadata:
    pid: events.Pid
    row: int | str
    name: str
    args: Args
    time: int | None = None


Drawn = Slices | Arrows | WaiterCounts | Metadata
# The names and arguments of some rows of a table.
_Describe = Callable[[slice], tuple[list[str], list[Args]]]


def culprit(site: Site) -> str:
    collecting = "gc" if site.pause else f"gc, generation {site.generation}"
    doing = collecting if site.cause == "gc" else site.native_call
    place = site.frame.place if site.frame else ""
    return f"{place} ({doing})" if place and doing else place or doing or "unknown"


def _details(site: Site) -> Args:
    frames = list(site.stack[:_FRAMES_SHOWN])
    if site.frame is not None and site.frame not in frames:
        frames.append(site.frame)
    details = {
        "culprit": culprit(site),
        "role": site.pause,
        "cause": site.cause,
        "syscall": site.syscall,
        "stack": " < ".join(f"{frame.function} ({frame.place})" for frame in frames),
        "native": " < ".join(frame.function for frame in site.native[-_FRAMES_SHOWN:]),
    }
    return {key: value for key, value in details.items() if value}


def _listed(owner: Ints, count: int, *columns: Ints) -> list[str]:
    """For each of `count` owners the numbers of its rows, as one text. `owner` is in order."""
    numbers = np.stack(columns, axis=1).ravel().tolist()
    bounds = (np.searchsorted(owner, np.arange(count + 1)) * len(columns)).tolist()
    lists = [numbers[first:last] for first, last in itertools.pairwise(bounds)]
    # msgspec writes numbers far faster than Python does.
    text = msgspec.json.encode(lists).decode()[2:-2].replace(",", " ")
    return text.split("] [") if count else []


def _main_sites(owner: Ints, site: Ints, weight: Ints, count: int) -> Ints:
    """The site with the most weight for each of `count` owners."""
    first, same = group(owner, site)
    ranked = first[np.lexsort((-sum_by(same, weight, len(first)), owner[first]))]
    ranked, result = ranked[run_starts(owner[ranked])], np.zeros(count, np.int64)
    result[owner[ranked]] = site[ranked]
    return result


class Drawing:
    def __init__(self, process: Process, pid: int, flow_ids: Iterator[int]) -> None:
        self._process, self._pid, self._flow_ids = process, pid, flow_ids
        self._tids = np.array([thread.tid for thread in process.threads], np.int64)
        lives: Counter[int] = Counter()
        self._rows = _GIL_ROW + self._tids
        for index, thread in enumerate(process.threads):
            self._rows[index] += _REUSED_TID_STEP * (lives[thread.tid] % 50)
            lives[thread.tid] += 1

    def __iter__(self) -> Iterator[Drawn]:
        process = self._process
        version = events.FORMAT_VERSION if len(process.folded_waits) else 1
        stored = msgspec.to_builtins(StoredProcess.of(process, self._rows.tolist(), version))
        yield Metadata(self._pid, 0, events.PROCESS_EVENT, stored, process.start)
        yield from self._row_names(np.arange(len(self._rows)), self._rows, "GIL")
        yield from self._stretches()
        yield from self._holds()
        yield from self._waits()
        waits = process.waits[longest(process.waits, ARROW_BUDGET)]
        yield self._arrows(waits)
        waiters = Coverage(waits)
        yield WaiterCounts(self._pid, np.maximum(waiters.times, process.start), waiters.level)
        yield from self._blocks()
        yield self._wakes()
        yield from self._marked()

    def _row_names(self, threads: Ints, rows: Ints, title: str) -> Iterator[Metadata]:
        for index in threads.tolist():
            thread, row, time = self._process.threads[index], int(rows[index]), self._process.start
            # Perfetto before v53 ignores the sort index, so the name has to say whose row it is.
            yield Metadata(self._pid, row, "thread_name", {"name": f"{thread.name} {title}"}, time)
            yield Metadata(self._pid, row, "thread_sort_index", {"sort_index": thread.tid}, time)

    def _slices(
        self, category: str, spans: Spans, rows: Ints, describe: _Describe
    ) -> Iterator[Slices]:
        for first in range(0, len(spans), _BATCH):
            some = slice(first, first + _BATCH)
            placed = Spans(rows[spans.thread[some]], spans.start[some], spans.end[some])
            yield Slices(self._pid, category, placed, *describe(some))

    def _on_own_rows(
        self, category: str, spans: Spans, first_row: int, title: str, describe: _Describe
    ) -> Iterator[Drawn]:
        rows = first_row + self._tids
        yield from self._row_names(np.flatnonzero(np.bincount(spans.thread)), rows, title)
        yield from self._slices(category, spans, rows, describe)

    def _args(self, spans: Spans, some: slice, **columns: Ints) -> list[Args]:
        args = [{"tid": tid} for tid in self._tids[spans.thread[some]].tolist()]
        for key, column in columns.items():
            for one, value in zip(args, column[some].tolist(), strict=True):
                one[key] = value
        return args

    def _holds(self) -> Iterator[Slices]:
        process, holds = self._process, self._process.holds
        hold = hold_of(holds, process.blame)
        blame, hold = process.blame[np.argsort(hold, kind="stable")], np.sort(hold)
        contended = np.flatnonzero(np.bincount(hold))
        is_detailed = np.zeros(len(holds), bool)
        is_detailed[contended[longest(holds[contended], STACK_BUDGET)]] = True
        # The name goes to the site with the most time in the hold.
        main_sites = _main_sites(hold, blame.site, blame.duration, len(holds))
        details = {s: _details(process.sites[s]) for s in set(main_sites[contended].tolist())}
        titles = {site: f"{events.HELD}: {known['culprit']}" for site, known in details.items()}
        numbers = blame.start - holds.start[hold], blame.duration, blame.held, blame.site

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            own, args = holds[some], self._args(holds, some)
            names = [events.HELD] * len(own)
            folded = np.flatnonzero(own.count != 1)
            for row, count, held in _tuples(folded, own.count[folded], own.held[folded]):
                names[row] = f"{events.HELD} (folded)"
                args[row].update(holds=count, held_ns=held)
            pieces = slice(*np.searchsorted(hold, [some.start, some.stop]))
            rows, owner = np.unique(hold[pieces], return_inverse=True)
            texts = _listed(owner, len(rows), *(column[pieces] for column in numbers))
            chosen = _tuples(rows - some.start, main_sites[rows], is_detailed[rows])
            for (row, site, detailed), text in zip(chosen, texts, strict=True):
                if detailed:
                    args[row].update(details[site])
                names[row], args[row]["blame"] = titles[site], text
            return names, args

        return self._slices(events.GIL, holds, self._rows, describe)

    def _waits(self) -> Iterator[Slices]:
        waits = self._process.waits
        frames = {site: self._process.sites[site].frame for site in set(waits.site.tolist())}
        places = {site: {"at": f.place, "label": site} if f else {} for site, f in frames.items()}

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            rows = _tuples(self._tids[waits.thread[some]], waits.site[some])
            args = [{"tid": tid, **places[site]} for tid, site in rows]
            return [events.WAIT] * len(args), args

        return self._slices(events.GIL, waits, self._rows, describe)

    def _stretches(self) -> Iterator[Drawn]:
        process = self._process
        waits, blame = process.folded_waits, process.folded_blame
        is_pause = np.array([site.pause is not None for site in process.sites])[waits.site]
        first, stretch = group(
            *(np.append(vars(waits)[c], vars(blame)[c]) for c in ("start", "thread"))
        )
        of_pause = (first < len(waits)) & np.append(is_pause, False)[np.minimum(first, len(waits))]
        in_pause = of_pause[stretch[len(waits) :]]
        yield from self._folded_waits(waits[~is_pause], blame[~in_pause], are_pauses=False)
        yield from self._folded_waits(waits[is_pause], blame[in_pause], are_pauses=True)
        yield from self._pausing(blame[in_pause])

    def _pausing(self, blame: FoldedBlame) -> Iterator[Drawn]:
        """On each thread's own row, the times in which it kept any other paused."""
        layout = EndToEnd(causes := Spans(blame.holder, blame.start, blame.end), len(self._tids))
        moved = layout.moved(causes)
        joined = union(moved)
        owner = containing(joined, moved.start)
        thread = max_by(owner, blame.holder, len(joined))
        spans = layout.moved_back(Spans(thread, joined.start, joined.end))
        sites = _main_sites(owner, blame.site, blame.caused, len(joined))
        order = np.argsort(spans.start, kind="stable")
        spans, sites = spans[order], sites[order]
        details = {site: _details(self._process.sites[site]) for site in set(sites.tolist())}

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            known = [details[site] for site in sites[some].tolist()]
            args = [own | more for own, more in zip(self._args(spans, some), known, strict=True)]
            return [
                f"{one.get('role', 'requester').title()}: {one['culprit']}" for one in known
            ], args

        return self._on_own_rows(events.PAUSING, spans, _PAUSING_ROW, "pausing", describe)

    def _folded_waits(
        self, waits: FoldedWaits, blame: FoldedBlame, are_pauses: bool
    ) -> Iterator[Drawn]:
        """A slice for each stretch, named after the site that caused the most of its waiting."""
        both = Spans.join([waits, blame])
        first, stretch = group(both.start, both.thread)
        stretches, of_waits, of_blame = both[first], stretch[: len(waits)], stretch[len(waits) :]
        count = len(stretches)
        main_sites = _main_sites(of_blame, blame.site, blame.caused, count)
        culprits = {site: culprit(self._process.sites[site]) for site in set(main_sites.tolist())}
        figures = {"waits": waits.count, "waited_ns": waits.waited}
        names = [f"Folded waits: {culprits[site]}" for site in main_sites.tolist()]
        if are_pauses:
            spins = np.array([site.pause == "spinning" for site in self._process.sites])
            figures["spinning_ns"] = waits.waited * spins[waits.site]
            holders = _main_sites(of_blame, blame.holder + 1, blame.caused, count) - 1
            names = [
                self._pause_name(holder, site, culprits[site])
                for holder, site in _tuples(holders, main_sites)
            ]
        totals = {key: sum_by(of_waits, c, count).astype(np.int64) for key, c in figures.items()}

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            args = self._args(stretches, some, **totals)
            for key, table, owner, columns in (
                ("sites", waits, of_waits, FOLDED_WAIT_COLUMNS),
                ("blame", blame, of_blame, FOLDED_BLAME_COLUMNS),
            ):
                rows = np.flatnonzero((owner >= some.start) & (owner < some.stop))
                rows = rows[np.argsort(owner[rows], kind="stable")]
                numbers = (vars(table)[name][rows] for name in columns)
                for one, text in zip(
                    args, _listed(owner[rows] - some.start, len(args), *numbers), strict=True
                ):
                    one[key] = text
            return names[some], args

        if are_pauses:
            return self._on_own_rows(events.PAUSE, stretches, _PAUSE_ROW, "paused", describe)
        return self._on_own_rows(events.FOLDED, stretches, _FOLDED_ROW, "folded", describe)

    def _pause_name(self, holder: int, site: int, place: str) -> str:
        if holder == NOBODY:
            return "Paused"
        role = self._process.sites[site].pause
        return f"Paused by {self._process.threads[holder].name} ({role}): {place}"

    def _arrows(self, waits: Spans) -> Arrows:
        """From the hold that kept a waiter longest to the waiter's next hold.

        Perfetto would reverse an arrow that ended in the wait, which starts earlier.
        """
        holds, blame = self._process.holds, self._process.blame
        first = np.searchsorted(blame.start, waits.start - GRID_NS)
        first -= (first > 0) & (np.append(blame.end, 0)[first - 1] > waits.start)
        last = np.searchsorted(blame.start, waits.end)
        woken = Spans(waits.thread, waits.end + GRID_NS, waits.end + GRID_NS)
        usable = (last > first) & (hold_of(holds, woken) >= 0)
        woken, since, duration = woken[usable], waits.start[usable], blame.duration
        ranges = _tuples(first[usable], last[usable])
        causes = blame[np.array([a + duration[a:b].argmax() for a, b in ranges], np.int64)]
        middle = (np.maximum(causes.start, since) + np.minimum(causes.end, woken.start)) // 2
        # Just inside the hold, where rounding cannot put it in the wait before.
        arrival = woken.start + GRID_NS // 2
        ids = [next(self._flow_ids) for _ in range(len(woken))]
        return Arrows(
            self._pid,
            events.HANDOFF,
            "GIL",
            ids,
            self._rows[causes.thread],
            middle,
            self._rows[woken.thread],
            arrival,
        )

    def _blocks(self) -> Iterator[Drawn]:
        folded = self._process.folded_blocks
        for blocks, row, title in (
            (self._process.blocks, _BLOCKED_ROW, "blocked"),
            (folded[folded.kind != Blocked.ASLEEP], _FOLDED_BLOCKS_ROW, "folded-blocks"),
            (folded[folded.kind == Blocked.ASLEEP], _ASLEEP_ROW, "asleep"),
        ):
            describe = functools.partial(self._describe_blocks, blocks)
            yield from self._on_own_rows(events.BLOCKED, blocks, row, title, describe)

    def _describe_blocks(self, blocks: Blocks, some: slice) -> tuple[list[str], list[Args]]:
        columns = {"label": blocks.site, "kind": blocks.kind, "lag_ns": blocks.lag}
        if isinstance(blocks, FoldedBlocks):
            columns |= {"blocks": blocks.count, "blocked_ns": blocks.blocked}
        names, args = [], self._args(blocks, some, **columns)
        for one, waker in zip(args, blocks.waker[some].tolist(), strict=True):
            name = "Asleep" if one["kind"] == Blocked.ASLEEP else "Blocked"
            if frame := self._process.sites[one["label"]].frame:
                one["at"] = frame.place
                name += f" at {frame.place}"
            if waker != NOBODY:
                is_worker, threads = one["kind"] == Blocked.WORKER, self._process.threads
                one["waker"] = waker
                one["woken_by"] = f"worker {waker}" if is_worker else threads[waker].name
                name += f" for {one['woken_by']}" + " (inferred)" * (
                    one["kind"] == Blocked.CALLBACK
                )
            names.append(name)
        return names, args

    def _wakes(self) -> Arrows:
        """From the hold in which a thread released a lock to the woken thread's next slice."""
        holds, blocks = self._process.holds, self._process.blocks
        blocks = blocks[(blocks.kind == Blocked.LOCK) & (blocks.waker != NOBODY)]
        blocks = blocks[longest(blocks, WAKE_BUDGET)]
        posts, slices = blocks.end - blocks.lag, Spans.join([holds, self._process.waits])
        resumed = following(slices, blocks.thread, blocks.end)
        usable = (resumed >= 0) & (hold_of(holds, Spans(blocks.waker, posts, posts)) >= 0)
        blocks, arrival = blocks[usable], slices.start[resumed[usable]] + GRID_NS // 2
        ids = [next(self._flow_ids) for _ in range(len(blocks))]
        from_row, to_row = self._rows[blocks.waker], self._rows[blocks.thread]
        return Arrows(self._pid, events.WAKE, "wake", ids, from_row, posts[usable], to_row, arrival)

    def _marked(self) -> Iterator[Drawn]:
        process = self._process

        def draw(
            category: str,
            spans: Spans,
            row: int,
            title: str,
            keys: Ints,
            name: Callable[[int], str],
            **columns: Ints,
        ) -> Iterator[Drawn]:
            def describe(some: slice) -> tuple[list[str], list[Args]]:
                return list(map(name, keys[some].tolist())), self._args(spans, some, **columns)

            return self._on_own_rows(category, spans, row, title, describe)

        for category, row, title, names in (
            (
                events.GC,
                _GC_ROW,
                "GC",
                {n: f"GC, generation {n}" for n in range(Activity.GC_2 + 1)},
            ),
            (
                events.ACTIVITY,
                _ACTIVITY_ROW,
                "phases",
                {int(k): n for k, n in _ACTIVITY_NAMES.items()},
            ),
            (
                events.ACTIVITY,
                _MUTED_ROW,
                "profiler",
                {int(Activity.MUTED): "torch.profiler muted"},
            ),
        ):
            spans = process.activities.of_kind(*names)
            yield from draw(
                category, spans, row, title, spans.kind, names.__getitem__, label=spans.kind
            )
        steps, calls = process.steps, process.calls
        figures = {"label": steps.number, "run_queue_ns": steps.run_queue, "cpu_ns": steps.cpu}
        yield from draw(
            events.STEP, steps, _STEP_ROW, "steps", steps.number, "step {}".format, **figures
        )
        yield from draw(
            events.CALL, calls, _CALL_ROW, "calls", calls.name, process.call_names.__getitem__
        )


def _tuples(*columns: Any) -> Iterator[tuple[int, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)
