"""What pauses the threads of a free-threaded interpreter, and what turned its GIL back on."""

from collections.abc import Iterator

from gilmon.analysis.findings import advice, words
from gilmon.analysis.job.job import Finding, Job
from gilmon.model import GilImport
from gilmon.sites import Site

# A victim spins for this much of its time at locks whose owners were not seen.
_SPINNING_SHARE = 0.05


def explained(job: Job, site: Site, name: str, detail: str) -> tuple[str, str]:
    """Says what the thread of this name does to the others, and gives the advice."""
    if site.pause == "owner":
        on_objects = f" {advice.ON_AN_OBJECTS_LOCK}" if site.cause == "native" else ""
        return f"{name} keeps a lock that others need {detail}.", advice.ON_A_LOCK + on_objects
    if site.pause == "laggard":
        return f"{name} keeps the world from stopping {detail}.{_requester(job)}", _on_lagging(site)
    remedy = advice.on_an_import(site) if site.is_import else advice.ON_STOPPING_THE_WORLD
    return f"{name} stops every other thread {detail}.", remedy


def _requester(job: Job) -> str:
    requests = filter(None, (rank.stop_request for rank in job.ranks))
    if (request := max(requests, key=lambda request: request.waited_ns, default=None)) is None:
        return ""
    where = f" at {words.line(request.stack)}" if request.stack else ""
    what = "a garbage collection" if request.is_collection else "a call"
    return (
        f" The stop that waited longest was for {what} by {words.thread(request.thread)}{where}, "
        "and every other thread waits with it."
    )


def _on_lagging(site: Site) -> str:
    if site.cause == "python":
        return advice.ON_A_LAGGARD_WITHOUT_A_CORE
    return f"{advice.ON_A_LAGGARD} {advice.on_a_known_call(site)}".strip()


def on_brief_locks(job: Job) -> str:
    """Locks that are held for microseconds have no owner to name, but can still cost much."""
    if not job.victims or not (sites := [site for site in job.wait_sites if site.spinning_ns]):
        return ""
    victim = job.victims[0]
    spun_ns = sum(site.spinning_ns for site in sites)
    share = min(victim.hand_off_share, victim.share * job.share_of_wait(spun_ns))
    if share < _SPINNING_SHARE:
        return ""
    seen = max(sites, key=lambda site: (bool(site.stack), site.spinning_ns))
    return words.capitalized(
        f"{words.member(victim)} spends {words.percent(victim.hand_off_share)} of its time at "
        f"locks whose owners let go too soon to be seen{words.mostly_at(Site(seen.stack))}."
    )


def gil_imports(job: Job) -> Iterator[Finding]:
    """A forked worker has its parent's GIL, so each module is named once."""
    found: dict[str, tuple[str, GilImport]] = {}
    for process in job.processes:
        if cause := process.facts.gil_import:
            found.setdefault(cause.module, (process.worker, cause))
    for worker, cause in found.values():
        yield Finding("gil_enabled", f"{_on_the_import(worker, cause)} {advice.ON_THE_GILS_RETURN}")


def _on_the_import(worker: str, cause: GilImport) -> str:
    what = f"Importing `{words.brief(cause.module)}`" if cause.module else "Importing an extension"
    where = f" at {words.line(cause.stack)}" if cause.stack else ""
    when = (
        f"{words.duration(cause.after_ns)} into the recording"
        if cause.after_ns and cause.stack
        else "before the recording began"
    )
    whose = f"the GIL of {words.brief(worker)}" if worker else "this free-threaded Python's GIL"
    return f"{what}{where} turned {whose} on {when}, and it stays on."
