"""Puts all findings in order, and has those on the run as a whole: data, hangs and gaps."""

from collections import Counter
from collections.abc import Iterator, Set

from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import advice, words
from gilmon.analysis.findings.cores import core_findings
from gilmon.analysis.findings.holders import holder_findings
from gilmon.analysis.findings.loops import loop_findings
from gilmon.analysis.findings.pauses import gil_imports, on_brief_locks
from gilmon.analysis.findings.ranks import late_ranks, stopped_ranks
from gilmon.analysis.findings.slow_steps import slow_steps
from gilmon.analysis.findings.standstills import standstills
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.job.job import Finding, Job
from gilmon.analysis.timeline import kinds

_DATA_SHARE = 0.25
_GC_SHARE = 0.1
_START_UP_SHARE = 0.1
_START_UP_NS = 200_000_000
# These go by whether the program is known to have died.
_ENDS = {
    True: "was terminated before it could end its trace, by a signal such as SIGTERM, a crash or "
    "os._exit",
    False: "was terminated, ran out of disk, or still runs",
}


def all_findings(job: Job, on_files: list[Finding], outside: Set[int | None]) -> list[Finding]:
    """What went wrong with the run itself comes first. `outside` are the ranks that have nothing in
    the job's window."""
    hangs = [
        Finding("hang", words.of_rank(job, rank.rank, text))
        for rank in job.ranks
        for process in rank.processes
        for text in process.facts.hangs
    ]
    trouble = *_mixed_runs(job), *stopped_ranks(job), *hangs, *standstills(job), *gil_imports(job)
    finders = (
        holder_findings,
        _brief_locks,
        _starved_thread,
        late_ranks,
        core_findings,
        _data,
        _gc,
        _device,
        slow_steps,
    )
    costs = sorted((found for find in finders for found in find(job)), key=lambda f: -f.cost_ns)
    return [*trouble, *loop_findings(job), *costs, *on_files, *_caveats(job, outside)]


def _brief_locks(job: Job) -> Iterator[Finding]:
    if message := on_brief_locks(job):
        yield Finding("pause", f"{message} {advice.ON_SHARED_OBJECTS}", job.handoff_ns)


def _caveats(job: Job, outside: Set[int | None]) -> Iterator[Finding]:
    yield from _start_up(job)
    if lost := job.dropped_events:
        message = f"{lost:,} events were lost to a full buffer, so the figures are too low."
        yield Finding("dropped_events", message)
    if job.missing.gap_ns:
        message = (
            f"The recording has gaps of {words.duration(job.missing.gap_ns)} in all, from a full "
            "disk, a full buffer or damage. That time, and the steps in it, are left out."
        )
        yield Finding("incomplete", message)
    yield from _cut_short(job)
    yield from _sampled(job)
    if outside:
        yield Finding("incomplete", f"Nothing of {words.ranks(outside)} is in this window.")
    size = job.missing.world_size
    if missing := job.missing.ranks:
        lack = f"no trace of {words.ranks(missing)}"
        message = f"There is {lack}; the last rank of a step may be among them."
        if not job.is_distributed:
            message = f"This is {words.ranks([job.ranks[0].rank])} of {size}, with {lack}."
            message += " Report on all ranks' files to compare them."
        yield Finding("incomplete", message)
    notices = (notice for process in job.processes for notice in process.facts.notices)
    # Each rank's budget ends at another time, and one of them is enough to say.
    distinct = {kind if kind == "profiler_budget" else text: (kind, text) for kind, text in notices}
    yield from (Finding(*notice) for notice in distinct.values())


def _sampled(job: Job) -> Iterator[Finding]:
    facts = [process.facts for process in job.processes]
    if count := sum(fact.is_sampled for fact in facts):
        some = f"{count} of the {len(facts)} processes {'was' if count == 1 else 'were'}"
        which = "This was" if count == len(facts) else some
        message = (
            f"{which} sampled from outside, so times are estimates, counts are too low, and there "
            "are no steps or wait chains. For exact figures, call `gilmon.arm()` in the program."
        )
        yield Finding("sampled", message)


def _cut_short(job: Job) -> Iterator[Finding]:
    for terminated, what in _ENDS.items():
        facts = [(rank.rank, rank.main.facts) for rank in job.ranks]
        if cut := [rank for rank, f in facts if not f.complete and f.terminated == terminated]:
            whose = f" of {words.ranks(cut)}" if job.is_distributed else ""
            yield Finding("incomplete", f"The recording{whose} is incomplete: the program {what}.")


def _mixed_runs(job: Job) -> Iterator[Finding]:
    runs = Counter(rank for rank, _ in {(r.rank, r.main.facts.recording) for r in job.ranks})
    if (most := max(runs.values())) > 1:
        message = (
            f"These are {most} separate runs, added together. To compare two, use `gilmon diff`."
        )
        yield Finding("mixed_runs", message)


