"""What the GIL's worst holders do. Each figure is one of a row that the finding cites."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gilmon.analysis.findings import advice, words
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.results import Finding, Job
from gilmon.analysis.job.thread_roles import role_key
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import CONTENDED_AT_ONCE_NS, LONG_COLLECTION_NS, Part
from gilmon.model import is_pin_memory
from gilmon.sites import FORKS, Site

# Work gets a finding if it caused this much of the wait, or some of it in a stall that is long.
_NOTABLE_SHARE, _SOME_SHARE = 0.1, 0.02
# But not if it cost a victim less of its time than this, and never stalled it for this long.
_TRIVIAL_SHARE, _TRIVIAL_STALL_NS = 0.005, 100_000_000
_MAX_FINDINGS = 5
# Native calls this short are part of ordinary Python work.
_BRIEF_HOLD_NS = 300_000
# A loop polls if this much of its cost is in checks, or nearly all in checks and branches.
_CHECKING_SHARE, _TESTING_SHARE = 0.5, 0.9
# These never block for any other reason; the rest also wait for disks and peers.
_ONLY_ADD_A_DESCRIPTOR = (
    "dup", "dup2", "dup3", "socket", "socketpair", "pipe", "pipe2", "eventfd2", "memfd_create",
)  # fmt: skip
_MAY_ADD_A_DESCRIPTOR = ("fcntl", "open", "openat", "recvmsg", "accept", "accept4")


class _Draft(NamedTuple):
    kind: str
    fact: str
    # The advice, of which none is said twice.
    sentences: list[str]
    cost_ns: float
    row: Culprit


def gil_findings(job: Job) -> list[Finding]:
    if not job.is_contended:
        return []
    findings, said = [], set[str]()
    for draft in sorted([*_stalls(job), *_convoys(job)], key=lambda d: -d.cost_ns)[:_MAX_FINDINGS]:
        sentences = list(filter(None, draft.sentences))
        new = [sentence for sentence in sentences if sentence not in said]
        said.update(new)
        message = " ".join([draft.fact, *new, *["The advice above applies."] * (new != sentences)])
        findings.append(
            Finding(draft.kind, words.capitalized(message), draft.cost_ns, (draft.row,))
        )
    return findings


def is_notable(job: Job, cost_ns: float, longest_ns: float) -> bool:
    share, longest_ns = job.share_of_wait(cost_ns), min(longest_ns, cost_ns)
    if cost_ns < _TRIVIAL_SHARE * job.victims[0].thread.life_ns and longest_ns < _TRIVIAL_STALL_NS:
        return False
    if job.is_short_of_cores and longest_ns < CONTENDED_AT_ONCE_NS:
        return False
    return share >= (_SOME_SHARE if longest_ns >= CONTENDED_AT_ONCE_NS else _NOTABLE_SHARE)


def is_convoy(part: Part) -> bool:
    """Python code gives the GIL up when asked. So does a loop of short native calls."""
    site = part.site
    if site.syscall in FORKS or site.is_import or site.pause:
        return False
    forced_out = part.waits_of_one_interval >= max(0.6 * part.waits, 5)
    brief = part.held_ns < _BRIEF_HOLD_NS * part.holds and (
        part.cost_ns > 20 * part.max_hold_ns or part.max_hold_ns < 2 * _BRIEF_HOLD_NS
    )
    return site.cause == "python" or (site.cause in ("native", "dealloc") and (forced_out or brief))


def runs_to_the_interval(part: Part) -> bool:
    return 2 * part.whole_intervals_ns > part.cost_ns


def _holders(job: Job) -> list[Culprit]:
    return [culprit for culprit in job.culprits if culprit.site.pause is None]


def _stalls(job: Job) -> Iterator[_Draft]:
    for culprit in _holders(job):
        parts = (p for p in culprit.parts if p.site.cause != "unknown" and not is_convoy(p))
        if part := next((p for p in parts if is_notable(job, p.cost_ns, p.max_hold_ns)), None):
            kind, sentences = _explained(job, culprit, part)
            site, longest = part.site, words.duration(part.max_hold_ns)
            fact = f"{words.holder(culprit)} holds the GIL for up to {longest} {words.doing(site)}"
            fact += f" {words.at(site)}" * bool(site.stack)
            if kind == "gc":
                fact = f"Garbage collection holds the GIL for up to {longest}"
            yield _Draft(kind, f"{fact}.", sentences, part.cost_ns, culprit)


def _explained(job: Job, culprit: Culprit, part: Part) -> tuple[str, list[str]]:
    """The kind of finding, and its advice."""
    site = part.site
    if site.is_import:
        return "import", [advice.on_an_import(site)]
    if site.cause == "gc":
        return "gc", [on_collections(job, part.site, part.max_hold_ns)]
    if site.is_faulting:
        return "page_faults", [advice.ON_PAGE_FAULTS]
    if _grows_descriptor_table(job, culprit, part):
        return "descriptor_table", [advice.ON_THE_DESCRIPTOR_TABLE]
    if site.cause == "dealloc":
        pins = is_pin_memory(culprit.holder.thread)
        return "large_free", [advice.ON_UNMAPPING_BATCHES if pins else advice.ON_FREEING]
    if _delays_its_workers_batches(culprit):
        return "long_hold", [advice.ON_A_WORKERS_BATCHES, advice.on_a_known_call(site)]
    return "long_hold", advice.on_a_long_call(site)


def on_collections(job: Job, site: Site, longest_ns: float) -> str:
    if site.is_finalizing and site.frame:
        return advice.on_a_finalizer(site.frame)
    if site.native:
        return advice.ON_FREEING_GARBAGE
    is_long = bool(site.generation) and longest_ns >= LONG_COLLECTION_NS
    return advice.on_collections(next(iter(site.stack), None), is_long, job.ranks[0].main.facts)


def _delays_its_workers_batches(culprit: Culprit) -> bool:
    is_dataset = bool(culprit.workers) and culprit.holder.thread == "MainThread"
    return is_dataset and culprit.indirect_ns > culprit.cost_ns / 2


def _takes_turns(job: Job, culprit: Culprit) -> bool:
    """Whether the threads that hold the GIL are the very ones whose waits cost the time."""
    holder, role = culprit.holder, thread_role(culprit.holder.thread)
    via = holder.detour.via if holder.detour else []
    rows = job.roles_of(holder.worker, holder.thread)
    own_ns = sum(row.total.waited_ns for row in rows if row.total.is_victim)
    return holder.threads > 1 and (role in map(thread_role, via) or 2 * own_ns > job.lost_ns)


def _grows_descriptor_table(job: Job, culprit: Culprit, part: Part) -> bool:
    if part.site.cause != "blocked":
        return False
    processes = job.ranks[culprit.members[0][0]].processes
    doublings = max(process.facts.descriptor_doublings for process in processes)
    if part.site.syscall in _MAY_ADD_A_DESCRIPTOR:
        return 0 < part.cost_ns <= doublings * part.max_hold_ns * len(culprit.members)
    return part.site.syscall in _ONLY_ADD_A_DESCRIPTOR


def _convoys(job: Job) -> Iterator[_Draft]:
    by_role: dict[Hashable, list[tuple[Culprit, Part]]] = defaultdict(list)
    for culprit in _holders(job):
        # The rest of a first call goes away with its imports.
        is_first_call = any(part.site.is_import for part in culprit.parts)
        for part in () if is_first_call else filter(is_convoy, culprit.parts):
            by_role[role_key(culprit.holder.worker, culprit.holder.thread)].append((culprit, part))
    for pairs in by_role.values():
        parts = [part for _, part in pairs]
        if not is_notable(job, cost_ns := sum(part.cost_ns for part in parts), 0):
            continue
        top, part = max(pairs, key=lambda pair: pair[1].cost_ns)
        others = len({id(culprit) for culprit, _ in pairs if job.is_notable(culprit)} - {id(top)})
        work = "Python code" if part.site.cause == "python" else "short stretches of native code"
        fact = (
            f"{words.holder(top)} keeps the GIL busy with {work} {words.at(part.site)}, "
            f"which cost {words.duration(part.cost_ns if top.is_mixed else top.cost_ns)}"
            f".{' It does the same at other lines.' * bool(others or part.cost_ns < 0.8 * cost_ns)}"
        )
        evidence, *remedies = _on_a_convoy(job, top, part, parts)
        yield _Draft("convoy", f"{fact} {evidence}".strip(), remedies, cost_ns, top)


def _on_a_convoy(job: Job, top: Culprit, part: Part, parts: list[Part]) -> list[str]:
    """What was seen, and then the advice. `part` is the costliest of that thread's `parts`."""
    cost_ns = sum(some.cost_ns for some in parts)
    if (
        sum(some.checking_ns for some in parts) > _CHECKING_SHARE * cost_ns
        or sum(some.testing_ns for some in parts) > _TESTING_SHARE * cost_ns
    ):
        seen = (
            "Most of that thread's Python time goes to checks, so it looks like a loop that polls."
        )
        return [seen, advice.ON_POLLING]
    if _delays_its_workers_batches(top):
        return ["", advice.ON_A_WORKERS_BATCHES]
    remedy = advice.on_busy_code(part.site)
    if _takes_turns(job, top):
        return ["These threads take turns on the GIL, so that part is not parallel.", remedy]
    if not runs_to_the_interval(part):
        return ["Most of that is in holds too short for the switch interval to end.", remedy]
    interval_ns = job.ranks[top.members[0][0]].main.facts.switch_interval_ns
    seen = (
        "Most of that is in holds that last the whole switch interval, which a thread may have to "
        "sit through after each torch op and I/O call."
    )
    # Several busy threads would spend a short interval on passing the GIL among themselves.
    would_help = interval_ns > 1_000_000 and top.holder.threads == 1
    return [seen, remedy, advice.ON_THE_INTERVAL * would_help]
