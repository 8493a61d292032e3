"""What makes one row of a report, one part of a row, and one fix."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gilmon.analysis import heuristics as guess
from gilmon.sites import (
    Frame,
    NativeFrame,
    Site,
    entry_point,
    library_frames,
    stage_frame,
    user_calls,
)

T = TypeVar("T")
Row = TypeVar("Row", bound=Struct)
WeightedSites = list[tuple[Site, float]]


class Fix(Struct, frozen=True, gc=False):
    """The work that one change removes: a function's, or with no name just one holder's."""

    file: str = ""
    function: str = ""
    # A fix has all that the function calls too, unless the function is the thread's own loop.
    is_loop: bool = False
    called_at: Frame | None = None
    # If the loop is only a guess, no more than the holder's own function is sure to go.
    is_sure: bool = True


def fix_of(site: Site, rest: list[Frame], is_task: bool) -> Fix:
    """A thread goes round a loop, and each call that it makes from there is one piece of work,
    however that is laid out. The loop is where the thread rests, or else its first function. A
    thread that `is_task` was started for one piece of work, and has no loop."""
    calls, is_called_back = user_calls(site.stack)
    if not calls or site.cause == "gc" or site.is_import or not site.own_frame:
        return Fix()
    depth = 0
    for frame, resting in zip(calls, rest, strict=False):
        if (frame.file, frame.function) != (resting.file, resting.function):
            break
        depth += 1
    is_sure = bool(depth) or is_task or is_called_back
    depth = depth if is_sure else 1
    called = calls[min(depth, len(calls) - 1)]
    caller = calls[depth - 1] if 0 < depth < len(calls) else None
    return Fix(called.file, called.function, depth == len(calls), caller, is_sure)


def grouped(rows: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def summed(rows: list[Row], *fields: str) -> Row:
    """Copies the first row, with the totals of all in these fields."""
    return replace(rows[0], **{name: sum(getattr(row, name) for row in rows) for name in fields})


def row_key(role: Hashable, site: Site) -> Hashable:
    return place_key(role, site), site.pause


def place_key(role: Hashable, site: Site) -> Hashable:
    """A row is a role at one line of the user's, or else in one library loop. Collections are one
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


def _total(weighted: WeightedSites) -> float:
    return sum(weight for _, weight in weighted)


def _heaviest(weighted: WeightedSites, key: Callable[[Site], Hashable]) -> WeightedSites:
    """Keeps the sites that agree on this with most of the wait."""
    if len(weighted) == 1:
        return weighted
    return max(grouped(weighted, lambda pair: key(pair[0])), key=_total)


def typical_site(weighted: WeightedSites) -> Site:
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
    if _total(whole) >= guess.WHOLE_STACK_SHARE * _total(with_native):
        with_native = whole or with_native
    native = _heaviest_path([(site.native[::-1], weight) for site, weight in with_native])
    return replace(with_native[0][0], native=native[::-1])


def _heaviest_path(paths: list[tuple[tuple[NativeFrame, ...], float]]) -> tuple[NativeFrame, ...]:
    needed = guess.NATIVE_FRAME_SHARE * sum(weight for _, weight in paths)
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
