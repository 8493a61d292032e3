"""Findings about threads that were ready to run and had no core."""

import re
from collections import defaultdict
from collections.abc import Iterator

from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import words
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.job.job import Finding, Job
from gilmon.analysis.job.thread_roles import Member
from gilmon.analysis.summary import ProcessSummary

# The runtimes that give each calling thread a team of their own threads.
_TEAMS = {"OpenMP": re.compile(r"lib[gi]?omp"), "BLAS": re.compile(r"lib\w*(openblas|blis)")}


def core_findings(job: Job) -> Iterator[Finding]:
    shared = next(_shared_cores(job), None)
    if throttled := _throttled(job):
        yield from filter(None, (shared, throttled))
        return
    yield from filter(
        None, (shared, _starved_victim(job), None if shared else _starved_workers(job))
    )


def _throttled(job: Job) -> Finding | None:
    """The kernel may show throttled time as a wait for a core, or as sleep."""
    rank = max(job.ranks, key=lambda rank: rank.main.facts.throttled_share)
    facts = rank.main.facts
    if facts.throttled_share < guess.LEAST_QUEUED_SHARE:
        return None
    remedy = _on_teams(rank.main) or "Raise the limit, or run fewer threads and processes."
    message = (
        f"The process was throttled: its container may use {words.cores(facts, 'CPU')} of the "
        f"{len(facts.cpus)} that it sees, and reached that limit in "
        f"{words.percent(facts.throttled_share)} of the kernel's periods. All its threads then "
        f"stop until the next period{Terms(job).also_stopped}. "
        f"{remedy}"
    )
    queued_ns = max((victim.thread.run_queue_ns for victim in job.victims), default=0)
    return Finding("cpu_starved", words.of_rank(job, rank.rank, message), queued_ns)


def _is_starved(member: Member) -> bool:
    """A team's threads also spin while they wait for one another, which counts as running."""
    if member.queued_share < guess.LEAST_QUEUED_SHARE:
        return False
    is_much = member.queued_share >= guess.QUEUED_SHARE or bool(_on_teams(member.process))
    return is_much and member.queued_ns >= guess.LEAST_QUEUED_NS


def _shared_cores(job: Job) -> Iterator[Finding]:
    for rank in job.ranks:
        by_cpu: dict[int, list[ProcessSummary]] = defaultdict(list)
        for worker in rank.processes:
            if worker.worker and len(worker.facts.cpus) == 1:
                by_cpu[worker.facts.cpus[0]].append(worker)
        for cpu, workers in by_cpu.items():
            at_once = max(sum(o.start <= w.start < o.end for o in workers) for w in workers)
            if at_once < 2:
                continue
            message = (
                f"{at_once} workers may run only on CPU {cpu}, so they take turns on one core. "
                "This is not the GIL. Some OpenMP runtimes set such an affinity after a fork; undo "
                "it in `worker_init_fn` with `os.sched_setaffinity(0, range(os.cpu_count()))`."
            )
            queued_ns = max((t.run_queue_ns for w in workers for t in w.threads), default=0)
            yield Finding("shared_core", words.of_rank(job, rank.rank, message), queued_ns)


def _starved_victim(job: Job) -> Finding | None:
    roles = (r for r in job.roles if r.total.is_victim and _is_starved(r.most_queued))
    if (role := max(roles, key=lambda role: role.most_queued.queued_ns, default=None)) is None:
        return None
    member = role.most_queued
    remedy = _on_teams(member.process) or (
        f"The process may use {words.cores(member.process.facts, 'CPU')}: give it more, "
        "or run fewer threads and processes on them."
    )
    message = words.of_rank(job, member.rank, f"{_queued(job, member)} {remedy}")
    return Finding("cpu_starved", message, member.queued_ns, (role,))


def _starved_workers(job: Job) -> Finding | None:
    """That costs only as much as the trainer waits for them."""
    workers = (r for r in job.roles if r.worker and r.total.name == "MainThread")
    role = next((r for r in workers if not r.total.is_victim and _is_starved(r.most_queued)), None)
    if role is None:
        return None
    member = role.most_queued
    cost_ns = min(member.thread.run_queue_ns, job.time.blocked / len(job.ranks))
    if cost_ns < 0.05 * job.counted_ns:
        return None
    remedy = _on_teams(member.process) or "More workers will not help without more CPUs."
    message = words.of_rank(job, member.rank, f"{_queued(job, member)} {remedy}")
    return Finding("cpu_starved", message, cost_ns, (role,))


def _queued(job: Job, member: Member) -> str:
    return words.capitalized(
        f"{words.member(member)} spent {words.percent(member.queued_share)} of its time ready to "
        f"run but without a core{Terms(job).innocent}."
    )


def _on_teams(process: ProcessSummary) -> str:
    """Advises only if native threads and Python's busy ones together outnumber the cores."""
    counts = process.facts.native_threads
    cpus = process.facts.cores
    busy = sum(
        t.cpu_ns + t.run_queue_ns >= guess.BUSY_THREAD_SHARE * process.counted_ns
        for t in process.threads
    )
    if not counts or (threads := sum(counts.values())) + max(busy, 1) <= cpus:
        return ""
    seen = (
        f"{words.counted(threads, 'native thread')} competed with Python's for "
        f"{words.cores(process.facts, 'CPU')}"
    )
    known = sorted(filter(None, counts), key=lambda library: -counts[library])
    runtimes = [name for name, fits in _TEAMS.items() if any(map(fits.match, known))]
    if known and not any(fits.match(known[0]) for fits in _TEAMS.values()):
        return f"{seen}, among them those of {words.brief(known[0])}. Have it start fewer."
    whose = (
        f": teams of {' and '.join(runtimes)} threads"
        if known
        else ", perhaps OpenMP's or BLAS's teams"
    )
    return (
        f"{seen}{whose}. Make the teams smaller, so that all together fit the cores: "
        "`OMP_NUM_THREADS=1` does it for most libraries, and `torch.set_num_threads(1)` for torch."
    )
