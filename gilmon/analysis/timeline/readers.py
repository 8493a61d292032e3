"""Turns the tables of one process into stalls and their causes.

A reader finds stalls of one account. It numbers threads, sites and lanes within its process, and
the timeline renumbers them. Its rows are all in one lane unless it says otherwise. Only a waker is
numbered through the rank, since it may be a worker's.
"""

from typing import NamedTuple

import numpy as np

from gilmon import model
from gilmon.activities import COLLECTIONS, Activity, Blocked
from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline import kinds
from gilmon.analysis.timeline.stalls import Causes, Stalls
from gilmon.analysis.timeline.steps import on_threads
from gilmon.analysis.timeline.threads import Threads
from gilmon.intervals import Coverage, group, hold_of, sum_by, time_within
from gilmon.model import NOBODY, UNKNOWN_SITE, FoldedBlocks, Ints, Mask, Process, Rank, Spans
from gilmon.sites import Site

# A worker's queue sends each batch from the first, and the second hands over its shared memory.
FEEDER, _SHARER = "QueueFeederThread", "(_serve)"
_PAUSES = {None: kinds.GIL, "stopping": kinds.STOP_REQUEST, "spinning": kinds.SPIN}
_NEEDS = {"turn": kinds.LOCK, "result": kinds.SIGNAL, None: kinds.LOCK_OR_SIGNAL}


