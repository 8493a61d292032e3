"""How many threads of a pool are worth having: what would limit it if it had any number."""

import math

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import PoolLimit
from gilmon.analysis.timeline import Paths
from gilmon.intervals import Coverage, union
from gilmon.model import Ints


def pool_size(paths: Paths, members: Ints) -> tuple[int, PoolLimit]:
    """The pool's work takes some time on a CPU, some of that with the GIL, and some asleep. None of
    those depends on how many threads shared it in this run."""
    timeline = paths.timeline
    threads = timeline.threads
    lives = threads.working_lives
    cpu = timeline.cpu_ns
    holds = timeline.holds
    held = np.bincount(holds.thread, holds.held, len(threads))

    # The kernel counts a hand-off as queueing too, and it must be taken off only once.
    is_member = threads.only(members)
    waits = timeline.waits[is_member[timeline.waits.thread]].as_one()
    queued_ns = sum(threads.all[thread].run_queue_ns for thread in members.tolist())
    queued_ns -= waits.ns @ (1 - waits.kept)
    awake_ns = (lives.duration - timeline.idle_ns(lives.thread, 0, lives.end))[members].sum()
    work_ns = max(awake_ns - max(queued_ns, 0), cpu[members].sum(), 1)

    # The rest of the training's work grows with the pool's.
    alive = union(lives[members])
    suppliers = threads.only([thread for some in paths.suppliers for thread in some.threads])
    share = Coverage(alive).within(lives) / np.maximum(lives.duration, 1)
    share = share * (threads.victims | suppliers | is_member)
    # A holder that has lost its core would not, with fewer threads.
    gil_ns = np.where(is_member, held * min(work_ns / max(held[members].sum(), 1), 1), held) @ share
    # The run could be no shorter than any of these.
    least_ns: dict[PoolLimit, float] = {
        "cores": float(cpu @ share) / (threads.processes[0].facts.cores or 1),
        "gil": float(gil_ns),
    }
    if places := [some.place for some in paths.suppliers if is_member[some.threads].any()]:
        blocks = paths.blocks[np.isin(paths.blocks.place, places)]
        own_waits = timeline.waits[threads.victims[timeline.waits.thread]]
        away_ns = sum(stalls.coverage().within(alive).sum() for stalls in (blocks, own_waits))
        least_ns["trainer"] = alive.duration.sum() - away_ns
    limit = max(least_ns, key=least_ns.__getitem__)
    needed = work_ns / max(least_ns[limit], 1)
    asleep = needed * (1 - cpu[members].sum() / work_ns)
    return max(math.ceil(needed + guess.spare_threads(asleep)), 1), limit
