"""Turns a spool into holds, waits and blame, a batch at a time.

Between batches it keeps what is still open, and tables that it folds to stay within a budget. So
it serves a spool of any length, and one that is still being written.
"""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from msgspec import structs

from gilmon.activities import COLLECTIONS, OURS, Activity
from gilmon.blame import folding, freezes
from gilmon.blame.attribution import (
    WAIT_SAMPLE_SLACK_NS,
    Attribution,
    Evidence,
    condensed,
    with_stacks,
)
from gilmon.blame.blocks import BlockLog
from gilmon.blame.calls import CallLog, CallTree
from gilmon.blame.causes import Clues
from gilmon.blame.device import DeviceLog
from gilmon.blame.folding import Coarseness, FoldConstraints, Tables
from gilmon.blame.marks import MarkLog
from gilmon.blame.pairing import Pairing
from gilmon.blame.pauses import MANNERS, PauseLog
from gilmon.blame.sleeps import Sleeps
from gilmon.blame.stacks import Stacks
from gilmon.blame.threads import Threads, announcements, imports_end, scheduler_readings
from gilmon.intervals import (
    FOREVER,
    Numbering,
    contended_parts,
    distinct,
    edges,
    group,
    hold_of,
    union,
)
from gilmon.model import (
    GRID_NS,
    Activities,
    Calls,
    FoldedBlame,
    FoldedWaits,
    GilImport,
    Holds,
    Ints,
    Process,
    ProcessFacts,
    Spans,
    Waits,
    does_own_work,
    is_autograd,
    is_helper,
    is_pin_memory,
)
from gilmon.sites import Site
from gilmon.spool import layout, notes
from gilmon.spool.reader import Batch, Samples, Spool

# With more holds than this, those during which nobody waited are folded.
HOLD_BUDGET = 200_000
# With more slices than this, all but the longest are folded. From then on the limit is a third of
# it, because folding again takes time in proportion to what is kept.
SLICE_BUDGET = 300_000
# This many of the longest waits, and of the longest contended holds, always stay whole.
ALWAYS_WHOLE = 100
# At first the recording is divided into about this many buckets, and a folded slice spans one. They
# widen as fewer slices stay whole.
_BUCKETS = 20_000
_WHOLE_PER_BUCKET = 20
_FIRST_SAMPLES = 1000


