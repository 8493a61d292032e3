"""The documented JSON of `gilmon report` and `gilmon diff`. Keys may be added, never changed."""

from typing import Any

import msgspec

from gilmon.analysis.findings.experiments import in_words
from gilmon.analysis.findings.headline import headline
from gilmon.analysis.job.culprits import Culprit, ranked_holders
from gilmon.analysis.job.diff import Comparison
from gilmon.analysis.job.job import Job
from gilmon.analysis.summary import Holder, Loop, RankSummary, TimeSpent
from gilmon.analysis.timeline.kinds import DEVICE, KINDS, Evidence
from gilmon.model import Experiment
from gilmon.sites import Frame, frames_json, place_json

FORMAT = 1
Json = dict[str, Any]


def _ms(nanoseconds: float) -> float:
    return round(nanoseconds) / 1e6


def encode(data: Json) -> bytes:
    return msgspec.json.format(msgspec.json.encode(data), indent=1) + b"\n"


def report_json(job: Job, top: int | None = None) -> Json:
    ranked = ranked_holders(job.culprits)
    holders = [row for row in ranked if row[1].site.pause is None][:top]
    pauses = [row for row in ranked if row[1].site.pause][:top]
    numbers = {id(holder): number for number, (_, holder, _) in enumerate(holders)}
    processes = [(rank, process) for rank in job.ranks for process in rank.processes]
    stacks: dict[tuple[Frame, ...], list[Json]] = {}
    groups = {
        group: list(group) for group in {id(s.group): s.group for s in job.stragglers}.values()
    }
    return {
        "format": FORMAT,
        "verdict": job.verdict,
        "headline": headline(job),
        "sampled": job.is_sampled,
        "wait_percent": round(job.wait_percent, 4),
        "lost_percent": round(job.lost_percent, 4),
        "lost_at_least_percent": round(job.least_lost_percent, 4),
        "time": _time(job.time),
        "dropped_events": job.dropped_events,
        "handoff_ms": _ms(job.handoff_ns),
        "processes": [
            {
                "pid": process.facts.pid,
                "rank": rank.rank,
                "name": process.facts.name,
                "sampled": process.facts.is_sampled,
                "duration_ms": _ms(process.end - process.start),
                "start_up_ms": _ms(process.start_up_ns),
                "own_work_ms": _ms(process.own_work_ns),
                "unrecorded_ms": _ms(process.unrecorded_ns),
                "trials_ms": _ms(process.trials_ns),
                "cpus": process.facts.cpus,
                "cpu_quota": process.facts.cpu_quota,
                "throttled_percent": round(100 * process.facts.throttled_share, 2),
            }
            for rank, process in processes
        ],
        "threads": [
            {
                "pid": process.facts.pid,
                "rank": rank.rank,
                "tid": thread.tid,
                "name": thread.name,
                "victim": thread.is_victim,
                "held_ms": _ms(thread.held_ns),
                "waited_ms": _ms(thread.waited_ns),
                "acquisitions": thread.acquisitions,
                "waits": thread.waits,
                "max_wait_ms": _ms(thread.max_wait_ns),
                "cpu_ms": _ms(thread.cpu_ns),
                "run_queue_ms": _ms(thread.run_queue_ns),
            }
            for rank, process in processes
            for thread in process.threads
        ],
        "holders": [_holder(*row, stacks) for row in holders],
        "pauses": [_pause(*row) for row in pauses],
        "loops": [_loop(rank, loop) for rank, loop in job.loops],
        "wait_sites": [
            {
                "thread": site.thread,
                "worker": site.worker or None,
                "after_op": site.after_op or None,
                "waits": site.waits,
                "waited_ms": _ms(site.waited_ns),
                "spinning_ms": _ms(site.spinning_ns),
                "stack": frames_json(site.stack),
            }
            for site in job.wait_sites
        ],
        "blocked_on": [
            {
                "thread": place.thread,
                "worker": place.worker or None,
                "blocked_ms": _ms(place.blocked_ns),
                "woken_by": place.woken_by,
                "wakers_stack": frames_json(place.work.stack if place.work else ()),
                "inferred": bool(place.woken_by)
                and KINDS[place.kind].evidence is not Evidence.EXACT,
                "device": place.kind == DEVICE,
                "indirect_gil_ms": _ms(place.indirect_ns),
                "stack": frames_json(place.stack),
            }
            for place in job.places
        ],
        "pools": [
            {
                "rank": rank.rank,
                "name": pool.name,
                "threads": pool.threads,
                "gil_busy_percent": round(100 * pool.gil_busy_share, 2),
                "useful_threads": pool.useful_threads,
                "stages": [{"name": name, "held_ms": _ms(held)} for name, held in pool.stages],
            }
            for rank in job.ranks
            for pool in rank.pools
        ],
        "ops": [
            {
                "name": op.name,
                "region": op.is_region,
                "calls": op.calls,
                "work_ms": _ms(op.work_ns),
                "gil_wait_ms": _ms(op.wait_ns),
            }
            for op in job.ops
        ],
        "steps": [step for rank in job.ranks for step in _steps(rank, numbers)],
        "step_summary": _step_summary(job),
        "estimates": _estimates(job),
        "experiments": list(map(_experiment, job.experiments)),
        "stragglers": [
            {
                "step": late.step,
                "rank": late.rank,
                "late_ms": _ms(late.late_ns),
                "cause": late.cause,
                "group": groups[late.group],
            }
            for late in job.stragglers
        ],
        "clocks": [
            {
                "rank": rank.rank,
                "shift_ms": _ms(fix.shift_ns),
                "error_ms": None if fix.error_ns is None else _ms(fix.error_ns),
            }
            for rank, fix in zip(job.ranks, job.clocks, strict=True)
            if job.is_distributed
        ],
        "gpu": _gpu(job, numbers),
        "findings": [
            {"kind": finding.kind, "message": finding.message} for finding in job.findings
        ],
    }