def _starved_thread(job: Job) -> Iterator[Finding]:
    if starved := job.most_starved:
        name = words.thread(starved.thread)
        victim = words.member(job.victims[0])
        message = (
            f"{name} waits for the GIL for {words.percent(starved.share)} of its time because "
            f"{victim} holds it{words.mostly_at(starved.site)}. "
            f"No lock shows whether {victim} needs its results. If it polls for them, it delays "
            "them too: block on a `queue.Queue` or an `Event`, or sleep in the loop."
        )
        # What it costs is not known, so it follows all that is.
        cites = tuple(job.roles_of("", starved.thread))
        yield Finding("starved_thread", words.capitalized(message), 0, cites)


def _device(job: Job) -> Iterator[Finding]:
    if job.is_device_bound:
        place = next((place for place in job.places if place.kind == kinds.DEVICE), None)
        where = f", mostly at {words.line(place.stack)}" if place and place.stack else ""
        message = (
            f"The GPU is the limit: for {words.percent(job.device_share)} of the time the CPU was "
            f"ahead of it and had to wait{where}. {advice.ON_A_BUSY_DEVICE}"
        )
        yield Finding("device_bound", message, job.device_share * job.counted_ns)


def _data(job: Job) -> Iterator[Finding]:
    if job.steps and job.steps.data_share >= _DATA_SHARE:
        message = (
            f"{words.percent(job.steps.data_share)} of the step time went to getting the "
            f"next batch, not counting {Terms(job).waits}."
            f"{_on_the_pool(job) or _on_workers(job)}"
        )
        yield Finding("data_wait", message, job.steps.data_share * job.steps.ns_of_a_rank)


def _on_the_pool(job: Job) -> str:
    if not job.pools or not (pool := job.pools[0][0][1]).supplies:
        return ""
    worth = words.counted(pool.useful_threads, "thread")
    if pool.useful_threads > pool.at_once:
        verdict = f"{worth} would be worth having"
    else:
        limit = "the GIL" if pool.limit == "gil" else "the cores"
        fate = "wait for the trainer" if pool.limit == "trainer" else f"take turns on {limit}"
        verdict = f"any beyond {pool.useful_threads:,} only {fate}"
    stage = "".join(
        f" Of its stages, {words.brief(s)} keeps the GIL longest." for s, _ in pool.stages[:1]
    )
    threads = words.counted(pool.at_once, "thread")
    return f" The pool {words.thread(pool.name)} has {threads}, and {verdict}.{stage}"


def _on_workers(job: Job) -> str:
    hosts = Counter(rank.main.facts.host for rank in job.ranks)
    rank = max(job.ranks, key=lambda rank: sum(rank.steps.data))
    if not any(process.worker for process in rank.processes):
        return ""
    used = sum(w.cores for w in rank.workloads) + rank.time.running / max(rank.time.total, 1)
    if used * hosts[rank.main.facts.host] > guess.FULL_CORES_SHARE * rank.main.facts.cores:
        return " The cores are busy, so make the dataset do less for each item."
    return " Cores are idle meanwhile, so more workers may help."


def _gc(job: Job) -> Iterator[Finding]:
    """A long collection has its finding as a holder, and this one is for the brief ones."""
    if not job.steps or job.steps.brief_gc_share < _GC_SHARE:
        return
    steps = max((rank.steps for rank in job.ranks), key=lambda steps: sum(steps.gc))
    if steps.finalizer:
        remedy = advice.on_a_finalizer(steps.finalizer)
    else:
        remedy = advice.on_collections(steps.collects_at, False, job.ranks[0].main.facts)
    message = (
        f"{words.percent(job.steps.gc_share)} of the step time went to the training "
        f"thread's own garbage collections. {remedy}"
    )
    yield Finding("gc", message, job.steps.brief_gc_share * job.steps.ns_of_a_rank)


def _start_up(job: Job) -> Iterator[Finding]:
    """Leaving it out must not hide that the GIL was in the way there."""
    rank = max(job.ranks, key=lambda rank: rank.start_up.lost_ns if rank.start_up else 0)
    if (start_up := rank.start_up) is None or (worst := start_up.worst) is None:
        return
    is_much = start_up.lost_ns >= max(_START_UP_SHARE * rank.main.start_up_ns, _START_UP_NS)
    if is_much or (start_up.is_contended and not job.is_contended):
        where = words.where(worst.site)
        what = "pauses. Their worst cause" if worst.site.pause else "GIL wait. Its worst holder"
        message = (
            f"{words.duration(start_up.lost_ns)} of start-up was {what} was "
            f"{words.thread_in(worst.worker, worst.thread)} {words.doing(worst.site)}"
            f"{words.aside(where)}. For a report on that part, add "
            f"`--between 0:{rank.main.start_up_ns / 1e9:.3g}`."
        )
        yield Finding("start_up", words.of_rank(job, rank.rank, message))
