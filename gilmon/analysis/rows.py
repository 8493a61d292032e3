"""What makes one row of a report, and one part of a row."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from gilmon.sites import NativeFrame, Site, entry_point, library_frames, stage_frame

# The native stack is followed inwards for as long as it stands for this much of the wait.
_NATIVE_SHARE = 0.3
_WHOLE_SHARE = 0.1
# Calls that answer at once whether something has happened. They decide advice, and never blame.
_CHECK = re.compile(
    r"\b(empty|qsize|is_set|is_alive|done|ready|locked|query|is_completed|poll)\(0?\)"
)
# These do the work if there is any, so they are checks only in a thread that is seen to fail.
_TRY = re.compile(r"_nowait\(|\b(block|blocking)=False|\.(get|acquire)\(False\)")
_FAILURE = re.compile(r"(except|raise)\b.*(Empty|Full|BlockingIOError)")
_TEST = re.compile(
    r"(while|if|elif) [^-+*/%]+:|(while|if|elif|except)\b.*: *(pass|continue)|(try|except\b.*):"
    r"|while .*\b(time|monotonic|perf_counter)\(\).*:|pass|continue"
)

Weighted = list[tuple[Site, float]]


def row_key(role: str, site: Site) -> Hashable:
    return place_key(role, site), site.pause


def place_key(role: str, site: Site) -> Hashable:
    """A thread's role at one line of the user's, or else in one library loop. Collections are one
    row whoever sets them off, unless an import does, and so is each finalizer."""
    if site.is_collector and not site.is_import:
        return "gc"
    if site.is_finalizing and not site.is_import and (frame := stage_frame(site.stack)):
        return role, frame.file, frame.function
    if frame := site.own_frame:
        return role, frame.file, frame.line
    if entry := entry_point(site.stack):
        return role, entry.file, entry.function
    return role, site.cause, site.native_call


def part_key(site: Site) -> Hashable:
    """Python code is spread thinly over many lines, and an import over every kind of work. Long
    calls at different lines of a library stay apart."""
    if site.is_import:
        return "import"
    if site.cause == "gc":
        return "finalizer" if site.is_finalizing else "freeing" if site.native else "gc"
    if site.cause == "python" or not site.stack:
        return site.cause
    return site.stack[0].file, site.stack[0].line


def is_failure(site: Site) -> bool:
    return any(_FAILURE.match(frame.source) for frame in site.stack[:1])


def is_check(site: Site, fails: bool) -> bool:
    """Whether it asks if something has happened, and does not wait for it."""
    lines = [frame.source for frame in (*site.stack[:1], site.frame) if frame]
    return any(_CHECK.search(line) or (fails and _TRY.search(line)) for line in lines)


def is_test(site: Site) -> bool:
    """Whether it is the user's line and does nothing but branch."""
    code = site.stack[0].source.partition("#")[0].strip() if site.stack else ""
    return _TEST.fullmatch(code) is not None and not site.stack[0].in_library


def _total(weighted: Weighted) -> float:
    return sum(weight for _, weight in weighted)


def _heaviest(weighted: Weighted, key: Callable[[Site], Hashable]) -> Weighted:
    """The sites that agree on this with most of the wait."""
    if len(weighted) == 1:
        return weighted
    groups: dict[Hashable, Weighted] = defaultdict(list)
    for pair in weighted:
        groups[key(pair[0])].append(pair)
    return max(groups.values(), key=_total)


def typical_site(weighted: Weighted) -> Site:
    weighted = [pair for pair in weighted if pair[0].stack] or weighted
    for key in (
        lambda site: site.is_import and site.package,
        lambda site: (site.cause, site.generation, site.is_faulting),
        lambda site: tuple(frame.function for frame in library_frames(site.stack)[-1:]),
        lambda site: site.stack and (site.stack[0].file, site.stack[0].function),
        lambda site: site.stack,
    ):
        weighted = _heaviest(weighted, key)
    if not (with_native := [pair for pair in weighted if pair[0].native or pair[0].syscall]):
        return weighted[0][0]
    with_native = _heaviest(with_native, lambda site: (site.syscall, site.call))
    with_native = [pair for pair in with_native if pair[0].native] or with_native
    # A stack that was not followed to its end says less than one that was, unless that is a stray.
    whole = [pair for pair in with_native if not pair[0].hides_entry]
    if _total(whole) >= _WHOLE_SHARE * _total(with_native):
        with_native = whole or with_native
    native = _heaviest_path([(site.native[::-1], weight) for site, weight in with_native])
    return replace(with_native[0][0], native=native[::-1])


def _heaviest_path(paths: list[tuple[tuple[NativeFrame, ...], float]]) -> tuple[NativeFrame, ...]:
    needed = _NATIVE_SHARE * sum(weight for _, weight in paths)
    prefix: tuple[NativeFrame, ...] = ()
    while True:
        totals: dict[NativeFrame, float] = defaultdict(float)
        for path, weight in paths:
            if len(path) > len(prefix) and path[: len(prefix)] == prefix:
                totals[path[len(prefix)]] += weight
        best = max(totals, key=totals.__getitem__, default=None)
        if best is None or (prefix and totals[best] < needed):
            return prefix
        prefix += (best,)