class Source(NamedTuple):
    rank: Rank
    threads: Threads
    number: int
    process: Process
    # It begins as a copy of the process's.
    sites: list[Site]

    def add_site(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1


Reading = tuple[Stalls, Causes]


def stalls_of(spans: Spans, kind: int | Ints, **columns: object) -> Stalls:
    """Makes each span one whole stall, as far as the columns do not say otherwise."""
    whole = {"weight": 1, "count": 1, "longest": spans.duration, "waker": NOBODY}
    return Stalls.of(spans.thread, spans.start, spans.end, kind=kind, **whole | columns)


def causes_of(spans: Spans, kind: int | Ints, **columns: object) -> Causes:
    """Makes each span one hold that explains all of the stalls that it overlaps in its lane, as far
    as the columns do not say otherwise."""
    whole = {"weight": 1, "held": spans.duration, "holds": 1, "waiter": NOBODY}
    hold = {"hold": np.arange(len(spans))}
    return Causes.of(spans.thread, spans.start, spans.end, kind=kind, **whole | hold | columns)


def _whole_waits(source: Source) -> Reading:
    process = source.process
    waits = process.waits
    pieces = process.blame[hold_of(process.holds, process.blame) >= 0]
    holds = process.holds
    interval_ns = process.facts.switch_interval_ns
    hold = hold_of(holds, pieces)
    contended_ns = sum_by(hold, pieces.held, 0)[hold] / np.maximum(holds.count[hold], 1)
    # A hold is shared out by the sampled part of it, since nobody waited in the rest.
    share = pieces.duration / np.maximum(sum_by(hold, pieces.duration, 0)[hold], 1)
    whole_ns = guess.whole_interval_ns(interval_ns, process.facts.is_sampled)
    causes = causes_of(
        pieces,
        kinds.GIL,
        site=pieces.site,
        held=holds.held[hold] * share,
        weight=pieces.density,
        holds=holds.count[hold],
        hold=hold,
        fills_interval=contended_ns >= whole_ns,
        forced_out=model.lasts_one_interval(Spans.of(0, 0, contended_ns), interval_ns),
    )
    return stalls_of(waits, kinds.GIL, site=waits.site), causes


def _folded_waits(source: Source) -> Reading:
    """Each stretch of them carries its own blame, and so is a lane. Pauses are stored so too."""
    process = source.process
    waits = process.folded_waits
    blamed = process.folded_blame
    both = Spans.join([waits, blamed])
    first, lanes = group(both.thread, both.start)
    lane, blamed_lane = np.split(lanes, [len(waits)])
    kind = np.array([_PAUSES.get(site.pause, kinds.PAUSE) for site in process.sites])
    stalls = stalls_of(
        waits,
        kind[waits.site],
        weight=waits.density,
        lane=lane,
        site=waits.site,
        is_folded=True,
        count=waits.count,
        longest=waits.longest,
        longest_kept=waits.longest_kept,
    )
    whole_ns = guess.whole_interval_ns(process.facts.switch_interval_ns, process.facts.is_sampled)
    causes = causes_of(
        Spans(blamed.holder, blamed.start, blamed.end),
        np.minimum(kind[blamed.site], kinds.PAUSE),
        weight=blamed.caused / np.maximum(sum_by(lane, waits.waited, len(first))[blamed_lane], 1),
        lane=blamed_lane,
        site=blamed.site,
        held=blamed.caused,
        holds=blamed.holds,
        longest=blamed.longest,
        # A row has only its share of each hold's count, and that is rounded.
        fills_interval=blamed.caused >= whole_ns * np.maximum(blamed.holds - 0.5, 0),
        forced_out=blamed.waits_of_one_interval / np.maximum(blamed.waits, 1),
        waiter=blamed.thread,
    )
    return stalls, causes


def _blocks(source: Source) -> Reading:
    process = source.process
    whole = FoldedBlocks.of(**vars(process.blocks), count=1, blocked=process.blocks.duration)
    folded = process.folded_blocks[process.folded_blocks.kind != Blocked.RUNNING]
    if not len(blocks := FoldedBlocks.join([whole, folded])):
        return Stalls.empty(), Causes.empty()
    is_folded = np.arange(len(blocks)) >= len(whole)
    site = _usual_sites(blocks, process)
    kind = np.array([_NEEDS[guess.need_at(site.stack)] for site in process.sites])[site]
    kind[blocks.kind == Blocked.WORKER] = kinds.WORKER
    kind[blocks.kind == Blocked.CALLBACK] = kinds.CALLBACK
    kind[blocks.kind == Blocked.ASLEEP] = kinds.ASLEEP
    kind[blocks.kind == Blocked.DEVICE] = kinds.DEVICE
    # On a GPU, backward() sleeps while autograd's threads work.
    calls = [
        Activity.COLLECTIVE,
        Activity.BARRIER,
        *[Activity.BACKWARD] * (not process.facts.uses_device),
    ]
    meetings = process.activities.of_kind(*calls)
    asleep = np.flatnonzero(kind == kinds.ASLEEP)
    in_meeting = (
        time_within(
            Spans(blocks.thread[asleep], blocks.end[asleep] - 1, blocks.end[asleep]), meetings
        )
        > 0
    )
    # A stretch of sightings may have several lines, so each line goes by most of its own.
    is_meeting = 2 * sum_by(site[asleep], in_meeting, len(process.sites)) > np.bincount(
        site[asleep], minlength=len(process.sites)
    )
    kind[asleep[is_meeting[site[asleep]]]] = kinds.RANKS

    first = source.threads.first[source.number]
    for_worker = blocks.kind == Blocked.WORKER
    waker = np.where((blocks.waker == NOBODY) | for_worker, NOBODY, blocks.waker + first)
    for number, worker in enumerate(source.rank.processes if for_worker.any() else ()):
        if len(rows := np.flatnonzero(for_worker & (blocks.waker == worker.facts.pid))):
            waker[rows] = _senders(source.threads, number, blocks[rows], is_folded[rows])

    columns = {"site": site, "count": blocks.count, "waker": waker, "lag": blocks.lag}
    return stalls_of(
        blocks, kind, weight=blocks.density, is_folded=is_folded, **columns
    ), Causes.empty()


def _usual_sites(blocks: FoldedBlocks, process: Process) -> Ints:
    """A sleep has a site only if a sample fell in it. The others get the most usual one."""
    sites = blocks.site.copy()
    is_known = np.array([bool(site.stack) for site in process.sites])[sites]
    for kind in (Blocked.WORKER, Blocked.CALLBACK, Blocked.DEVICE):
        for thread in np.unique(blocks.thread[blocks.kind == kind]).tolist():
            own = (blocks.kind == kind) & (blocks.thread == thread)
            if (known := own & is_known).any():
                sites[own & ~known] = sum_by(sites[known], blocks.blocked[known], 0).argmax()
    return sites


def feeder_and_sharer(threads: Threads, worker: int) -> tuple[int, int]:
    """A worker that has no feeder yet is stood for by its first thread."""
    own = threads.of_process(worker)
    feeder = next((t for t in own if threads.all[t].name == FEEDER), None)
    if feeder is None:
        return own[0] if own else NOBODY, NOBODY
    return feeder, next((t for t in own if threads.all[t].name.endswith(_SHARER)), NOBODY)


def _senders(threads: Threads, worker: int, blocks: Spans, is_folded: Mask) -> Ints:
    """Finds the thread of the worker's on which each of these blocks waited. The sharer runs only
    when it is asked to, and then the trainer waits for the answer."""
    feeder, sharer = feeder_and_sharer(threads, worker)
    waits = threads.processes[worker].waits
    asked_ns = Coverage(waits[waits.thread + threads.first[worker] == sharer]).within(blocks)
    return np.where((2 * asked_ns > blocks.duration) & ~is_folded, sharer, feeder)


def _work(source: Source) -> Reading:
    seen = source.process.folded_blocks[source.process.folded_blocks.kind == Blocked.RUNNING]
    return stalls_of(seen, kinds.WORK, weight=seen.density, site=seen.site), Causes.empty()


def _collections(source: Source) -> Reading:
    collections = source.process.activities.of_kind(*COLLECTIONS)
    return stalls_of(collections, kinds.COLLECTION), Causes.empty()


def _fetches(source: Source) -> Reading:
    torch = source.rank.torch
    spans: list[Spans] = [source.process.activities.of_kind(Activity.DATA)]
    if source.number == 0:
        regions = torch.regions[torch.named(torch.regions, "enumerate(DataLoader)")]
        spans.append(on_threads(source.rank, regions))
    return stalls_of(Spans.join(spans), kinds.FETCH), Causes.empty()


def _freezes(source: Source) -> Reading:
    """A freeze's causes are the samples of its own thread. Those in collections have weights that
    add up to 1, and so have the others. Here `held` is the share of each with the GIL held."""
    rows = source.process.freezes
    sites = source.process.sites
    first, lane = group(rows.thread, rows.start)
    freezes = rows[first]
    lanes = np.arange(len(first))
    is_gc = np.array([site.cause == "gc" for site in sites])[rows.site]
    held = rows.held / np.maximum(rows.seen, 1)
    causes: list[Causes] = []
    for some, unsampled in ((~is_gc, UNKNOWN_SITE), (is_gc, source.add_site(Site(cause="gc")))):
        seen = sum_by(lane, rows.seen * some, len(first))
        weight = rows.seen / np.maximum(seen, 1)[lane]
        sampled = causes_of(rows, kinds.FREEZE, weight=weight, lane=lane, site=rows.site, held=held)
        nothing = causes_of(freezes, kinds.FREEZE, lane=lanes, site=unsampled, held=0)
        causes += sampled[some], nothing[seen == 0]
    stalls = stalls_of(freezes, kinds.FREEZE, lane=lanes, lag=freezes.run_queue)
    return stalls, Causes.join(causes)


READERS = [_whole_waits, _folded_waits, _blocks, _work, _collections, _fetches, _freezes]
