"""Each thread's totals, and where the time of the main one went."""

from itertools import compress

import numpy as np
from msgspec.structs import replace

from gilmon.activities import TRIALS, Activity
from gilmon.analysis.summary import Pace, ProcessSummary, ThreadSummary, TimeSpent
from gilmon.analysis.timeline import Costs, Weighted, kinds
from gilmon.intervals import Coverage, containing, max_by, sum_by, union
from gilmon.model import Mask, Spans, is_autograd

# The training threads go by the name of one that did this much of their waiting.
_ALONE_SHARE = 0.98


def process_summaries(
    costs: Costs, has_steps: bool, paces: dict[int, Pace]
) -> list[ProcessSummary]:
    timeline = costs.timeline
    threads = costs.threads
    rows = _thread_summaries(costs, has_steps)
    for thread, pace in paces.items():
        rows[thread].pace = pace
    team = threads.training & threads.victims
    summaries = []
    for number, process in enumerate(threads.processes):
        own = threads.of_process(number)
        left_out = timeline.left_out[number]
        victims = [rows[thread] for thread in own if threads.victims[thread] and not team[thread]]
        if number == 0 and team.any():
            victims.append(_as_one(costs, team, list(compress(rows, team)), bool(victims)))
            victims[-1].steps = has_steps
        unrecorded_ns = int(union(process.activities.of_kind(Activity.UNRECORDED)).duration.sum())
        trials_ns = int(union(process.activities.of_kind(*TRIALS)).duration.sum())
        collections = process.activities.of_kind(Activity.GC_2)
        summary = ProcessSummary(
            facts=process.facts,
            start=process.start,
            end=process.end,
            threads=[rows[thread] for thread in own if not threads.hidden[thread]],
            victims=victims,
            full_collections=int((containing(left_out, collections.start) < 0).sum()),
            own_work_ns=max(int(left_out.duration.sum()) - unrecorded_ns - trials_ns, 0),
            trials_ns=trials_ns,
            unrecorded_ns=unrecorded_ns,
        )
        summaries.append(summary)
    return summaries


def _thread_summaries(costs: Costs, has_steps: bool) -> list[ThreadSummary]:
    timeline = costs.timeline
    threads = costs.threads
    holds = timeline.holds
    waits = timeline.waits
    indirect = costs.indirect_waits
    delays = timeline.delays
    holdups = timeline.holdups
    waiter = np.append(holdups.thread, indirect.thread)
    kept = np.append(holdups.ns * holdups.kept, indirect.ns * indirect.kept)
    longest = np.minimum(kept, np.append(holdups.longest_kept, indirect.longest_kept))
    count = len(threads)
    # A thread that spins gives its core away, which is no lack of cores.
    spun = sum_by(waits.thread, waits.ns * (waits.kind == kinds.SPIN), count)
    # Nor is it one to lose the core while spinning in a wait for the GPU.
    on_device = sum_by(timeline.device.waits.thread, timeline.device.waits.ns, count)
    queued = np.array([thread.run_queue_ns for thread in threads.all])
    spun += queued * np.minimum(on_device / np.maximum(threads.lives.duration, 1), 1)
    left_out = [
        Coverage(spans).within(threads.lives[threads.process_of == n])
        for n, spans in enumerate(timeline.left_out)
    ]
    device = timeline.device
    hidden, bare = (
        sum(
            sum_by(some.thread, some.ns, count)
            for some in (part(holdups), part(device.while_blocked(indirect)))
        )
        for part in (device.hidden, device.bare)
    )
    unknown = sum_by(waiter, np.append(holdups.ns, indirect.ns), count) - hidden - bare
    figures = {
        "hidden_ns": hidden,
        "perhaps_hidden_ns": unknown.clip(0) * device.is_used,
        "life_ns": threads.lives.duration - np.concatenate(left_out),
        "run_queue_ns": np.maximum(queued - spun, 0),
        "held_ns": sum_by(holds.thread, timeline.held_ns, count),
        "acquisitions": sum_by(holds.thread, holds.count, count),
        "waited_ns": sum_by(waits.thread, waits.ns, count),
        "waits": sum_by(waits.thread, waits.count, count),
        "max_wait_ns": max_by(waits.thread, waits.longest, count),
        "indirect_ns": sum_by(indirect.thread, indirect.ns, count),
        "delay_ns": sum_by(delays.thread, delays.ns, count),
        "behind_ns": sum_by(delays.thread, delays.ns * (delays.kind == kinds.QUEUED), count),
        "kept_ns": sum_by(waiter, kept, count),
        "longest_kept_ns": max_by(waiter, longest, count),
        "caused_ns": sum_by(timeline.causes.thread, costs.total, count),
    }
    return [
        ThreadSummary(
            tid=thread.tid,
            name=thread.name,
            is_victim=bool(threads.victims[index]),
            serves=bool(threads.serving[index]) and not has_steps,
            cpu_ns=thread.cpu_ns,
            **{name: round(column[index]) for name, column in figures.items()},
        )
        for index, thread in enumerate(threads.all)
    ]


