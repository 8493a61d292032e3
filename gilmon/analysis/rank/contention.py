"""Who waited in one process, and on whose hold."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from msgspec.structs import replace

from gilmon.activities import Activity
from gilmon.analysis.summary import ProcessSummary, ThreadSummary
from gilmon.intervals import Coverage, containing, gaps, intersect, max_by, sum_by, union
from gilmon.model import (
    Floats,
    Ints,
    Mask,
    Process,
    S,
    Spans,
    Waits,
    does_own_work,
    is_autograd,
    is_helper,
)

_ALONE_SHARE = 0.98


@dataclass(frozen=True)
class WaitPieces(Waits):
    wait: Ints  # The row of the process's wait that this is a piece of.


class Contention:
    """Leaves out the time in which gilmon or torch.profiler did work of its own, and the time
    that was not recorded."""

    def __init__(self, process: Process, victims: Mask, team: Mask) -> None:
        """The `team` is the threads that train, or without steps autograd's alone."""
        self.process = process
        names = [thread.name for thread in process.threads]
        self.hidden = np.array(list(map(does_own_work, names)), bool)
        self.victims = victims & ~np.array(list(map(is_helper, names)), bool)
        self._team = team & self.victims
        marked = process.activities.of_kind(Activity.OWN_WORK, Activity.UNRECORDED)
        self.own_work = union(
            Spans.join([marked, process.holds[self.hidden[process.holds.thread]]])
        )
        pieces, rows, _ = intersect(process.waits, gaps(self.own_work))
        self.waits = WaitPieces(**vars(pieces), wait=rows)
        self.folded_waits = self._outside_own_work(process.folded_waits)
        self.folded_blame = self._outside_own_work(process.folded_blame)
        self.victim_waits = self.waits[self.victims[self.waits.thread]]
        self.caused = self.caused_to(self.victim_waits)

    def _outside_own_work(self, folded: S) -> S:
        """A folded row lies wholly inside it or wholly outside."""
        return folded[containing(self.own_work, folded.start) < 0]

    def caused_to(self, waits: Spans) -> Floats:
        """For each piece of blame, how much of these waits it stands for."""
        blame = self.process.blame
        return Coverage(waits).within(blame) * blame.density

    def summary(self, known: dict[str, Floats]) -> ProcessSummary:
        """`known` has further figures for each thread, by their names in its summary."""
        process, count, folded = self.process, len(self.process.threads), self.folded_waits
        holds, own_work = process.holds, Coverage(self.own_work)
        held = holds.held - own_work.within(holds) * holds.density
        lengths = sum_by(self.waits.wait, self.waits.duration, len(process.waits))
        kept = sum_by(self.waits.wait, self.held_during(self.waits), len(process.waits))
        waiter = np.append(process.waits.thread, folded.thread)
        figures = {
            "held_ns": sum_by(holds.thread, held, count),
            "waited_ns": sum_by(waiter, np.append(lengths, folded.waited), count),
            "kept_waiting_ns": sum_by(process.waits.thread, kept, count)
            + sum_by(self.folded_blame.thread, self.folded_blame.caused, count),
            "longest_kept_ns": max_by(waiter, np.append(kept, folded.longest_kept), count),
            "acquisitions": sum_by(holds.thread, holds.count, count),
            "waits": sum_by(waiter, np.append(np.sign(lengths), folded.count), count),
            "max_wait_ns": max_by(waiter, np.append(lengths, folded.longest), count),
            **known,
        }
        # A thread that spins gives its core away, which is no lack of cores.
        spins = process.in_pause(folded.site, "spinning")
        queued = [t.run_queue_ns for t in process.threads] - sum_by(
            folded.thread, folded.waited * spins, count
        )
        figures["run_queue_ns"] = np.maximum(queued, 0)
        lives = Spans.of(0, [t.start for t in process.threads], [t.end for t in process.threads])
        life = lives.duration - own_work.within(lives)
        threads = [
            ThreadSummary(
                tid=thread.tid,
                name=thread.name,
                is_victim=bool(self.victims[index]),
                life_ns=int(life[index]),
                cpu_ns=thread.cpu_ns,
                **{name: round(column[index]) for name, column in figures.items()},
            )
            for index, thread in enumerate(process.threads)
        ]
        victims = list(compress(threads, self.victims & ~self._team))
        if members := list(compress(threads, self._team)):
            team = self._as_one(members, union(lives[self._team]))
            kernel_names = (thread.kernel_name for thread in compress(process.threads, self._team))
            team.is_stand_in = bool(victims) and all(map(is_autograd, kernel_names))
            victims.append(team)
        threads = list(compress(threads, ~self.hidden))
        unrecorded = union(process.activities.of_kind(Activity.UNRECORDED))
        unrecorded_ns = int(unrecorded.duration.sum())
        own_ns = int(self.own_work.duration.sum()) - unrecorded_ns
        summary = ProcessSummary(
            process.facts, process.start, process.end, threads, own_ns, victims
        )
        summary.unrecorded_ns = unrecorded_ns
        summary.full_collections = len(
            self._outside_own_work(process.activities.of_kind(Activity.GC_2))
        )
        return summary

    def _as_one(self, members: list[ThreadSummary], lives: Spans) -> ThreadSummary:
        """A step is held up while any of them waits. Adding up their lives instead would let
        eight idle threads hide the loss of the ninth.

        Whether their folded waits overlapped is not known. Taking them to be apart can never
        acquit the GIL.
        """
        waiting = union(self.waits[self._team[self.waits.thread]])
        folded, blame = self.folded_waits, self.folded_blame
        waited_ns = waiting.duration.sum() + folded.waited[self._team[folded.thread]].sum()
        kept_ns = self.held_during(waiting).sum() + blame.caused[self._team[blame.thread]].sum()
        life_ns = int((lives.duration - Coverage(self.own_work).within(lives)).sum())
        leader = max(members, key=lambda thread: (not is_autograd(thread.name), thread.waited_ns))
        return replace(
            leader,
            has_company=bool(leader.waited_ns < _ALONE_SHARE * waited_ns),
            life_ns=life_ns,
            waited_ns=min(int(waited_ns), life_ns),
            kept_waiting_ns=min(int(kept_ns), life_ns),
            longest_kept_ns=max(member.longest_kept_ns for member in members),
            indirect_ns=min(sum(m.indirect_ns for m in members), max(life_ns - int(waited_ns), 0)),
            indirect_kept_ns=min(sum(member.indirect_kept_ns for member in members), life_ns),
            longest_indirect_ns=max(member.longest_indirect_ns for member in members),
            run_queue_ns=max(member.run_queue_ns for member in members),
        )

    def held_during(self, waits: Spans) -> Ints:
        """How long some thread held the GIL in each of these."""
        blame = self.process.blame
        exact = blame.held == blame.duration
        # A folded hold lies wholly inside a wait or wholly outside it.
        folded = blame[~exact]
        before = np.append(0, np.cumsum(folded.held))
        first, last = (np.searchsorted(folded.start, times) for times in (waits.start, waits.end))
        held: Ints = Coverage(blame[exact]).within(waits) + before[last] - before[first]
        return held