def _time(time: TimeSpent) -> Json:
    return {
        "total_ms": _ms(time.total),
        "running_ms": _ms(time.running),
        "gil_ms": _ms(time.gil),
        "indirect_gil_ms": _ms(time.indirect),
        "run_queue_ms": _ms(time.run_queue),
        "blocked_ms": _ms(time.blocked + time.device),
        "device_ms": _ms(time.device),
    }


def _loop(rank: int | None, loop: Loop) -> Json:
    return {
        "pid": loop.pid,
        "rank": rank,
        "thread": loop.thread,
        "worker": loop.worker or None,
        "duration_ms": _ms(loop.ran_ns),
        "freezes": loop.freezes,
        "max_freeze_ms": _ms(loop.longest_ns),
        "frozen_ms": _ms(loop.frozen_ns),
        **{f"{kind}_ms": _ms(lag_ns) for kind, lag_ns in loop.lag_ns.items()},
        "causes": [
            {
                "kind": cause.lag_kind,
                "thread": cause.thread,
                "frozen_ms": _ms(cause.cost_ns),
                "max_ms": _ms(cause.max_hold_ns),
                "package": cause.site.package,
                **place_json(cause.site),
            }
            for cause in loop.causes
        ],
    }


def _holder(
    rank: RankSummary, holder: Holder, lost_ns: float, stacks: dict[tuple[Frame, ...], list[Json]]
) -> Json:
    if holder.site.stack not in stacks:  # A thousand ranks have the same few stacks.
        stacks[holder.site.stack] = frames_json(holder.site.stack)
    return {
        "pid": holder.pid,
        "rank": rank.rank,
        "thread": holder.thread,
        "worker": holder.worker or None,
        "threads": holder.threads,
        "lost_ms": _ms(lost_ns),
        "caused_wait_ms": _ms(holder.direct_ns),
        "indirect_wait_ms": _ms(holder.indirect_ns),
        "via": holder.chain.via if holder.chain else [],
        "inferred": bool(holder.chain and holder.chain.is_inferred),
        "package": holder.site.package,
        "held_ms": _ms(holder.held_ns),
        "run_queue_ms": _ms(holder.held_ns * holder.queued_share),
        "max_hold_ms": _ms(holder.max_hold_ns),
        "holds": holder.holds,
        **place_json(holder.site, stacks[holder.site.stack]),
    }


def _pause(rank: RankSummary, holder: Holder, lost_ns: float) -> Json:
    return {
        "pid": holder.pid,
        "rank": rank.rank,
        "thread": holder.thread,
        "worker": holder.worker or None,
        "role": holder.site.pause,
        "lost_ms": _ms(lost_ns),
        "caused_wait_ms": _ms(holder.direct_ns),
        "indirect_wait_ms": _ms(holder.indirect_ns),
        "via": holder.chain.via if holder.chain else [],
        "package": holder.site.package,
        "max_ms": _ms(holder.max_hold_ns),
        **place_json(holder.site),
    }