def _as_one(
    costs: Costs, team: Mask, members: list[ThreadSummary], has_others: bool
) -> ThreadSummary:
    """A step is held up while any of them waits. Adding up their lives instead would let eight idle
    threads hide the loss of the ninth."""
    threads = costs.threads
    ledger = costs.ledger(team)
    lives = union(threads.lives[team])
    life_ns = int(ledger.total(lives).sum())
    waited_ns = min(int(ledger.waited.within(lives).sum()), life_ns)
    leader = max(members, key=lambda thread: (not is_autograd(thread.name), thread.waited_ns))
    indirect_ns = sum(member.indirect_ns for member in members)
    holdups = ledger.waits, ledger.indirect_waits, ledger.delays
    kept_ns = sum(float(stalls.ns @ stalls.kept) for stalls in holdups)
    return replace(
        leader,
        is_stand_in=has_others and bool(threads.autograds[team].all()),
        has_company=leader.waited_ns < _ALONE_SHARE * waited_ns,
        life_ns=life_ns,
        waited_ns=waited_ns,
        indirect_ns=min(indirect_ns, life_ns - waited_ns),
        delay_ns=sum(member.delay_ns for member in members),
        hidden_ns=int(ledger.hidden.within(lives).sum()),
        perhaps_hidden_ns=sum(member.perhaps_hidden_ns for member in members),
        pace=next((member.pace for member in members if member.pace), None),
        kept_ns=min(round(kept_ns), life_ns),
        longest_kept_ns=max(member.longest_kept_ns for member in members),
        run_queue_ns=max(member.run_queue_ns for member in members),
    )


def time_spent(costs: Costs, steps: Spans) -> TimeSpent:
    """Divides the time of the stepping thread, else of the main one, else of the worst victim."""
    timeline = costs.timeline
    threads = costs.threads
    waits = Weighted.join([costs.victim_waits, costs.indirect_waits])
    lost_ns = sum_by(waits.thread, waits.ns, len(threads))
    victims = np.flatnonzero(threads.victims & (threads.process_of == 0)).tolist()
    if not victims:
        return TimeSpent()
    pid = threads.processes[0].facts.pid
    stepping = steps.thread[-1:].tolist()
    chosen = max(victims, key=lambda t: (t in stepping, threads.all[t].tid == pid, lost_ns[t]))
    team = threads.training & threads.victims if chosen in stepping else threads.only(chosen)
    thread = threads.all[chosen]
    cpu_ns = thread.cpu_ns or timeline.held_ns[timeline.holds.thread == chosen].sum()
    life = threads.lives[chosen : chosen + 1]
    parts = costs.ledger(team).divide(life, np.array([cpu_ns]), np.array([thread.run_queue_ns]))
    return TimeSpent(*(int(part[0]) for part in parts))
