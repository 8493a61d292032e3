"""How figures, threads and places are put into words, the same in every message."""

import itertools
from collections.abc import Iterable, Sequence

from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.roles import common_name
from gilmon.analysis.summary import BlockedPlace, ThreadSummary
from gilmon.model import Frame, Site, is_pin_memory, user_frame

_NATIVE_FRAMES_SHOWN = 6
_HOPS_SHOWN = 5


def duration(nanoseconds: float) -> str:
    for unit, size, limit in (("µs", 1e3, 99.5e3), ("ms", 1e6, 999.5e6), ("s", 1e9, float("inf"))):
        if abs(nanoseconds) < limit:
            value = nanoseconds / size
            digits = 0 if abs(value) >= 9.95 or unit == "µs" else 2 if unit == "s" else 1
            return f"{value:,.{digits}f} {unit}" if value else "0"
    return "?"


def percent(share: float) -> str:
    return f"{100 * share:.{0 if abs(share) >= 0.0995 or share == 0 else 1}f}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranks(numbers: Iterable[int | None], limit: int = 8) -> str:
    """As in "rank 3" or "ranks 0-2, 7"."""
    known = sorted({number for number in numbers if number is not None})
    runs = []
    for _, pairs in itertools.groupby(enumerate(known), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    listed = ", ".join(runs[:limit]) + (", …" if len(runs) > limit else "")
    return f"rank{'s' if len(known) > 1 else ''} {listed}" if known else "the launcher"


def thread(name: str) -> str:
    return "the pin-memory thread" if is_pin_memory(name) else name


def holder(culprit: Culprit) -> str:
    return thread_in(common_name(culprit.workers or [""]), culprit.holder.thread)


def thread_in(worker: str, name: str) -> str:
    if not worker:
        return thread(name)
    return worker if name == "MainThread" else f"{name} in {worker}"


def chain(via: Sequence[str]) -> list[str]:
    names = list(map(thread, via))
    return (
        names
        if len(names) <= _HOPS_SHOWN
        else [*names[:2], f"{len(names) - 4:,} more", *names[-2:]]
    )


def awaited(place: BlockedPlace) -> str:
    """What a thread was doing there, as in "waiting for prefetch"."""
    if place.woken_by is None:
        return "asleep or in I/O" if place.on == "asleep" else "in a wait that no thread ended"
    waker = thread(place.woken_by)
    if place.on == "lock":
        return f"waiting for a lock that {waker} held"
    return f"waiting for {waker}" + " (inferred)" * (place.on == "callback")


def line(stack: Sequence[Frame]) -> str:
    return (user_frame(stack) or stack[0]).place if stack else "a place too brief to sample"


def victim(summary: ThreadSummary) -> str:
    return summary.name + " with the other training threads" * summary.has_company


def capitalized(sentence: str) -> str:
    """Only our own words get a capital; a name stays as it is."""
    return sentence[0].upper() + sentence[1:] if sentence.startswith(("the ", "rank")) else sentence


def doing(site: Site) -> str:
    if site.cause == "dealloc":
        torch_frees = any(frame.library.startswith(("libtorch", "libc10")) for frame in site.native)
        return "freeing tensors" if torch_frees else "freeing memory"
    return {
        "python": "running Python code",
        "native": "in native code",
        "blocked": f"blocked in {site.syscall}" if site.syscall else "blocked",
        "gc": "collecting garbage",
        "unknown": "at a place that no sample caught",
    }[site.cause]


def where(site: Site) -> str:
    """The native function and the line, as far as they are known."""
    native = f"generation {site.generation}" if site.cause == "gc" else site.native_call
    return ", ".join(filter(None, (native, site.frame.place if site.frame else "")))


def native_chain(site: Site) -> str:
    functions = [frame.function for frame in site.native_path]
    if len(functions) > _NATIVE_FRAMES_SHOWN:
        functions[3:-2] = ["…"]
    return " > ".join(functions)


def activity(site: Site) -> str:
    return f"{doing(site)} ({where(site)})" if where(site) else doing(site)


def position(stack: Sequence[Frame]) -> str:
    """The user's line and, if that is not the innermost, the library's."""
    if not stack:
        return ""
    own = user_frame(stack) or stack[0]
    inner = f" in {stack[0].function} ({stack[0].place})" if stack[0] != own else ""
    return f"{own.place}{inner}"
