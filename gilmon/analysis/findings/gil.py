"""What to do about the GIL's worst holders. The tests follow each piece of advice."""

import sys
from collections import defaultdict
from collections.abc import Iterator

from gilmon.analysis.findings import words
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.results import CONTENDED_AT_ONCE_NS, Finding, Job
from gilmon.analysis.roles import thread_role
from gilmon.analysis.summary import Holder
from gilmon.model import Site

# A holder gets a finding if it caused this much of the wait, or a stall that is long by itself.
_NOTABLE_SHARE = 0.1
_MAX_FINDINGS = 5
# Native calls this short are part of ordinary Python work.
_BRIEF_HOLD_NS = 300_000
GC_ADVICE = (
    "The time goes into walking every live object. If most date from set-up, call `gc.freeze()` "
    "after it. If they are made later, `gc.set_threshold(700, 10, 1000)` makes full collections "
    "rare."
)
_ADVICE_IN_A_WORKER = (
    "A worker sends its batches from another thread, which needs that worker's GIL, so batches "
    "that are ready stay in the worker meanwhile. Spread the work over the batches, or use a call "
    "that releases the GIL."
)
# These never block for any other reason; the rest also wait for disks and peers.
_ONLY_ADD_A_DESCRIPTOR = (
    "dup",
    "dup2",
    "dup3",
    "socket",
    "socketpair",
    "pipe",
    "pipe2",
    "eventfd2",
    "memfd_create",
)
_FORKS = ("clone", "fork")
_MAY_ADD_A_DESCRIPTOR = ("fcntl", "open", "openat", "recvmsg", "accept", "accept4")


def gil_findings(job: Job) -> list[Finding]:
    if not job.is_contended:
        return []
    weighted = [*_long_holds(job), *_convoys(job), *_collections(job)]
    weighted.sort(key=lambda pair: -pair[0])
    return [finding for _, finding in weighted[:_MAX_FINDINGS]]


def _is_notable(job: Job, caused_ns: float, longest_ns: float) -> bool:
    share = job.share_of_wait(caused_ns)
    return share >= _NOTABLE_SHARE or (
        min(longest_ns, caused_ns) >= CONTENDED_AT_ONCE_NS and share >= 0.02
    )


def _is_convoy(culprit: Culprit) -> bool:
    """Python code gives the GIL up when asked. So does a loop of short native calls."""
    holder, cause = culprit.holder, culprit.holder.site.cause
    if holder.site.syscall in _FORKS:
        return False
    forced_out = culprit.waits_of_one_interval >= max(0.6 * culprit.waits, 5)
    brief = holder.held_ns < _BRIEF_HOLD_NS * holder.holds and (
        holder.cost_ns > 20 * holder.max_hold_ns or holder.max_hold_ns < 2 * _BRIEF_HOLD_NS
    )
    return cause == "python" or (cause in ("native", "dealloc") and (forced_out or brief))


def _long_holds(job: Job) -> Iterator[tuple[float, Finding]]:
    for culprit in job.culprits:
        site = culprit.holder.site
        if site.cause in ("gc", "unknown") or _is_convoy(culprit):
            continue
        if not _is_notable(job, culprit.cost_ns, culprit.max_hold_ns):
            continue
        fact = words.capitalized(
            f"{words.holder(culprit)} holds the GIL for up to "
            f"{words.duration(culprit.max_hold_ns)} {words.doing(site)}"
            f"{f' at {words.position(site.stack)}' if site.stack else ''}."
        )
        if _grows_descriptor_table(job, culprit):
            finding = Finding(
                "descriptor_table",
                f"{fact} The kernel stalls the call each time the process's table of file "
                "descriptors doubles. Grow it once, before training: "
                "`os.close(fcntl.fcntl(2, fcntl.F_DUPFD, N))`, with N above the number of files "
                "and shared tensors that will be open and below `ulimit -n`.",
            )
        elif site.cause == "dealloc":
            finding = Finding("large_free", f"{fact} {_advice_on_freeing(culprit)}")
        elif _delays_its_workers_batches(culprit):
            finding = Finding("long_hold", f"{fact} {_ADVICE_IN_A_WORKER}")
        else:
            finding = Finding("long_hold", f"{fact} {_advice_on_native_call(site)}")
        yield culprit.cost_ns, finding


def _delays_its_workers_batches(culprit: Culprit) -> bool:
    is_dataset = bool(culprit.workers) and culprit.holder.thread == "MainThread"
    return is_dataset and culprit.indirect_ns > culprit.cost_ns / 2


def _takes_turns(holder: Holder) -> bool:
    """Whether the threads that hold the GIL are the very ones that the victim waits for."""
    via = holder.detour.via if holder.detour else []
    return holder.threads > 1 and thread_role(holder.thread) in map(thread_role, via)