def _steps(rank: RankSummary, numbers: dict[int, int]) -> list[Json]:
    rows = list(enumerate(rank.steps.rows))
    rows[:0] = ((-1, step) for step in (rank.start_up.steps if rank.start_up else ()))
    return [
        {
            "rank": rank.rank,
            "step": number,
            "duration_ms": duration / 1e6,
            "gil_wait_ms": wait / 1e6,
            "indirect_gil_ms": indirect / 1e6,
            "top_holder": numbers.get(id(rank.top_holder(row))),
            "start_up": row < 0,
        }
        for row, (number, duration, wait, indirect) in rows
    ]


def _step_summary(job: Job) -> Json | None:
    if job.steps is None or job.estimates is None:
        return None
    return {
        "count": job.steps.count,
        "mean_ms": _ms(job.estimates.step),
        "p50_ms": _ms(job.steps.duration_ns[0]),
        "p99_ms": _ms(job.steps.duration_ns[1]),
        "gil_wait_p50_ms": _ms(job.steps.gil_wait_ns[0]),
        "gil_wait_p99_ms": _ms(job.steps.gil_wait_ns[1]),
    }


def _estimates(job: Job) -> Json | None:
    if job.estimates is None:
        return None
    free = job.estimates.free_threaded
    return {
        "step_without_top_holder_ms": _ms(job.estimates.without_top_holder.cautious),
        "step_without_top_holder_at_best_ms": _ms(job.estimates.without_top_holder.best),
        "step_without_gil_wait_ms": _ms(job.estimates.without_gil_wait.cautious),
        "step_without_gil_wait_at_best_ms": _ms(job.estimates.without_gil_wait.best),
        "step_free_threaded_ms": free and _ms(free.cautious),
        "step_free_threaded_at_best_ms": free and _ms(free.best),
        "projection": [
            {"ranks": n, "gil_wait_ms": _ms(wait)} for n, wait in job.estimates.projection
        ],
    }


def _experiment(experiment: Experiment) -> Json:
    figures = {
        "before_ms": experiment.before_ns,
        "after_ms": experiment.after_ns,
        "gain_low_ms": experiment.gain_ns - experiment.error_ns,
        "gain_high_ms": experiment.gain_ns + experiment.error_ns,
    }
    needed = f"; it needs about {experiment.steps_needed:,} steps" * bool(experiment.steps_needed)
    return {
        "kind": experiment.kind,
        "thread": experiment.thread or None,
        "steps": experiment.steps,
        **{key: None if experiment.skipped else _ms(ns) for key, ns in figures.items()},
        "apply": experiment.apply if experiment.has_gained and experiment.apply else None,
        "skipped": experiment.skipped + needed if experiment.skipped else None,
        "message": in_words(experiment),
    }


def _gpu(job: Job, numbers: dict[int, int]) -> Json | None:
    if job.gpu is None:
        return None
    return {
        "span_ms": _ms(job.gpu.span_ns),
        "idle_ms": _ms(job.gpu.idle_ns),
        "idle_in_gil_wait_ms": _ms(job.gpu.during_wait_ns),
        "holders": [
            {"holder": numbers.get(id(job.culprits[index].holder)), "idle_ms": _ms(idle)}
            for index, idle in job.gpu.by_holder
        ],
    }


def comparison_json(comparison: Comparison) -> Json:
    def run(side: int) -> Json:
        return {
            "verdict": comparison.jobs[side].verdict,
            "lost_percent": round(comparison.jobs[side].lost_percent, 4),
            "lost_ms": _ms(comparison.lost_ns[side]),
            "gil_wait_ms": _ms(comparison.waited_ns[side]),
            "indirect_gil_ms": _ms(comparison.indirect_ns[side]),
            "frozen_ms": _ms(comparison.frozen_ns[side]),
            "step_summary": _step_summary(comparison.jobs[side]),
        }

    def side(culprit: Culprit | None, lost_ns: float, count: float) -> Json | None:
        if culprit is None:
            return None
        place = place_json(culprit.holder.site)
        return {
            "lost_ms": _ms(lost_ns),
            "caused_wait_ms": _ms(culprit.direct_ns / count),
            "indirect_wait_ms": _ms(culprit.indirect_ns / count),
            "max_hold_ms": _ms(culprit.max_hold_ns),
            "role": culprit.site.pause,
            **place,
        }

    return {
        "format": FORMAT,
        "per": comparison.unit,
        "outcome": comparison.outcome,
        "before": run(0),
        "after": run(1),
        "holders": [
            {
                "thread": change.culprit.holder.thread,
                "change_ms": _ms(change.after_ns - change.before_ns),
                "before": side(change.before, change.before_ns, comparison.counts[0]),
                "after": side(change.after, change.after_ns, comparison.counts[1]),
            }
            for change in comparison.holders
        ],
    }
