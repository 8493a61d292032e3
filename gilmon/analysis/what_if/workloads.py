"""How busy a rank's other threads are, which limits what the trainer can gain."""

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import Workload
from gilmon.analysis.timeline import Needs, Paths, kinds
from gilmon.intervals import group, intersect, most_at_once, sum_by, time_within
from gilmon.model import Spans


def workloads(paths: Paths, steps: Spans) -> list[Workload]:
    """Has a row for each role but the victims'. The first step may be start-up, and is left out."""
    if not len(steps):
        return []
    timeline = paths.timeline
    threads = paths.timeline.threads
    start, end = int(steps.start[min(1, len(steps) - 1)]), int(steps.end[-1])
    whole = threads.working_lives
    since = np.maximum(whole.start, start)
    lives = Spans(whole.thread, since, np.maximum(np.minimum(whole.end, end), since))
    busy = np.maximum(lives.duration - timeline.idle_ns(lives.thread, start, end), 0)
    cpu = timeline.cpu_ns * lives.duration / np.maximum(whole.duration, 1)
    collections = timeline.delays[timeline.delays.kind == kinds.LONG_COLLECTION]
    cpu = np.maximum(cpu - time_within(lives, collections, collections.weight), 0)
    waited = time_within(lives, timeline.waits, timeline.waits.weight)
    queued = [thread.run_queue_ns for thread in threads.all] / np.maximum(threads.lives.duration, 1)
    hindered = waited / np.maximum(lives.duration, 1) + queued
    unhindered = np.minimum(
        cpu / np.maximum(1 - hindered, guess.LEAST_UNHINDERED_SHARE), lives.duration
    )

    # For each place, this is the number of steps in which the victims were blocked there.
    pieces, _, step = intersect(paths.roots, steps)
    times = np.bincount(pieces.place[group(pieces.place, step)[0]], minlength=paths.places).tolist()
    shares = sum_by(pieces.place, pieces.ns, paths.places) / max(steps.duration.sum(), 1)
    needed, awaited = np.zeros((2, len(threads)))
    for place, members in paths.suppliers:
        role = threads.role[members[0]]
        needed[role] = max(needed[role], guess.regularity(times[place], len(steps)))
        awaited[role] = max(awaited[role], needed[role] * guess.possibility(shares[place]))
    asked = timeline.wakes[threads.victims[timeline.wakes.waker] & ~timeline.wakes.are(Needs.TURN)]
    woken = sum_by(threads.role[asked.thread], asked.count, len(threads))
    span_ns = max(end - start, 1)
    rows = []
    for role in np.unique(threads.role[~threads.victims & ~threads.hidden]).tolist():
        some = np.flatnonzero((threads.role == role) & ~threads.victims)
        share = float(busy[some].sum() / most_at_once(lives[some]) / span_ns)
        regularity = max(guess.regularity(woken[role], len(steps)), awaited[role])
        rows.append(
            Workload(
                role=thread_role(threads.all[some[0]].name),
                is_in_worker=bool(threads.process_of[some[0]]),
                cores=float(cpu[some].sum() / span_ns),
                is_needed=guess.is_most(needed[role], 1),
                driven_share=float(share * regularity),
                unhindered_cores=float(unhindered[some].sum() / span_ns),
            )
        )
    return rows
