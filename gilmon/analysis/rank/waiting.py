"""The accounts of one process's GIL: who waited, and on whose hold."""

from itertools import compress

import numpy as np
from msgspec.structs import replace

from gilmon.activities import Activity
from gilmon.analysis.rank.steps import AUTOGRAD_PREFIX
from gilmon.analysis.summary import ProcessSummary, ThreadSummary
from gilmon.intervals import Coverage, gaps, intersect, max_by, sum_by, union
from gilmon.model import Floats, Ints, Mask, Process, Spans

# gilmon's helper threads are named like this.
HELPER_PREFIX = "gilmon-"
# The listener runs the user's callback, so what it does to others is reported.
LISTENER = "gilmon-listen"
_ALONE_SHARE = 0.98


class Ledger:
    """Leaves out the time in which gilmon or torch.profiler did work of its own."""

    def __init__(self, process: Process, victims: Mask, team: Mask) -> None:
        """The `team` is the threads that train, or without steps autograd's alone."""
        self.process = process
        names = [thread.name for thread in process.threads]
        helpers = np.array([name.startswith(HELPER_PREFIX) for name in names], bool)
        self.hidden = helpers & np.array([name != LISTENER for name in names], bool)
        self.victims = victims & ~helpers
        self._team = team & self.victims
        self.own_work = union(
            Spans.join(
                [
                    process.activities.labelled(Activity.OWN_WORK),
                    process.holds[self.hidden[process.holds.thread]],
                ]
            )
        )
        # Pieces of waits, each with the row of its wait in `value`.
        pieces, rows, _ = intersect(process.waits, gaps(self.own_work))
        self.waits = Spans.of(pieces.thread, pieces.start, pieces.end, pieces.label, rows)
        self.victim_waits = self.waits[self.victims[self.waits.thread]]
        self.caused = self.caused_to(self.victim_waits)

    def caused_to(self, waits: Spans) -> Floats:
        """For each piece of blame, how much of these waits it stands for."""
        blame = self.process.blame
        return Coverage(waits).within(blame) * blame.density

    def summary(self) -> ProcessSummary:
        process, count = self.process, len(self.process.threads)
        holds, own_work = process.holds, Coverage(self.own_work)
        held = holds.value - own_work.within(holds) * holds.density
        lengths = sum_by(self.waits.value, self.waits.duration, len(process.waits))
        kept = sum_by(self.waits.value, self._held_during(self.waits), len(process.waits))
        waiter = process.waits.thread
        figures = {
            "held_ns": sum_by(holds.thread, held, count),
            "waited_ns": sum_by(waiter, lengths, count),
            "kept_waiting_ns": sum_by(waiter, kept, count),
            "longest_kept_ns": max_by(waiter, kept, count),
            "acquisitions": sum_by(holds.thread, holds.label, count),
            "waits": sum_by(waiter, np.sign(lengths), count),
            "max_wait_ns": max_by(waiter, lengths, count),
        }
        lives = Spans.of(0, [t.start for t in process.threads], [t.end for t in process.threads])
        life = lives.duration - own_work.within(lives)
        threads = [
            ThreadSummary(
                tid=thread.tid,
                name=thread.name,
                is_victim=bool(self.victims[index]),
                life_ns=int(life[index]),
                run_queue_ns=thread.run_queue_ns,
                cpu_ns=thread.cpu_ns,
                **{name: round(column[index]) for name, column in figures.items()},
            )
            for index, thread in enumerate(process.threads)
        ]
        victims = [threads[index] for index in np.flatnonzero(self.victims & ~self._team)]
        if members := [threads[index] for index in np.flatnonzero(self._team)]:
            team = self._as_one(members, union(lives[self._team]))
            if victims and all(
                t.kernel_name.startswith(AUTOGRAD_PREFIX)
                for t in compress(process.threads, self._team)
            ):
                team.is_stand_in = True
            victims.append(team)
        threads = list(compress(threads, ~self.hidden))
        own_ns = int(self.own_work.duration.sum())
        return ProcessSummary(process.facts, process.start, process.end, threads, own_ns, victims)

    def _as_one(self, members: list[ThreadSummary], lives: Spans) -> ThreadSummary:
        """A step is held up while any of them waits. Adding up their lives instead would let
        eight idle threads hide the loss of the ninth."""
        waiting = union(self.waits[self._team[self.waits.thread]])
        leader = max(members, key=lambda t: (not t.name.startswith(AUTOGRAD_PREFIX), t.waited_ns))
        waited_ns = int(waiting.duration.sum())
        is_alone = leader.waited_ns >= _ALONE_SHARE * waited_ns
        return replace(
            leader,
            name=leader.name if is_alone else f"{leader.name} with the other training threads",
            life_ns=int((lives.duration - Coverage(self.own_work).within(lives)).sum()),
            waited_ns=waited_ns,
            kept_waiting_ns=int(self._held_during(waiting).sum()),
            longest_kept_ns=max(member.longest_kept_ns for member in members),
            run_queue_ns=max(member.run_queue_ns for member in members),
        )

    def _held_during(self, waits: Spans) -> Ints:
        """How long some thread held the GIL in each of these."""
        blame = self.process.blame
        exact = blame.value == blame.duration
        # A folded hold lies wholly inside a wait or wholly outside it.
        folded = blame[~exact]
        before = np.append(0, np.cumsum(folded.value))
        first, last = (np.searchsorted(folded.start, times) for times in (waits.start, waits.end))
        held: Ints = Coverage(blame[exact]).within(waits) + before[last] - before[first]
        return held