def _grows_descriptor_table(job: Job, culprit: Culprit) -> bool:
    holder = culprit.holder
    if holder.site.cause != "blocked":
        return False
    processes = job.ranks[culprit.members[0][0]].processes
    doublings = max(process.facts.descriptor_doublings for process in processes)
    if holder.site.syscall in _MAY_ADD_A_DESCRIPTOR:
        return doublings > 0 and holder.cost_ns <= doublings * holder.max_hold_ns
    return holder.site.syscall in _ONLY_ADD_A_DESCRIPTOR


def _advice_on_freeing(culprit: Culprit) -> str:
    if words.thread(culprit.holder.thread) != culprit.holder.thread:
        return (
            "It unmaps each batch that a worker sent, and the time grows with the batch's bytes. "
            "Send fewer: have the dataset return a narrow type (uint8 for images) and convert "
            "after the copy to the device."
        )
    return (
        "The last reference to something large goes away there, and the time grows with its "
        "size. Keep the buffer and reuse it, or make it smaller."
    )


def _advice_on_native_call(site: Site) -> str:
    if site.syscall in _FORKS:
        return (
            "A fork copies the page tables, so its time grows with the process's memory. Keep the "
            "children instead of making new ones; for a DataLoader, `persistent_workers=True`."
        )
    advice = "Make the call from another process, or give it less to do."
    if site.cause != "blocked":
        advice += (
            " If you split it into short calls, the stalls get shorter but their total may not."
        )
    if not site.native or not site.native[-1].library:
        return advice
    entry = site.native[-1]
    if entry.library.startswith(("libc.", "libc-")):
        return f"{advice} Through ctypes, use `CDLL`, which releases the GIL, and not `PyDLL`."
    in_python = entry.library.startswith(("python", "libpython"))
    if in_python or entry.library.partition(".")[0] in sys.stdlib_module_names:
        return f"{site.native_call} is part of Python and does not release the GIL. {advice}"
    return (
        f'{advice} For a bug report: "{entry.function} in {entry.library} keeps the '
        f"GIL ({words.native_chain(site)}). "
        'It should release it around any part that touches no Python objects."'
    )


def _convoys(job: Job) -> Iterator[tuple[float, Finding]]:
    by_thread: dict[str, list[Culprit]] = defaultdict(list)
    for culprit in filter(_is_convoy, job.culprits):
        by_thread[thread_role(culprit.holder.thread)].append(culprit)
    for culprits in by_thread.values():
        caused_ns, top = sum(culprit.cost_ns for culprit in culprits), culprits[0]
        if not _is_notable(job, caused_ns, 0):
            continue
        interval_ns = job.ranks[top.members[0][0]].main.facts.switch_interval_ns
        # A long hold passes through many lines, and each of them sees the same waits.
        prompt = min(sum(c.waits_of_one_interval for c in culprits), round(caused_ns / interval_ns))
        message = words.capitalized(
            f"{words.holder(top)} keeps the GIL busy, mostly at "
            f"{words.position(top.holder.site.stack)}, which cost {words.duration(caused_ns)}."
        )
        if _delays_its_workers_batches(top):
            message += f" {_ADVICE_IN_A_WORKER}"
        elif _takes_turns(top.holder):
            message += (
                " These threads take turns on the GIL, so that part of their work does not run in "
                "parallel. Give each a process of its own, or use calls that release the GIL."
            )
        elif prompt * interval_ns >= 0.5 * caused_ns:
            message += (
                " A thread that gives up the GIL, as it does for every torch op and I/O call, gets "
                f"it back only after the switch interval: {words.counted(prompt, 'reacquire')} x "
                f"{words.duration(interval_ns)}. Move that work to another process."
            )
            if interval_ns > 1_000_000:
                message += " Until then, `sys.setswitchinterval(0.0002)` shortens each wait."
        else:
            message += " Do less there, or move that work to another process."
        yield caused_ns, Finding("convoy", message)


def _collections(job: Job) -> Iterator[tuple[float, Finding]]:
    holders = [holder for rank in job.ranks for holder in rank.holders if holder.caused_by_gc_ns]
    worst = max(holders, key=lambda h: (h.site.cause == "gc", h.caused_by_gc_ns), default=None)
    caused_ns = sum(holder.caused_by_gc_ns for holder in holders)
    if worst is None or not _is_notable(job, caused_ns, worst.max_hold_ns):
        return
    generation = f" (generation {worst.site.generation})" if worst.site.cause == "gc" else ""
    place = f" at {words.position(worst.site.stack)}" if worst.site.stack else ""
    message = (
        f"Garbage collection{generation} cost {words.duration(caused_ns)} of waiting, up to "
        f"{words.duration(worst.max_hold_ns)} at a time. "
        f"{words.capitalized(words.thread(worst.thread))} "
        f"set it off{place}. {GC_ADVICE}"
    )
    yield caused_ns, Finding("gc", message)
