"""Findings that are not about who held the GIL: cores, hangs and gaps in the data."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gilmon.analysis.findings import words
from gilmon.analysis.findings.gil import GC_ADVICE
from gilmon.analysis.findings.ranks import late_at_the_end, stopped_ranks, stragglers
from gilmon.analysis.job.exclusions import start_up_share
from gilmon.analysis.job.results import CONTENDED_SHARE, Finding, Job, most_starved
from gilmon.analysis.summary import ProcessSummary, RankSummary, ThreadSummary

_STARVED_SHARE = 0.25
_STARVED_MIN_NS = 50_000_000
_DATA_SHARE = 0.25
_GC_SHARE = 0.1
_START_UP_SHARE = 0.25
_MAX_WORLD_SIZE = 1 << 20


def trouble(job: Job) -> list[Finding]:
    """What went wrong with the run itself. These come before all else."""
    hangs = [
        Finding("hang", _of(job, rank, text))
        for rank in job.ranks
        for process in rank.processes
        for text in process.facts.hangs
    ]
    return [*_mixed_runs(job), *stopped_ranks(job), *hangs]


def other_causes(job: Job) -> list[Finding]:
    return [
        *_starved_thread(job),
        *stragglers(job),
        *late_at_the_end(job),
        *_shared_cores(job),
        *_starved(job),
        *_data(job),
        *_own_collections(job),
    ]


def caveats(job: Job) -> list[Finding]:
    findings = list(_start_up(job))
    if job.dropped_events:
        message = (
            f"{job.dropped_events:,} events were lost to a full buffer, so the figures are too low."
        )
        findings.append(Finding("dropped_events", message))
    findings += _cut_short(job)
    size = min(max(rank.world_size or 0 for rank in job.ranks), _MAX_WORLD_SIZE)
    missing = set(range(size)) - {rank.rank for rank in job.ranks}
    if missing and job.is_distributed:
        message = (
            f"There is no trace of {words.ranks(missing)}; the last rank of a step may be "
            "among them."
        )
        findings.append(Finding("incomplete", message))
    elif missing:
        message = (
            f"This is {words.ranks([job.ranks[0].rank])} of {size}, with no trace of "
            f"{words.ranks(missing)}."
        )
        findings.append(
            Finding("incomplete", f"{message} Report on all ranks' files to compare them.")
        )
    notices = (n for rank in job.ranks for process in rank.processes for n in process.facts.notices)
    # Each rank's budget ends at another time, and one of them is enough to say.
    distinct = {kind if kind == "profiler_budget" else text: (kind, text) for kind, text in notices}
    return findings + [Finding(*notice) for notice in distinct.values()]


def _cut_short(job: Job) -> Iterator[Finding]:
    for terminated, what in (
        (
            True,
            "was terminated before it could end its trace, by a signal such as SIGTERM, a crash or "
            "os._exit",
        ),
        (False, "was terminated, ran out of disk, or still runs"),
    ):
        facts = [(rank.rank, rank.main.facts) for rank in job.ranks]
        if cut := [rank for rank, f in facts if not f.complete and f.terminated == terminated]:
            whose = f" of {words.ranks(cut)}" if job.is_distributed else ""
            yield Finding("incomplete", f"The recording{whose} is incomplete: the program {what}.")


def _of(job: Job, rank: RankSummary, text: str) -> str:
    return words.capitalized(f"{words.ranks([rank.rank])}: {text}") if job.is_distributed else text


def _mixed_runs(job: Job) -> Iterator[Finding]:
    runs = Counter(rank for rank, _ in {(r.rank, r.main.facts.recording) for r in job.ranks})
    if (most := max(runs.values())) > 1:
        message = (
            f"These are {most} separate runs, added together. To compare two, use `gilmon diff`."
        )
        yield Finding("mixed_runs", message)


def _is_starved(thread: ThreadSummary) -> bool:
    return thread.run_queue_ns >= max(_STARVED_SHARE * thread.life_ns, _STARVED_MIN_NS)


def _workers(rank: RankSummary) -> list[ProcessSummary]:
    return [process for process in rank.processes if process.facts.is_worker]


def _queued_share(threads: list[ThreadSummary]) -> str:
    life_ns = sum(thread.life_ns for thread in threads)
    return words.percent(min(sum(thread.run_queue_ns for thread in threads) / max(life_ns, 1), 1))


def _shared_cores(job: Job) -> Iterator[Finding]:
    for rank in job.ranks:
        by_cpu: dict[int, list[ProcessSummary]] = defaultdict(list)
        for worker in _workers(rank):
            if len(worker.facts.cpus) == 1:
                by_cpu[worker.facts.cpus[0]].append(worker)
        for cpu, workers in by_cpu.items():
            at_once = max(sum(o.start <= w.start < o.end for o in workers) for w in workers)
            if at_once < 2:
                continue
            threads = [t for worker in workers for t in worker.threads if t.tid == worker.facts.pid]
            message = (
                f"{at_once} workers may run only on CPU {cpu}, so each gets 1/{at_once} of a core "
                f"and spent {_queued_share(threads)} of its time on the run queue. This is not the "
                "GIL. Some OpenMP runtimes set such an affinity after a fork; undo it in "
                "`worker_init_fn` with `os.sched_setaffinity(0, range(os.cpu_count()))`."
            )
            yield Finding("shared_core", _of(job, rank, message))
            return


def _starved(job: Job) -> Iterator[Finding]:
    victims = [victim for victim in job.victims if _is_starved(victim.thread)]
    if victims:
        worst = max(victims, key=lambda victim: victim.thread.run_queue_ns)
        rank = next(rank for rank in job.ranks if rank.rank == worst.rank)
        message = (
            f"{words.victim(worst.thread)} spent {_queued_share([worst.thread])} of its time "
            f"ready to run but without a core, which is not the GIL. The process may use "
            f"{words.counted(len(rank.main.facts.cpus), 'CPU')}: give it more, or run fewer "
            "threads and workers."
        )
        yield Finding("cpu_starved", _of(job, rank, message))
    for rank in job.ranks:
        threads = [
            t for w in _workers(rank) for t in w.threads if t.tid == w.facts.pid and _is_starved(t)
        ]
        if threads:
            message = (
                f"{words.counted(len(threads), 'worker')} spent {_queued_share(threads)} of the "
                "time ready to run but without a core, which is not the GIL. More workers will "
                "not help without more CPUs."
            )
            yield Finding("cpu_starved", _of(job, rank, message))
            return


def _starved_thread(job: Job) -> Iterator[Finding]:
    if starved := most_starved(job):
        name, victim = words.thread(starved.thread), job.victims[0].thread.name
        message = (
            f"{name} waits for the GIL for {words.percent(starved.share)} of its time because "
            f"{victim} holds it, mostly at {words.line(starved.site.stack)}. "
            f"No lock shows whether {victim} needs its results. If it polls for them, it delays "
            "them too: block on a `queue.Queue` or an `Event`, or sleep in the loop."
        )
        yield Finding("starved_thread", words.capitalized(message))


def _data(job: Job) -> Iterator[Finding]:
    if job.steps and job.steps.data_share >= _DATA_SHARE:
        share = words.percent(job.steps.data_share)
        message = (
            f"{share} of the step time went to getting the next batch, not counting GIL waits."
        )
        yield Finding("data_wait", message)


def _own_collections(job: Job) -> Iterator[Finding]:
    """Waiting for another thread's collection is a GIL wait, and has its finding there."""
    if job.steps and job.steps.gc_share >= _GC_SHARE:
        message = (
            f"{words.percent(job.steps.gc_share)} of the step time went to the training thread's "
            f"own garbage collections. {GC_ADVICE}"
        )
        yield Finding("gc", message)


def _start_up(job: Job) -> Iterator[Finding]:
    if job.steps is None or job.steps.gil_share < CONTENDED_SHARE:
        return
    share = max(start_up_share(rank, job.steps.first_steady) for rank in job.ranks)
    if share >= _START_UP_SHARE:
        message = (
            f"{words.percent(share)} of the recording is start-up, which counts in the verdict and "
            f"in `--fail-over`. After it, {words.percent(job.steps.gil_share)} of the step time is "
            "GIL wait. To leave it out, wrap only the loop in `gilmon.trace()`."
        )
        yield Finding("start_up", message)
