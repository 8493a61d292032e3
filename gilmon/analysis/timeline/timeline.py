"""All that the analysis knows of one rank, in tables that are the same for every kind of stall."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from gilmon.activities import OURS, Activity
from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline import delays, inference, kinds, readers
from gilmon.analysis.timeline.device import Device, without_spinning
from gilmon.analysis.timeline.kinds import Account, Evidence, Needs
from gilmon.analysis.timeline.stalls import Causes, Stalls, Weighted, explained
from gilmon.analysis.timeline.threads import Threads
from gilmon.intervals import Coverage, EndToEnd, gaps, sum_by, union
from gilmon.model import NOBODY, Floats, Holds, Ints, Rank, Spans
from gilmon.sites import Site

_READERS = [*readers.READERS, delays.long_collections, delays.queues_behind_holders]


class Timeline:
    """Threads and sites are numbered through all of the rank's processes."""

    def __init__(self, rank: Rank, threads: Threads, steps: Spans) -> None:
        self.rank = rank
        self.threads = threads
        self.sites: list[Site] = []
        # For each process, the time that counts for nothing: gilmon's own work, and gaps.
        self.left_out: list[Spans] = []
        self._lanes = 0
        holds = []
        stalls: dict[Account, list[Stalls]] = {account: [] for account in Account}
        causes: dict[Account, list[Causes]] = {account: [] for account in Account}
        for number, process in enumerate(rank.processes):
            first = threads.first[number]
            own = (
                replace(process.holds, thread=process.holds.thread + first)
                if first
                else process.holds
            )
            marked = process.activities.of_kind(*OURS, Activity.UNRECORDED)
            self.left_out.append(union(Spans.join([marked, own[threads.hidden[own.thread]]])))
            lost_ns = Coverage(self.left_out[-1]).within(own) * own.density
            holds.append((own, own.held - lost_ns))
            source = readers.Source(rank, threads, number, process, list(process.sites))
            for read in _READERS:
                found, its_causes = read(source)
                if len(found):
                    account = kinds.KINDS[found.kind[0]].account
                    found, its_causes = self._numbered(found, its_causes, number)
                    if account in (Account.WAIT, Account.DELAY):
                        found = self._counted(found, its_causes, number)
                    stalls[account].append(found)
                    causes[account].append(its_causes)
            self.sites += source.sites
        self.holds = Holds.join([own for own, _ in holds])
        # This is the time of each hold that counts.
        self.held_ns: Floats = np.concatenate([held_ns for _, held_ns in holds])
        self.stalls = {account: Stalls.join(stalls.pop(account)) for account in Account}
        self.causes_of = {account: Causes.join(causes.pop(account)) for account in Account}
        self.waits = self.stalls[Account.WAIT]
        self.delays = self.stalls[Account.DELAY]
        self.holdups = Stalls.join([self.waits, self.delays])
        self.causes = Causes.join([self.causes_of.pop(a) for a in (Account.WAIT, Account.DELAY)])
        self.device = Device(rank, threads, self.stalls[Account.BLOCK], steps)
        self.blocks, self.ticks = inference.inferred_blocks(self, self.stalls[Account.BLOCK], steps)
        self.is_gc_site = np.array([site.cause == "gc" for site in self.sites])
        self.is_data_site = np.array([guess.awaits_data(site.stack) for site in self.sites])

    def _numbered(self, stalls: Stalls, causes: Causes, process: int) -> tuple[Stalls, Causes]:
        offsets = {"thread": self.threads.first[process], "site": len(self.sites)}
        offsets["lane"] = self._lanes
        self._lanes += int(max(stalls.lane.max(), causes.lane.max(initial=0))) + 1
        for table in (stalls, causes):
            vars(table).update({name: vars(table)[name] + n for name, n in offsets.items() if n})
        return replace(stalls, origin=np.arange(len(stalls))), causes

    def _counted(self, waits: Stalls, causes: Causes, process: int) -> Stalls:
        """Cuts the time that is left out from the waits, and measures the whole ones afresh."""
        waits = waits[waits.duration > 0].during(gaps(self.left_out[process]))
        kept_ns = explained(waits, causes)
        waits = replace(waits, kept=kept_ns / np.maximum(waits.ns, 1))
        if waits.is_folded.all():
            return waits
        length, kept = (sum_by(waits.origin, ns, 0)[waits.origin] for ns in (waits.ns, kept_ns))
        return replace(waits, longest=length, longest_kept=kept)

    @cached_property
    def wakes(self) -> Stalls:
        """These are the blocks that another thread ended: the edges of the wake graph."""
        return self.blocks[(self.blocks.waker != NOBODY) & ~self.blocks.are(Evidence.SUSPECTED)]

    def timed_wakes(self) -> Stalls:
        """Returns the wakes whose moments are known, in order. A worker's feeder stands for the
        thread that hands over what it has sent."""
        wakes = self.wakes[self.wakes.is_folded == 0]
        stand_in = np.arange(len(self.threads))
        for worker in range(1, len(self.rank.processes)):
            feeder, sharer = readers.feeder_and_sharer(self.threads, worker)
            stand_in[stand_in == sharer] = feeder
        wakes = replace(wakes, waker=stand_in[wakes.waker])
        return wakes[np.lexsort((wakes.thread, wakes.end - wakes.lag))]

    @cached_property
    def _idle(self) -> tuple[EndToEnd, Coverage]:
        # A worker waits for its next task in a pipe, where it is only ever seen asleep. Any other
        # sleep may be the thread's work, as a download is.
        blocks = self.blocks
        blocks = blocks[~blocks.are(Evidence.SUSPECTED) & (blocks.kind != kinds.DEVICE)]
        in_a_queue = np.array([guess.awaits_a_queue(site.stack) for site in self.sites])
        blocks = blocks[~blocks.are(Evidence.SAMPLED) | in_a_queue[blocks.site]]
        is_seen = blocks.are(Evidence.SAMPLED)
        seen_ns = sum_by(blocks.thread, blocks.ns * is_seen, 0)[blocks.thread]
        certain = np.maximum(1 - guess.CHANCE_SIGHTINGS_NS / np.maximum(seen_ns, 1), 0)
        rests = replace(blocks, weight=blocks.weight * np.where(is_seen, certain, 1))
        layout = EndToEnd(self.threads.working_lives, len(self.threads))
        return layout, layout.moved(
            Weighted.join([rests, self.device.exposed(self.holdups)])
        ).coverage()

    def idle_ns(self, threads: Ints, start: Ints | int, end: Ints | int) -> Floats:
        """Returns how long each of these threads was blocked or held up between those times."""
        layout, idle = self._idle
        return idle.within(layout.moved(Spans.of(threads, start, end))).astype(np.float64)

    @cached_property
    def cpu_ns(self) -> Floats:
        """A thread for which the kernel's figure was not read in time ran while it held the GIL.
        Spinning in a wait for the GPU is left out."""
        held = sum_by(self.holds.thread, self.holds.held, len(self.threads))
        cpu = np.array([thread.cpu_ns for thread in self.threads.all], np.float64)
        cpu = without_spinning(
            cpu, sum_by(self.device.waits.thread, self.device.waits.ns, len(cpu))
        )
        is_brief = self.threads.working_lives.duration < guess.BRIEF_LIFE_NS
        return np.where((cpu == 0) | is_brief, np.maximum(cpu, held), cpu)

    @cached_property
    def listeners(self) -> Ints:
        """These threads read a socket, a pipe or the like. They may be idle there until the trainer
        asks for something, so how busy they are is not known. It is where the writer is known."""
        listens = np.array([thread.listens for thread in self.threads.all], bool)
        blocks = self.blocks
        listens[blocks.thread[blocks.kind == kinds.WORKER]] = False
        is_read = np.isin(blocks.kind, (kinds.CHANNEL, kinds.TICK))
        reads = sum_by(blocks.thread, is_read, len(listens))
        results = sum_by(self.wakes.waker, ~self.wakes.are(Needs.TURN), len(listens))
        listens &= reads < np.maximum(guess.EXPLAINED_READS_SHARE * results, 1)
        workers = list(map(self.threads.main_thread, range(1, len(self.rank.processes))))
        return np.setdiff1d(np.flatnonzero(listens), workers)
