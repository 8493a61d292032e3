"""How figures, threads and places are put into words, the same in every message."""

import itertools
import re
from collections.abc import Iterable, Sequence

from gilmon.analysis import heuristics as guess
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.job import Job
from gilmon.analysis.job.thread_roles import Member
from gilmon.analysis.roles import common_name
from gilmon.analysis.summary import BlockedPlace
from gilmon.analysis.timeline.kinds import KINDS
from gilmon.model import ProcessFacts, is_pin_memory
from gilmon.sites import Frame, Site, entry_point, last_name, telling_calls

_LONGEST_NAME = 60
_STANDARD_PACKAGE = re.compile(r"/python3[^/]*/(\w+)/")
_MODULES = re.compile(r"^([a-z_0-9]+::)+")
_NATIVE_FRAMES_SHOWN = 5
_HOPS_SHOWN = 5
_ROLES: dict[str | None, str] = {
    "requester": " with the world stopped",
    "laggard": " while a stop of the world waited for it",
    "owner": " with a lock held",
}
_CALLS_SHOWN = 4
_MANNERS = {
    "holding": "running with the GIL",
    "running": "running without the GIL",
    "asleep": "asleep or in I/O",
}


def duration(nanoseconds: float) -> str:
    for unit, size, limit in (("µs", 1e3, 99.5e3), ("ms", 1e6, 999.5e6), ("s", 1e9, float("inf"))):
        if abs(nanoseconds) < limit:
            value = nanoseconds / size
            digits = 0 if abs(value) >= 9.95 or unit == "µs" else 2 if unit == "s" else 1
            return f"{value:,.{digits}f} {unit}" if abs(nanoseconds) > 500 else "0"
    return "?"


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{100 * share:.{0 if abs(share) >= 0.0995 or share == 0 else 1}f}%"


def aside(text: str) -> str:
    return f" ({text})" if text else ""