class Engine:
    def __init__(
        self, spool: Spool, facts: ProcessFacts, start: int, torch_edges: dict[int, Ints]
    ) -> None:
        """Leaves out what came before `start`. `FoldConstraints` explains `torch_edges`."""
        self._spool = spool
        self._facts = facts
        self._start = start
        self._torch_edges = torch_edges
        self._pairing = Pairing(start)
        self._mark_log = MarkLog(start)
        self._call_log = CallLog(start)
        self._blocks = BlockLog(start)
        self._device = DeviceLog(start)
        self._sleeps = Sleeps()
        self._seen_holding: Counter[tuple[int, int]] = Counter()
        self._seen_collecting: Counter[tuple[int, ...]] = Counter()
        self._seen_awaited: Counter[tuple[int, int, int]] = Counter()
        self._seen_listening: Counter[tuple[int, bool]] = Counter()
        self._first_samples = Samples.empty()
        self._clues = Clues()
        self._attribution = Attribution(self._clues, facts.is_sampled)
        self._pauses = PauseLog(start, self._clues)
        self._freezes = freezes.FreezeLog(spool, start, self._clues)
        # These three keep the evidence about holds and waits that have not ended.
        self._samples = Samples.empty()
        self._activities = Activities.empty()
        self._innermost = Calls.empty()
        self._until = 0

        self._tables: list[Tables] = []
        self._separators: list[Spans] = []
        self._hold_count = 0
        self._size = 0
        self._size_limit = SLICE_BUDGET
        self._buckets = _BUCKETS
        self._coarseness: Coarseness | None = None
        spool.skip_events_before(start)

    def advance(self, until: int, on_read: Callable[[int], None] = lambda size: None) -> None:
        """Takes in the spool up to this time, by which all its records must have been written."""
        for batch, size in self._spool.batches(until):
            self._add(batch)
            on_read(size)

    def _add(self, batch: Batch) -> None:
        uncontended = batch.samples[batch.samples.kind == layout.UNCONTENDED]
        self._seen_holding.update(
            zip(uncontended.tid.tolist(), uncontended.stack.tolist(), strict=True)
        )
        if (room := _FIRST_SAMPLES - len(self._first_samples)) > 0:
            own = uncontended[uncontended.tid == self._facts.pid][:room]
            self._first_samples = Samples.join([self._first_samples, own])
        uncontended = uncontended[uncontended.signs & layout.COLLECTING != 0]
        seen = uncontended.tid, uncontended.stack, uncontended.signs & layout.FINALIZING
        self._seen_collecting.update(map(tuple, np.stack(seen, axis=1).tolist()))
        wakers = batch.samples[batch.samples.kind >= layout.LISTENING]
        awaited = wakers[wakers.kind > layout.NOT_LISTENING]
        self._seen_awaited.update(
            zip(awaited.tid.tolist(), awaited.stack.tolist(), awaited.kind.tolist(), strict=True)
        )
        listening = wakers[wakers.kind <= layout.NOT_LISTENING]
        self._seen_listening.update(
            zip(listening.tid.tolist(), (listening.kind == layout.LISTENING).tolist(), strict=True)
        )
        evidence = batch.samples[batch.samples.kind < layout.UNCONTENDED]
        in_turn = evidence.signs & layout.IN_TURN != 0
        of_loops = evidence[in_turn]
        evidence = evidence[~in_turn]
        self._samples = Samples.join([self._samples, evidence])
        activities = self._mark_log.add(batch.marks)
        self._activities = Activities.join([self._activities, activities])
        if len(of_loops):
            marked = Activities.join([activities, self._mark_log.still_open(batch.until + GRID_NS)])
            self._freezes.add(of_loops, marked.of_kind(*COLLECTIONS).by_start())
        self._innermost = Calls.join([self._innermost, self._call_log.add(batch.marks)])
        holds, waits = self._pairing.add(batch.events)
        paused = self._add_pauses(batch, evidence, activities)
        open_hold, open_waits = self._pairing.still_open(batch.until + GRID_NS)
        is_evidence = np.isin(batch.blocks.waker, layout.DEVICE_EVIDENCE)
        self._device.add(batch.blocks[is_evidence], holds, open_hold, waits)
        batch.blocks = batch.blocks[~is_evidence]
        self._add_blocks(batch, activities, holds, waits, paused)
        complete_from = self._until
        self._until = batch.until
        self._hold_count += len(holds)
        if self._coarseness is None and self._hold_count > HOLD_BUDGET:
            self._refold(Coarseness(), Spans.join([waits, open_waits]))
        self._blame_and_store(holds, waits, open_waits, complete_from)
        if self._size > self._size_limit:
            self._coarsen(open_waits)

        unblamed, _ = contended_parts(open_hold, open_waits)
        since = int(unblamed.start.min(initial=batch.until))
        oldest_wait = open_waits.start.min(initial=batch.until)
        since_wait = self._samples.time + WAIT_SAMPLE_SLACK_NS >= oldest_wait
        is_waiter = self._samples.kind == layout.WAITER
        is_of_open_wait = is_waiter & since_wait & np.isin(self._samples.tid, open_waits.thread)
        self._samples = self._samples[
            np.where(is_waiter, is_of_open_wait, self._samples.time >= since)
        ]
        self._innermost = self._innermost[self._innermost.end > since]
        # The profiler's own work also cuts a hold or a wait that is open and uncontended.
        oldest = int(Spans.join([open_hold, open_waits]).start.min(initial=batch.until))
        needed_from = np.where(np.isin(self._activities.kind, OURS), oldest, since)
        self._activities = self._activities[self._activities.end > needed_from]

    def _add_pauses(self, batch: Batch, samples: Samples, activities: Activities) -> Spans:
        if not self._spool.identity.gil_disabled:
            return Spans.empty()
        self._pauses.note(samples[samples.kind != layout.WAITER], _collections(activities))

        def training_edges() -> Ints:
            own_work = self._mark_log.activities(batch.until).of_kind(*OURS)
            return edges(self._mark_log.step_ends_and_phases(0), own_work)

        return self._pauses.add(
            batch.pauses, batch.until, self._pause_evidence(batch.until), training_edges
        )

    def _pause_evidence(self, until: int) -> dict[str, Evidence]:
        return {"fork": self._forks(), "generation": _collections(self._mark_log.still_open(until))}

    def _has_gil_since(self) -> int:
        """Returns the time from which the process had a GIL."""
        times = self._spool.clock.times([note.ticks for note in self._notes(notes.GilImport)])
        return int(times.min(initial=FOREVER)) if self._spool.identity.gil_disabled else 0

    def _add_blocks(
        self, batch: Batch, activities: Activities, holds: Spans, waits: Spans, paused: Spans
    ) -> None:
        # With no holds to go by, these are the times at which a thread is known to have run.
        awaits = batch.marks.of_kind(layout.Mark.AWAITS_WORKER)
        ran = Spans.join(
            [Spans(awaits.tid, awaits.time, awaits.time), activities.of_kind(Activity.PINNING)]
        )
        ran = Spans.join([holds, ran[ran.end < self._has_gil_since()]])
        named = self._spool.notes.threads_named
        sleeps = self._sleeps
        waiting = Spans.join([waits, paused])
        activities = Activities.join([activities, self._mark_log.still_open(batch.until)])
        sleeps.note(batch.marks, activities, *self._blocks.add(batch.blocks, holds, waiting))
        others = [*self._spool.notes.python_threads, *named(is_autograd), *named(is_helper)]
        sleeps.note_callbacks(*(spans[~np.isin(spans.thread, others)] for spans in (holds, waits)))
        trainers = self._mark_log.trainers or {self._facts.pid}
        self._blocks.keep(sleeps.explained(ran, waiting, trainers, named(is_pin_memory)))

    def _blame_and_store(
        self, holds: Holds, waits: Waits, open_waits: Spans, complete_from: int
    ) -> None:
        """Blames these holds, which follow all earlier ones, and stores them with the waits."""
        activities = Activities.join([self._activities, self._mark_log.still_open(self._until)])
        helpers = self._spool.notes.threads_named(does_own_work)
        marked = activities.of_kind(*OURS)
        by_helpers = holds[np.isin(holds.thread, helpers)]
        reuses = self._spool.clock.times(self._spool.notes.reuse_ticks)
        reuses = reuses[reuses >= Spans.join([holds, waits]).start.min(initial=complete_from)]
        reuses = reuses[reuses <= self._until]
        gaps = self._pairing.gaps(self._until)
        gaps = gaps[gaps.end >= Spans.join([holds, waits]).start.min(initial=complete_from)]
        separators = union(Spans.join([marked, by_helpers, gaps, Spans.of(0, reuses, reuses)]))
        self._separators.append(separators)
        all_waits = Spans.join([waits, open_waits])
        is_waiter = self._samples.kind == layout.WAITER
        samples = self._samples[~is_waiter]
        boundaries = edges(all_waits, separators)
        innermost = Calls.join([self._innermost, self._call_log.still_open(self._until)])
        exact = {
            "call": Evidence(*vars(innermost).values()),
            "fork": self._forks(),
            "generation": _collections(activities),
        }
        if self._coarseness is not None:
            self._coarseness = self._widened(self._coarseness)
            # A hold that has evidence of its own is not joined, so that folding changes no blame.
            cuts = np.concatenate((boundaries, samples.time, edges(*exact.values())))
            holds = folding.with_runs_joined(holds, all_waits, cuts, self._coarseness)
        parts, _ = contended_parts(holds, all_waits)
        blame = self._attribution.blame(parts, samples, exact, boundaries)
        tables = Tables(holds, with_stacks(waits, self._samples[is_waiter]), blame)
        if self._coarseness is not None:
            constraints = self._fold_constraints(separators, open_waits, complete_from)
            tables = folding.fold(tables, self._coarseness, constraints)
        self._tables.append(tables)
        self._size += tables.size

    def _notes(self, kind: type[notes.N]) -> list[notes.N]:
        return self._spool.notes.of(kind)

    def _forks(self) -> Evidence:
        forks = self._notes(notes.Fork)
        clock = self._spool.clock
        began, ended = clock.times([f.began for f in forks]), clock.times([f.ended for f in forks])
        return Evidence.of([fork.tid for fork in forks], began, ended, np.arange(len(forks)))

    def _fold_constraints(
        self, separators: Spans, open_waits: Spans, complete_from: int
    ) -> FoldConstraints:
        ends_and_phases = self._mark_log.step_ends_and_phases(complete_from)
        return FoldConstraints(
            separators,
            open_waits,
            complete_from,
            edges(ends_and_phases),
            [*self._mark_log.trainers, *self._spool.notes.threads_named(is_autograd)],
            self._torch_edges,
            self._facts.switch_interval_ns,
        )

    def _widened(self, coarseness: Coarseness) -> Coarseness:
        """Widens the buckets by doubling, so that each new one is made of whole old ones."""
        wanted = 1 << max((self._until - self._start) // self._buckets, 0).bit_length()
        return replace(coarseness, bucket_ns=max(coarseness.bucket_ns, wanted))

    def _refold(self, coarseness: Coarseness, open_waits: Spans) -> None:
        self._coarseness = self._widened(coarseness)
        self._separators = [union(Spans.join(self._separators))]
        constraints = self._fold_constraints(self._separators[0], open_waits, 0)
        self._tables = [folding.fold(Tables.join(self._tables), self._coarseness, constraints)]
        self._size = self._tables[0].size

    def _coarsen(self, open_waits: Spans) -> None:
        if self._coarseness is None:
            self._refold(Coarseness(), open_waits)
            if self._size <= SLICE_BUDGET // 2:
                return
        target = SLICE_BUDGET // 6
        shrinks = True
        while self._size > target and shrinks and self._coarseness is not None:
            self._tables = [tables := Tables.join(self._tables)]
            coarseness = self._coarseness
            before = self._size
            holds = tables.holds[distinct(hold_of(tables.holds, tables.blame))]
            # Only spans that are whole because of their length count here, not those that are whole
            # because of where they lie.
            held = holds.held[holds.count == 1]
            waited = tables.waits.duration
            lengths = held[held >= coarseness.hold_ns], waited[waited >= coarseness.wait_ns]
            whole = max(int(0.8 * target / before * max(map(len, lengths))), ALWAYS_WHOLE)
            hold_ns, wait_ns = (_shortest_of_the_longest(some, whole) for some in lengths)
            # Each bucket can have a row of folded blame for every waiter and every culprit.
            waiters = distinct(np.append(tables.waits.thread, tables.folded_waits.thread))
            pairs = len(waiters) * len(group(tables.blame.thread, tables.blame.site)[0])
            self._buckets = max(min(whole // _WHOLE_PER_BUCKET, 2 * target // max(pairs, 1)), 1)
            coarseness = Coarseness(
                max(coarseness.hold_ns, hold_ns),
                max(coarseness.wait_ns, wait_ns),
                coarseness.bucket_ns,
            )
            self._refold(coarseness, open_waits)
            # If folding no longer helps, what is left stands for steps, torch's ops or pairs of
            # threads.
            shrinks = self._size < 0.9 * before
        self._size_limit = 2 * max(target, self._size)

    def process(self) -> Process:
        """Returns the process so far, as if all that is open ended now. The engine can continue."""
        end = self._until
        spool = self._spool
        ending = copy.copy(self)
        ending._tables = list(self._tables)
        ending._separators = list(self._separators)
        ending._clues = self._clues.copy()
        ending._attribution = self._attribution.copy(ending._clues)
        ending._blame_and_store(*self._pairing.still_open(end), Spans.empty(), end)
        tables = Tables.join(ending._tables)
        paused, pause_blame = self._pauses.tables(end, self._pause_evidence(end), ending._clues)

        stacks = Stacks(spool)
        self._note_gil_import(stacks)
        tree = CallTree(spool.notes, stacks, self._call_log)
        sites = Numbering(Site())

        def resolved(numbers: Ints, site_of: Callable[[int], Site]) -> Ints:
            first, which = group(numbers)
            return sites.of(map(site_of, numbers[first].tolist()))[which]

        def waiting_at(stack: int) -> Site:
            return Site(stacks.python(stack))

        def paused_at(number: int) -> Site:
            stack, manner = divmod(number, len(MANNERS))
            return Site(stacks.python(stack), pause=MANNERS[manner])

        def site_of_clue(clue: int) -> Site:
            return ending._clues.site(clue, stacks, tree, self._notes(notes.Fork))

        def blamed_by(clue: int) -> Site:
            site = site_of_clue(clue)
            # Each extension is loaded under a GIL, which is then one more way to stop the world.
            is_transient = self._facts.never_had_a_gil and not site.pause
            return structs.replace(site, pause="requester") if is_transient else site

        holds, waits, blame, folded_waits, folded_blame = vars(tables).values()
        waits = replace(waits, site=resolved(waits.site, waiting_at))
        folded_waits = replace(folded_waits, site=resolved(folded_waits.site, waiting_at))
        blame = replace(blame, site=resolved(blame.site, blamed_by))
        paused = replace(paused, site=resolved(paused.site, paused_at))
        folded_waits = FoldedWaits.join([folded_waits, paused])
        folded_blame = FoldedBlame.join([folded_blame, pause_blame])
        folded_blame = replace(folded_blame, site=resolved(folded_blame.site, blamed_by))
        blame = condensed(blame, hold_of(holds, blame), edges(waits, *ending._separators))
        folded_waits = folding.totals([folded_waits])
        folded_blame = folding.totals([folded_blame])

        readings = scheduler_readings(spool, self._mark_log.trainers)
        steps, explicit_steps = self._mark_log.steps(spool.clock.start, end, readings)
        if self._facts.is_attached or spool.identity.is_rolling:
            steps = self._mark_log.as_the_program_counts(
                steps, spool.clock.start, self._facts.is_attached
            )
        activity = Spans.join([holds, waits, folded_waits])
        blocks, folded_blocks = self._blocks.tables(end, activity)
        blocks = replace(blocks, site=resolved(blocks.site, waiting_at))
        folded_blocks = replace(folded_blocks, site=resolved(folded_blocks.site, waiting_at))
        if self._facts.gil_disabled:
            causing = Spans(pause_blame.holder, pause_blame.start, pause_blame.end)
            activity = Spans.join(
                [activity, causing, blocks, announcements(spool, self._start, end)]
            )
        frozen = self._freezes.table(end)
        frozen = freezes.totals(replace(frozen, site=resolved(frozen.site, site_of_clue)))
        gaps = self._pairing.gaps(end)
        gaps = Activities.of(self._facts.pid, gaps.start, gaps.end, Activity.UNRECORDED)
        self._facts.has_gaps = len(gaps) > 0
        tids = Spans.join([activity, steps, blocks, frozen, gaps]).thread
        threads = Threads(spool, tids, self._start, end)
        threads.fit_lives(threads.indexed(activity))
        threads.note_sightings(self._seen_holding, stacks)
        threads.note_collections(self._seen_collecting, stacks)
        threads.note_awaited(self._seen_awaited, stacks)
        threads.note_listeners(self._seen_listening)
        threads.note_loops(self._notes(notes.Loop))
        holders = threads.index(folded_blame.holder, folded_blame.start)
        # A new thread is announced in the middle of its first hold, all of which is its own.
        hold = hold_of(holds, blame)
        holds = threads.indexed(holds)
        calls, call_names = tree.named(self._call_log.longest_calls())
        activities = (
            self._mark_log.activities(end),
            self._muted(),
            gaps,
            self._device.activities(),
            self._mark_log.group_waits(),
        )
        self._facts.explicit_steps = explicit_steps
        self._facts.imports_ns = max(imports_end(self._first_samples, stacks) - self._start, 0)
        return Process(
            self._facts,
            self._start,
            end,
            threads.threads,
            sites.in_order(),
            holds.by_start(),
            threads.indexed(waits).by_start(),
            replace(blame, thread=holds.thread[hold]).by_start(),
            threads.indexed(folded_waits).by_start(),
            threads.indexed(replace(folded_blame, holder=holders)).by_start(),
            threads.indexed(Activities.join(activities).by_start()),
            threads.indexed(steps),
            threads.indexed(calls[calls.end <= end]),
            call_names,
            threads.with_wakers(blocks[self._sleeps.are_credible(blocks)]),
            threads.with_wakers(folded_blocks[self._sleeps.are_credible(folded_blocks)]),
            threads.indexed(frozen).by_start(),
        )

    def _note_gil_import(self, stacks: Stacks) -> None:
        has_gil_since = self._has_gil_since()
        self._facts.gil_disabled = has_gil_since > self._start
        if (found := self._notes(notes.GilImport)) and has_gil_since <= self._until:
            after_ns = max(has_gil_since - self._start, 0)
            stack = stacks.frames(found[0].stack)
            self._facts.gil_import = GilImport(found[0].module, stack, after_ns)

    def _muted(self) -> Activities:
        muted = self._notes(notes.Muted)
        clock = self._spool.clock
        began, ended = (
            np.clip(clock.times(ticks), self._start, self._until)
            for ticks in ([note.began for note in muted], [note.ended for note in muted])
        )
        spans = Activities.of([note.tid for note in muted], began, ended, Activity.MUTED)
        return spans[spans.duration > 0]


def _collections(activities: Activities) -> Evidence:
    return Evidence(*vars(activities.of_kind(*COLLECTIONS)).values())


def _shortest_of_the_longest(lengths: Ints, count: int) -> int:
    """Returns the least length that at most `count` of the lengths reach, or 0 if there are no more
    than `count`. Equal lengths at the limit all fall below it."""
    return int(np.partition(lengths, -count - 1)[-count - 1]) + 1 if len(lengths) > count else 0
