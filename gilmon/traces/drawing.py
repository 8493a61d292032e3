"""Lays a process out as slices, arrows and counts on rows, for either format to write."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from gilmon.activities import FIRST_GROUP, TRIALS, Activity, Blocked
from gilmon.intervals import (
    Coverage,
    following,
    group,
    hold_of,
    longest,
)
from gilmon.model import (
    GRID_NS,
    NOBODY,
    Blocks,
    FoldedBlocks,
    Ints,
    Process,
    Spans,
)
from gilmon.traces import events
from gilmon.traces.canvas import (
    ACTIVITY_ROW,
    ASLEEP_ROW,
    BLOCKED_ROW,
    CALL_ROW,
    DEVICE_BUSY_ROW,
    DEVICE_DRY_ROW,
    FOLDED_BLOCKS_ROW,
    FREEZE_ROW,
    GAP_ROW,
    GC_ROW,
    GIL_ROW,
    GROUP_ROW,
    MUTED_ROW,
    REUSED_TID_STEP,
    RUNNING_ROW,
    STEP_ROW,
    TRIAL_ROW,
    Args,
    Arrows,
    Canvas,
    Drawn,
    Metadata,
    Slices,
    WaiterCounts,
    details_of,
    main_sites_of,
    numbers_as_text,
    tuples,
)
from gilmon.traces.schema import FREEZE_COLUMNS, StoredProcess
from gilmon.traces.stretches import StretchDrawing

# Beyond these counts, only the longest spans get an arrow, a place in the count of waiters, or a
# written stack.
ARROW_BUDGET = 50_000
STACK_BUDGET = 50_000
WAKE_BUDGET = 10_000
_RANKS_NAMED = 8
_PHASES: dict[int, str] = {
    Activity.OWN_WORK: "profiler's own work",
    Activity.DATA: "next batch",
    Activity.BACKWARD: "backward",
    Activity.COLLECTIVE: "waiting for a collective",
    Activity.BARRIER: "barrier",
    Activity.PINNING: "pinning a batch",
}
_TRIALS: dict[int, str] = {kind: f"trial: {kind.name.lower()}" for kind in TRIALS}
_TRIALS[Activity.SETTLING] = "settling after a trial"
_ACTIVITY_ROWS: list[tuple[str, int, str, dict[int, str]]] = [
    (events.GC, GC_ROW, "GC", {n: f"GC, generation {n}" for n in range(Activity.GC_2 + 1)}),
    (events.ACTIVITY, ACTIVITY_ROW, "phases", _PHASES),
    (events.ACTIVITY, MUTED_ROW, "profiler", {Activity.MUTED: "torch.profiler muted"}),
    (events.ACTIVITY, TRIAL_ROW, "experiments", _TRIALS),
    (events.ACTIVITY, GAP_ROW, "gaps", {Activity.UNRECORDED: "not recorded"}),
    (events.ACTIVITY, DEVICE_BUSY_ROW, "GPU-busy", {Activity.DEVICE_BUSY: "GPU has work queued"}),
    (events.ACTIVITY, DEVICE_DRY_ROW, "GPU-idle", {Activity.DEVICE_DRY: "GPU has no work"}),
]
_BLOCK_NAMES = {
    Blocked.ASLEEP: "Asleep",
    Blocked.RUNNING: "Running",
    Blocked.DEVICE: "Waiting for the GPU",
}


class Drawing(Canvas):
    def __init__(self, process: Process, pid: int, flow_ids: Iterator[int]) -> None:
        super().__init__(process, pid)
        self._flow_ids = flow_ids
        lives: Counter[int] = Counter()
        self._rows = GIL_ROW + self._tids
        for index, thread in enumerate(process.threads):
            self._rows[index] += REUSED_TID_STEP * (lives[thread.tid] % 50)
            lives[thread.tid] += 1

    def __iter__(self) -> Iterator[Drawn]:
        process = self._process
        stored = msgspec.to_builtins(StoredProcess.of(process, self._rows.tolist()))
        yield Metadata(self._pid, 0, events.PROCESS_EVENT, stored, process.start)
        yield from self._row_names(np.arange(len(self._rows)), self._rows, "GIL")
        yield from StretchDrawing(process, self._pid)
        yield from self._holds()
        yield from self._waits()
        waits = process.waits[longest(process.waits, ARROW_BUDGET)]
        yield self._arrows(waits)
        waiters = Coverage(waits)
        yield WaiterCounts(self._pid, np.maximum(waiters.times, process.start), waiters.level)
        yield from self._blocks()
        yield self._wakes()
        yield from self._freezes()
        yield from self._activities_steps_and_calls()

    def _holds(self) -> Iterator[Slices]:
        process = self._process
        holds = self._process.holds
        hold = hold_of(holds, process.blame)
        blame = process.blame[np.argsort(hold, kind="stable")]
        hold = np.sort(hold)
        contended = np.flatnonzero(np.bincount(hold))
        is_detailed = np.zeros(len(holds), bool)
        is_detailed[contended[longest(holds[contended], STACK_BUDGET)]] = True
        # A hold is named after the site with the most time in it.
        main_sites = main_sites_of(hold, blame.site, blame.duration, len(holds))
        details = {s: details_of(process.sites[s]) for s in set(main_sites[contended].tolist())}
        titles = {site: f"{events.HELD}: {known['culprit']}" for site, known in details.items()}
        numbers = blame.start - holds.start[hold], blame.duration, blame.held, blame.site

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            own = holds[some]
            args = self._args(holds, some)
            names = [events.HELD] * len(own)
            folded = np.flatnonzero(own.count != 1)
            for row, count, held in tuples(folded, own.count[folded], own.held[folded]):
                names[row] = f"{events.HELD} (folded)"
                args[row].update(holds=count, held_ns=held)
            pieces = slice(*np.searchsorted(hold, [some.start, some.stop]))
            rows, owner = np.unique(hold[pieces], return_inverse=True)
            texts = numbers_as_text(owner, len(rows), *(column[pieces] for column in numbers))
            chosen = tuples(rows - some.start, main_sites[rows], is_detailed[rows])
            for (row, site, detailed), text in zip(chosen, texts, strict=True):
                if detailed:
                    args[row].update(details[site])
                names[row] = titles[site]
                args[row]["blame"] = text
            return names, args

        return self._slices(events.GIL, holds, self._rows, describe)

    def _waits(self) -> Iterator[Slices]:
        waits = self._process.waits
        frames = {site: self._process.sites[site].frame for site in set(waits.site.tolist())}
        places = {site: {"at": f.place, "label": site} if f else {} for site, f in frames.items()}

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            rows = tuples(self._tids[waits.thread[some]], waits.site[some])
            args = [{"tid": tid, **places[site]} for tid, site in rows]
            return [events.WAIT] * len(args), args

        return self._slices(events.GIL, waits, self._rows, describe)

    def _arrows(self, waits: Spans) -> Arrows:
        """Returns an arrow from the hold that kept each waiter longest to the waiter's next hold.

        The arrow does not end in the wait, because that starts earlier and Perfetto would reverse
        the arrow.
        """
        holds = self._process.holds
        blame = self._process.blame
        first = np.searchsorted(blame.start, waits.start - GRID_NS)
        first -= (first > 0) & (np.append(blame.end, 0)[first - 1] > waits.start)
        last = np.searchsorted(blame.start, waits.end)
        woken = Spans(waits.thread, waits.end + GRID_NS, waits.end + GRID_NS)
        usable = (last > first) & (hold_of(holds, woken) >= 0)
        woken = woken[usable]
        since = waits.start[usable]
        duration = blame.duration
        ranges = tuples(first[usable], last[usable])
        causes = blame[np.array([a + duration[a:b].argmax() for a, b in ranges], np.int64)]
        middle = (np.maximum(causes.start, since) + np.minimum(causes.end, woken.start)) // 2
        # The arrow ends just inside the hold, where rounding cannot move it into the wait before.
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
            (self._process.blocks, BLOCKED_ROW, "blocked"),
            (
                folded[~np.isin(folded.kind, (Blocked.ASLEEP, Blocked.RUNNING))],
                FOLDED_BLOCKS_ROW,
                "folded-blocks",
            ),
            (folded[folded.kind == Blocked.ASLEEP], ASLEEP_ROW, "asleep"),
            (folded[folded.kind == Blocked.RUNNING], RUNNING_ROW, "slow-step"),
        ):
            describe = functools.partial(self._describe_blocks, blocks)
            yield from self._on_own_rows(events.BLOCKED, blocks, row, title, describe)

    def _describe_blocks(self, blocks: Blocks, some: slice) -> tuple[list[str], list[Args]]:
        columns = {"label": blocks.site, "kind": blocks.kind, "lag_ns": blocks.lag}
        if isinstance(blocks, FoldedBlocks):
            columns |= {"blocks": blocks.count, "blocked_ns": blocks.blocked}
        names = []
        args = self._args(blocks, some, **columns)
        for one, waker in zip(args, blocks.waker[some].tolist(), strict=True):
            name = _BLOCK_NAMES.get(one["kind"], "Blocked")
            if frame := self._process.sites[one["label"]].frame:
                one["at"] = frame.place
                name += f" at {frame.place}"
            if waker != NOBODY:
                is_worker = one["kind"] == Blocked.WORKER
                threads = self._process.threads
                one["waker"] = waker
                one["woken_by"] = f"worker {waker}" if is_worker else threads[waker].name
                name += f" for {one['woken_by']}"
                if one["kind"] == Blocked.CALLBACK:
                    name += " (inferred)"
            names.append(name)
        return names, args

    def _wakes(self) -> Arrows:
        """Returns an arrow from each hold that released a lock to the woken thread's next slice."""
        holds = self._process.holds
        blocks = self._process.blocks
        blocks = blocks[(blocks.kind == Blocked.LOCK) & (blocks.waker != NOBODY)]
        blocks = blocks[longest(blocks, WAKE_BUDGET)]
        posts = blocks.end - blocks.lag
        slices = Spans.join([holds, self._process.waits])
        resumed = following(slices, blocks.thread, blocks.end)
        usable = (resumed >= 0) & (hold_of(holds, Spans(blocks.waker, posts, posts)) >= 0)
        blocks = blocks[usable]
        arrival = slices.start[resumed[usable]] + GRID_NS // 2
        ids = [next(self._flow_ids) for _ in range(len(blocks))]
        from_row, to_row = self._rows[blocks.waker], self._rows[blocks.thread]
        return Arrows(self._pid, events.WAKE, "wake", ids, from_row, posts[usable], to_row, arrival)

    def _freezes(self) -> Iterator[Drawn]:
        """Names each freeze after the site where its thread was seen most, if it was seen to
        run."""
        rows = self._process.freezes
        first, freeze = group(rows.start, rows.thread)
        freezes = rows[first]
        order = np.argsort(freeze, kind="stable")
        texts = numbers_as_text(
            freeze[order], len(first), *(vars(rows)[c][order] for c in FREEZE_COLUMNS)
        )
        main_sites = main_sites_of(freeze, rows.site, rows.seen, len(first))
        seen = np.bincount(freeze, rows.seen, len(first))
        main_sites *= 2 * seen >= freezes.duration
        details = {s: details_of(self._process.sites[s]) for s in set(main_sites.tolist()) if s}

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            args = self._args(freezes, some, run_queue_ns=freezes.run_queue)
            for one, site, text in zip(args, main_sites[some].tolist(), texts[some], strict=True):
                one.update(details.get(site, {}), sites=text)
            places = (one.get("culprit") for one in args)
            return [f"Loop frozen: {place}" if place else "Loop frozen" for place in places], args

        return self._on_own_rows(events.FREEZE, freezes, FREEZE_ROW, "loop", describe)

    def _activities_steps_and_calls(self) -> Iterator[Drawn]:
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

        groups = {
            FIRST_GROUP + number: f"with ranks {', '.join(map(str, ranks[:_RANKS_NAMED]))}"
            + ", ..." * (len(ranks) > _RANKS_NAMED)
            for number, ranks in enumerate(process.facts.groups)
        }
        rows = *_ACTIVITY_ROWS, (events.ACTIVITY, GROUP_ROW, "groups", groups)
        for category, row, title, names in rows:
            spans = process.activities.of_kind(*names)
            yield from draw(
                category, spans, row, title, spans.kind, names.__getitem__, label=spans.kind
            )
        steps = process.steps
        calls = process.calls
        figures = {"label": steps.number, "run_queue_ns": steps.run_queue, "cpu_ns": steps.cpu}
        yield from draw(
            events.STEP, steps, STEP_ROW, "steps", steps.number, "step {}".format, **figures
        )
        yield from draw(
            events.CALL, calls, CALL_ROW, "calls", calls.name, process.call_names.__getitem__
        )