def heading(text: str) -> str:
    return text[0].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranks(numbers: Iterable[int | None], limit: int = 8) -> str:
    """Names them, as in "rank 3" or "ranks 0-2, 7"."""
    known = sorted({number for number in numbers if number is not None})
    runs = []
    for _, pairs in itertools.groupby(enumerate(known), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    listed = ", ".join(runs[:limit]) + (", …" if len(runs) > limit else "")
    return f"rank{'s' if len(known) > 1 else ''} {listed}" if known else "the launcher"


def brief(name: str) -> str:
    """Cuts a name from the program to fit any layout."""
    name = " ".join(name.split())
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME * 2 // 3]}…{name[1 - _LONGEST_NAME // 3 :]}"


def place(frame: Frame) -> str:
    return f"{brief(frame.file_name)}:{frame.line}"


def thread(name: str) -> str:
    return "the pin-memory thread" if is_pin_memory(name) else brief(name)


def holder(culprit: Culprit) -> str:
    return thread_in(common_name(culprit.workers or [""]), culprit.holder.thread)


def thread_in(worker: str, name: str) -> str:
    if not worker:
        return thread(name)
    return brief(worker) if name == "MainThread" else f"{brief(name)} in {brief(worker)}"


def member(who: Member) -> str:
    company = " with the other training threads" if who.thread.has_company else ""
    return thread_in(who.worker, who.thread.name) + company


def of_rank(job: Job, rank: int | None, text: str) -> str:
    return capitalized(f"{ranks([rank])}: {text}") if job.is_distributed else text


def chain(via: Sequence[str]) -> list[str]:
    names = list(map(thread, via))
    return (
        names
        if len(names) <= _HOPS_SHOWN
        else [*names[:2], f"{len(names) - 4:,} more", *names[-2:]]
    )


def awaited(blocked: BlockedPlace) -> str:
    """Says what a thread was doing there, as in "waiting for prefetch"."""
    kind = KINDS[blocked.kind]
    return kind.woken.format(thread(blocked.woken_by)) if blocked.woken_by else kind.unwoken


def awaited_work(blocked: BlockedPlace) -> str:
    """Says what the awaited threads were busy with, if that was mostly one line."""
    if not (blocked.work and blocked.woken_by):
        return ""
    site = Site(blocked.work.stack)
    library = f" in {brief(site.package)}" if site.package else ""
    manner = _MANNERS[blocked.work.manner]
    return f" Meanwhile {thread(blocked.woken_by)} was mostly {manner}{library}, {at(site)}."


def line(stack: Sequence[Frame]) -> str:
    return place(frame) if (frame := Site(tuple(stack)).frame) else "a place that no sample caught"


def position_of(stack: Sequence[Frame]) -> str:
    return position(Site(tuple(stack)))


def task_of(stack: Sequence[Frame]) -> str:
    """Names work by the user's line, and by the outermost calls that tell what it is for."""
    site, frames = Site(tuple(stack)), telling_calls(stack)[:_CALLS_SHOWN]
    calls = " > ".join(brief(frame.function) for frame in frames)
    if site.own_frame or not calls:
        return f"at {line(stack)}" + f", under {calls}" * bool(calls)
    return f"in {calls}" + f" ({brief(frames[0].package)})" * bool(frames[0].package)


def mostly_at(site: Site | None) -> str:
    return f", mostly at {line(site.stack)}" if site and site.stack else ""


def capitalized(sentence: str) -> str:
    """Only our own words get a capital; a name stays as it is."""
    return sentence[0].upper() + sentence[1:] if sentence.startswith(("the ", "rank")) else sentence


def doing(site: Site) -> str:
    if site.is_import:
        return f"importing {brief(site.package or 'a module')}"
    if site.is_faulting:
        return "in major page faults"
    if site.is_finalizing:
        return "in a finalizer during garbage collection"
    if site.cause == "unknown" and site.stack:
        return "at work"
    if site.cause == "dealloc":
        torch_frees = any(frame.library.startswith(("libtorch", "libc10")) for frame in site.native)
        return "freeing tensors" if torch_frees else "freeing memory"
    return {
        "python": "running Python code",
        "native": "in JIT-compiled code" if site.is_generated else "in native code",
        "blocked": f"blocked in {brief(site.syscall)}" if site.syscall else "blocked",
        "gc": "collecting garbage",
        "unknown": "at a place that no sample caught",
    }[site.cause]


def native_call(site: Site) -> str:
    """Names it with its package, or else with its library if the function has no name."""
    if not site.native or site.is_import:
        return ""
    names = list(filter(None, site.native_call.split(" > ")))
    # The user knows the call that they wrote, whatever it is called inside.
    called = site.sure_call if site.native_entry and site.cause != "dealloc" else ""
    if called and last_name(called) not in names[0]:
        inside = _MODULES.sub("", names[0])
        fits = len(called) + len(inside) + 2 <= _LONGEST_NAME
        names[0] = f"{called if fits else last_name(called)}: {inside}"
    package = site.package
    if not package or not any(frame.package for frame in site.native):
        return " > ".join(map(brief, names or [site.native_path[0].library]))
    # The package's name says as much as its modules' do.
    names = [brief(_MODULES.sub("", name)) for name in names]
    package = brief(package)
    if not names or names[0].startswith(f"{package}."):
        return " > ".join(names) or package
    return " > ".join([f"{names[0]} {'by' if site.is_generated else 'in'} {package}", *names[1:]])


def library_loop(site: Site) -> str:
    """Names work with no line of the user's, as in "tensorboard's run in writer.py"."""
    if site.own_frame or (entry := entry_point(site.stack)) is None:
        return ""
    package = entry.package or "".join(_STANDARD_PACKAGE.findall(entry.file)[:1])
    owner = f"{brief(package)}'s " if package else ""
    return f"{owner}{brief(entry.function)} in {brief(entry.file_name)}"


def where(site: Site) -> str:
    """Returns the native function and the line, as far as they are known."""
    if site.is_collector and not site.is_import:
        return "" if site.pause else f"generation {site.generation}"
    is_spread = site.cause == "python" or site.is_import
    line = (is_spread and library_loop(site)) or (place(site.frame) if site.frame else "")
    return ", ".join(filter(None, (native_call(site), line)))


def native_chain(site: Site) -> str:
    """Names what was called, and the named functions inside it."""
    inner = site.native_path[1:] if site.native_entry else site.native_path
    names = [brief(_MODULES.sub("", frame.function)) for frame in inner if frame.is_named]
    if site.is_generated or site.is_import:
        names = []
    names = list(dict.fromkeys([native_call(site).partition(" > ")[0], *names]))
    if len(names) > _NATIVE_FRAMES_SHOWN:
        names[2:-1] = ["…"]
    return " > ".join(filter(None, names))


def activity(holder: str, culprit: Culprit) -> str:
    """Says what it did, as in "logger in native code (encoder_call, train.py:54)"."""
    site = culprit.site
    how_much = ""
    if culprit.is_mixed:
        how_much = (
            "mostly " if guess.is_most(culprit.parts[0].cost_ns, culprit.cost_ns) else "partly "
        )
    if site.is_collector and not site.is_import and culprit.holder.threads > 1:
        holder += " and other threads"
    detail = where(site)
    if site.cause == "python" and detail == library_loop(site) != "" and not site.is_import:
        busiest = site.stack[0].function
        entry = entry_point(site.stack)
        detail += f", most often in {brief(busiest)}" if entry and entry.function != busiest else ""
    role = _ROLES.get(site.pause, "")
    return f"{holder} {how_much}{doing(site)}{aside(detail)}{role}"


def without_a_core(culprit: Culprit) -> str:
    if culprit.holder.queued_share < guess.CORELESS_HOLDER_SHARE:
        return ""
    return (
        " For most of its holds that thread had lost its core, which is no fault of the line: give "
        "the process more cores, or that thread a higher priority."
    )


def fixed(culprit: Culprit) -> str:
    """Names the work that goes with it, as in "the call of `summarise()` at train.py:26"."""
    fix = culprit.holder.fix
    if fix.is_loop:
        return f"the code of `{brief(fix.function)}`"
    where = f" at {place(fix.called_at)}" if fix.called_at else ""
    return f"the call of `{brief(fix.function)}()`{where}"


def at(site: Site) -> str:
    loop = library_loop(site)
    return f"in {loop}" if loop and loop == position(site) else f"at {position(site) or line(())}"


def position(site: Site) -> str:
    """Returns the user's line and, for a single call that is not on it, the library's."""
    if site.frame is None:
        return ""
    innermost = site.stack[0]
    loop = library_loop(site)
    if site.cause == "python" or site.is_import:
        return loop or place(site.frame)
    if loop:
        return f"{place(innermost)}, under {loop}"
    inner = (
        f", inside {brief(innermost.function)} ({place(innermost)})"
        if innermost != site.frame
        else ""
    )
    return f"{place(site.frame)}{inner}"


def cores(facts: ProcessFacts, noun: str) -> str:
    """Says what a process may use, which under a quota need not be a whole number."""
    return f"{round(facts.cores, 2):g} {noun}{'' if facts.cores == 1 else 's'}"
