"""Who woke whom in a rank. Here a `thread` or a `waker` is a number that counts through the threads
of all its processes."""

import re
from dataclasses import replace

import numpy as np

from gilmon.activities import Blocked
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.roles import thread_role
from gilmon.intervals import Coverage, Numbering, min_by
from gilmon.model import NOBODY, B, Blocks, FoldedBlocks, FoldedWaits, Ints, Mask, Process, S, Spans
from gilmon.sites import Frame, Site

# A worker's queue sends each batch from the first, and the second hands over its shared memory.
FEEDER, _SHARER = "QueueFeederThread", "(_serve)"


class Wakes:
    def __init__(self, contentions: list[Contention]) -> None:
        self.contentions = contentions
        processes = [contention.process for contention in contentions]
        counts = [len(process.threads) for process in processes]
        self.first: list[int] = np.cumsum([0, *counts]).tolist()
        self.threads = [thread for process in processes for thread in process.threads]
        self.process_of: Ints = np.repeat(np.arange(len(processes)), counts)
        self.victims: Mask = np.concatenate([contention.victims for contention in contentions])
        self.hidden: Mask = np.concatenate([contention.hidden for contention in contentions])
        # Each thread itself, but a worker's feeder for the thread that hands over what it has sent.
        self.as_feeder: Ints = np.arange(len(self.threads))
        for worker in range(1, len(processes)):
            feeder, sharer = self._feeder_and_sharer(worker)
            if sharer != NOBODY:
                self.as_feeder[sharer] = feeder
        self.role = Numbering[tuple[bool, str]]().of(
            (index > 0, thread_role(thread.name))
            for index, process in enumerate(processes)
            for thread in process.threads
        )
        self.sites = [site for process in processes for site in process.sites]
        self._first_site = np.cumsum([0, *(len(process.sites) for process in processes)])
        self._by_pid = {process.facts.pid: index for index, process in enumerate(processes)}
        blocks = Blocks.join([self._linked(p.blocks, i) for i, p in enumerate(processes)])
        self.blocks = blocks[np.lexsort((blocks.start, blocks.thread))]
        self.folded = FoldedBlocks.join(
            [self._linked(process.folded_blocks, i) for i, process in enumerate(processes)]
        )
        self.waits = Spans.join([self.numbered(c.waits, i) for i, c in enumerate(contentions)])
        self.folded_waits = FoldedWaits.join(
            [self.numbered(c.folded_waits, i) for i, c in enumerate(contentions)]
        )
        self._is_signal = np.array(list(map(_awaits_a_signal, self.sites)), bool)

        # One that was blocked when the recording began may have been idle until it first ran.
        holds = Spans.join([self.numbered(p.holds, i) for i, p in enumerate(processes)])
        end = np.array([thread.end for thread in self.threads], np.int64)
        active = Spans.join([holds, self.waits])
        start = np.minimum(min_by(active.thread, active.start, len(self.threads)), end)
        has_no_holds = np.array([p.facts.gil_disabled for p in processes], bool)[self.process_of]
        start = np.where(has_no_holds, [thread.start for thread in self.threads], start).astype(
            np.int64
        )
        self.lives = Spans(np.arange(len(end)), start, end)

    def numbered(self, spans: S, process: int) -> S:
        return replace(spans, thread=spans.thread + self.first[process])

    def process(self, thread: int) -> Process:
        return self.contentions[int(self.process_of[thread])].process

    def name(self, thread: int) -> str:
        """A worker's main thread goes by the worker's name, to tell it from the trainer's."""
        facts, own = self.process(thread).facts, self.threads[thread]
        return facts.name if self.process_of[thread] and own.tid == facts.pid else own.name

    def await_signals(self, blocks: Blocks) -> Mask:
        """Whether each waits for the result of other threads' work, and not for its turn."""
        signals: Mask = self._is_signal[blocks.site] & (blocks.kind != Blocked.CALLBACK)
        signals |= blocks.kind == Blocked.WORKER
        return signals

    def _linked(self, blocks: B, process: int) -> B:
        waker = np.where(blocks.waker == NOBODY, NOBODY, blocks.waker + self.first[process])
        for_worker = blocks.kind == Blocked.WORKER
        waker[for_worker] = NOBODY
        for pid in self._by_pid.keys() & set(blocks.waker[for_worker].tolist()):
            rows = np.flatnonzero(for_worker & (blocks.waker == pid))
            waker[rows] = self._senders(self._by_pid[pid], blocks[rows])
        site = blocks.site + self._first_site[process]
        return replace(self.numbered(blocks, process), waker=waker, site=site)

    def _feeder_and_sharer(self, worker: int) -> tuple[int, int]:
        """A worker that has no feeder yet is stood for by its first thread."""
        own = range(*self.first[worker : worker + 2])
        feeder = next((t for t in own if self.threads[t].name == FEEDER), None)
        if feeder is None:
            return own[0] if own else NOBODY, NOBODY
        return feeder, next((t for t in own if self.threads[t].name.endswith(_SHARER)), NOBODY)

    def _senders(self, worker: int, blocks: Blocks) -> Ints:
        """The thread of the worker's on which each of these waited."""
        feeder, sharer = self._feeder_and_sharer(worker)
        senders: Ints = np.full(len(blocks), feeder)
        if sharer != NOBODY and not isinstance(blocks, FoldedBlocks):
            # It runs only when it is asked to, and then the trainer waits for the answer.
            waits = self.contentions[worker].waits
            asked = Coverage(waits[waits.thread == sharer - self.first[worker]]).within(blocks)
            senders[2 * asked > blocks.duration] = sharer
        return senders


def takes_from_queue(frame: Frame) -> bool:
    """For the innermost frame of a blocked thread. A SimpleQueue has no frame of its own."""
    return re.search(r"\.get\b", frame.source) is not None


def _awaits_a_signal(site: Site) -> bool:
    """Queues, events, futures and joins wait in threading.py. A lock is taken in the caller."""
    if not site.stack:
        return False
    frame = site.stack[0]
    if frame.in_library and frame.file_name == "threading.py":
        return frame.function in ("wait", "join", "_wait_for_tstate_lock")
    return takes_from_queue(frame) or frame.file.endswith("/concurrent/futures/thread.py")
