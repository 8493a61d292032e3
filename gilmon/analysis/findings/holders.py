"""What the worst holders do. Each figure is one of a row that the finding cites."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import advice, pauses, words
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.job import Finding, Job
from gilmon.analysis.roles import role_key, thread_role
from gilmon.analysis.summary import Part
from gilmon.analysis.timeline.kinds import KINDS
from gilmon.analysis.timeline.readers import FEEDER
from gilmon.model import is_pin_memory
from gilmon.sites import FORKS

# Work gets a finding if it caused this much of the wait, or some of it in a stall that is long.
_NOTABLE_SHARE = 0.1
_SOME_SHARE = 0.02
# But not if it cost a victim less of its time than this, and never stalled it for this long.
_TRIVIAL_SHARE = 0.005
_TRIVIAL_STALL_NS = 100_000_000
_MAX_FINDINGS = 5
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


def holder_findings(job: Job) -> list[Finding]:
    if not job.is_contended:
        return []
    findings = []
    said = set[str]()
    # A wait that the job would make up for goes further down.
    top_worth = max(job.culprits[0].worth, 1e-9) if job.culprits else 1
    drafts = (
        draft._replace(cost_ns=draft.cost_ns * min(draft.row.worth / top_worth, 1))
        for draft in (*_stalls(job), *_convoys(job))
        if not (draft.row.is_hidden and draft.row.worth < _SOME_SHARE * top_worth)
    )
    for draft in sorted(drafts, key=lambda draft: -draft.cost_ns)[:_MAX_FINDINGS]:
        sentences = list(filter(None, draft.sentences))
        new = [sentence for sentence in sentences if sentence not in said]
        said.update(new)
        above = ["The advice above applies."] if new != sentences else []
        message = words.capitalized(
            " ".join([draft.fact + words.without_a_core(draft.row), *new, *above])
        )
        findings.append(Finding(draft.kind, message, draft.cost_ns, (draft.row,)))
    return findings


def _is_notable(job: Job, cost_ns: float, longest_ns: float) -> bool:
    share = job.share_of_wait(cost_ns)
    longest_ns = min(longest_ns, cost_ns)
    if cost_ns < _TRIVIAL_SHARE * job.victims[0].thread.life_ns and longest_ns < _TRIVIAL_STALL_NS:
        return False
    return share >= (_SOME_SHARE if longest_ns >= guess.LONG_STALL_NS else _NOTABLE_SHARE)


def _waits_for_the_device(part: Part) -> bool:
    return guess.is_most(part.on_device_ns, part.cost_ns)


def is_convoy(part: Part) -> bool:
    """Python code gives the GIL up when asked. So does a loop of short native calls."""
    site = part.site
    if site.syscall in FORKS or site.is_import or site.pause or _waits_for_the_device(part):
        return False
    is_brief = guess.are_short_calls(part.cost_ns, part.held_ns / part.holds, part.max_hold_ns)
    is_loop = is_brief or guess.is_forced_out(part.forced_out, part.holds)
    return site.cause == "python" or (site.cause in ("native", "dealloc") and is_loop)


def runs_to_the_interval(part: Part) -> bool:
    return guess.is_most(part.whole_intervals_ns, part.cost_ns)


def _stalls(job: Job) -> Iterator[_Draft]:
    for culprit in job.culprits:
        parts = (p for p in culprit.parts if p.site.is_known and not is_convoy(p))
        # Work that is spread over many lines has its finding at the costliest.
        leads = culprit is culprit.fixed_together[0]
        scale = culprit.fix_ns / culprit.cost_ns if leads else 1
        notable = (p for p in parts if _is_notable(job, p.cost_ns * scale, p.max_hold_ns))
        if part := next(notable, None):
            site = part.site
            name = words.holder(culprit)
            longest = f"for up to {words.duration(part.max_hold_ns)}"
            detail = f"{longest} {words.doing(site)}" + (f" {words.at(site)}" if site.stack else "")
            kind, sentences = _explained(job, culprit, part)
            fact = f"{name} holds {KINDS[culprit.holder.kind].obstacle} {detail}."
            if kind == "gc":
                how = "stops every thread" if site.pause else "holds the GIL"
                fact = f"Garbage collection {how} {longest}."
            if site.pause and (kind != "gc" or site.pause != "requester"):
                fact, remedy = pauses.explained(job, site, name, detail)
                sentences = [remedy]
            yield _Draft("pause" if site.pause else kind, fact, sentences, part.cost_ns, culprit)


def _explained(job: Job, culprit: Culprit, part: Part) -> tuple[str, list[str]]:
    """Returns the kind of finding, and its advice."""
    site = part.site
    if remedy := KINDS[culprit.holder.kind].advice:
        return "long_hold", [remedy]
    if _waits_for_the_device(part):
        return "device_wait_with_gil", [advice.ON_A_DEVICE_WAIT]
    if site.is_import:
        return "import", [advice.on_an_import(site)]
    if site.cause == "gc":
        remedy = advice.on_a_collector(site, part.max_hold_ns, culprit.rank.main.facts)
        if (maker := culprit.fixed_together[0]) is not culprit:
            return "gc", [advice.ON_MAKING_GARBAGE.format(words.line(maker.site.stack)), remedy]
        return "gc", [remedy]
    if site.is_faulting:
        return "page_faults", [advice.ON_PAGE_FAULTS]
    if _grows_descriptor_table(job, culprit, part):
        return "descriptor_table", [advice.ON_THE_DESCRIPTOR_TABLE]
    if site.cause == "dealloc":
        pins = is_pin_memory(culprit.holder.thread)
        return "large_free", [advice.ON_UNMAPPING_BATCHES if pins else advice.ON_FREEING]
    if _delays_its_workers_batches(culprit):
        return "long_hold", [advice.ON_A_WORKERS_BATCHES, advice.on_a_known_call(site)]
    if remedy := _on_its_own_helper(job, culprit):
        return "long_hold", [remedy]
    return "long_hold", advice.on_a_long_call(site)


def _on_its_own_helper(job: Job, culprit: Culprit) -> str:
    """Advises where the victim itself holds up a thread whose work it then waits for."""
    holder = culprit.holder
    is_victim = any(role.total.is_victim for role in job.roles_of(holder.worker, holder.thread))
    if not (is_victim and holder.chain and guess.is_most(culprit.indirect_ns, culprit.cost_ns)):
        return ""
    helper = holder.chain.threads[0]
    return advice.ON_A_FEEDER if helper == FEEDER else advice.on_a_helper(words.thread(helper))


def _delays_its_workers_batches(culprit: Culprit) -> bool:
    is_dataset = bool(culprit.workers) and culprit.holder.thread == "MainThread"
    return is_dataset and guess.is_most(culprit.indirect_ns, culprit.cost_ns)


def _takes_turns(job: Job, culprit: Culprit) -> bool:
    """Tells whether the threads that hold the GIL are the very ones whose waits cost the time."""
    holder = culprit.holder
    role = thread_role(culprit.holder.thread)
    via = holder.chain.via if holder.chain else []
    rows = job.roles_of(holder.worker, holder.thread)
    own_ns = sum(row.total.waited_ns for row in rows if row.total.is_victim)
    return holder.threads > 1 and (
        role in map(thread_role, via) or guess.is_most(own_ns, job.held_up_ns)
    )


def _grows_descriptor_table(job: Job, culprit: Culprit, part: Part) -> bool:
    if part.site.cause != "blocked":
        return False
    doublings = max(process.facts.descriptor_doublings for process in culprit.rank.processes)
    if part.site.syscall in _MAY_ADD_A_DESCRIPTOR:
        return 0 < part.cost_ns <= doublings * part.max_hold_ns * len(culprit.holders)
    return part.site.syscall in _ONLY_ADD_A_DESCRIPTOR


def _convoys(job: Job) -> Iterator[_Draft]:
    by_role: dict[Hashable, list[tuple[Culprit, Part]]] = defaultdict(list)
    for culprit in job.culprits:
        # The rest of a first call goes away with its imports.
        is_first_call = any(part.site.is_import for part in culprit.parts)
        for part in () if is_first_call else filter(is_convoy, culprit.parts):
            by_role[role_key(culprit.holder.worker, culprit.holder.thread)].append((culprit, part))
    for pairs in by_role.values():
        parts = [part for _, part in pairs]
        if not _is_notable(job, cost_ns := sum(part.cost_ns for part in parts), 0):
            continue
        top, part = max(pairs, key=lambda pair: pair[1].cost_ns)
        others = len({id(culprit) for culprit, _ in pairs if job.is_notable(culprit)} - {id(top)})
        work = "Python code" if part.site.cause == "python" else "short stretches of native code"
        fact = (
            f"{words.holder(top)} keeps the GIL busy with {work} {words.at(part.site)}, "
            f"which cost {words.duration(part.cost_ns if top.is_mixed else top.cost_ns)}"
        )
        fact += (
            ". It does the same at other lines." if others or part.cost_ns < 0.8 * cost_ns else "."
        )
        evidence, *remedies = _on_a_convoy(job, top, part, parts)
        yield _Draft("convoy", f"{fact} {evidence}".strip(), remedies, cost_ns, top)


def _on_a_convoy(job: Job, top: Culprit, part: Part, parts: list[Part]) -> list[str]:
    """Returns what was seen, and then the advice. `part` is the costliest of the `parts`."""
    cost_ns = sum(some.cost_ns for some in parts)
    is_a_poll = top.holder.chain and top.holder.chain.is_suspected
    if not is_a_poll and (remedy := _on_its_own_helper(job, top)):
        return ["", remedy]
    is_checking = guess.is_most(sum(some.checking_ns for some in parts), cost_ns)
    if is_checking or sum(some.testing_ns for some in parts) > guess.TESTING_SHARE * cost_ns:
        seen = (
            "Most of that thread's Python time goes to checks, so it looks like a loop that polls."
        )
        return [seen, advice.ON_POLLING]
    if _delays_its_workers_batches(top):
        return ["", advice.ON_A_WORKERS_BATCHES]
    if is_pin_memory(top.holder.thread) and not part.site.own_frame:
        return ["", advice.ON_PINNING_MANY_OBJECTS]
    remedy = advice.on_busy_code(part.site)
    if _takes_turns(job, top):
        return ["These threads take turns on the GIL, so that part is not parallel.", remedy]
    if not runs_to_the_interval(part):
        return ["Most of that is in holds too short for the switch interval to end.", remedy]
    interval_ns = top.rank.main.facts.switch_interval_ns
    seen = (
        "Most of that is in holds that last the whole switch interval, which a thread may have to "
        "sit through after each torch op and I/O call."
    )
    # Several busy threads would spend a short interval on passing the GIL among themselves.
    would_help = interval_ns > 1_000_000 and top.holder.threads == 1
    return [seen, remedy, advice.ON_THE_INTERVAL if would_help else ""]
