"""Groups blamed wait into holders: the threads of one role at one place in the code."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.indirect import Indirect
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.summary import Flame, FlameFrame, Holder
from gilmon.intervals import Coverage, Numbering, distinct, group, hold_of, max_by, sum_by
from gilmon.model import (
    Floats,
    FoldedBlame,
    Ints,
    NativeFrame,
    Process,
    Site,
    Spans,
    lasts_one_interval,
    user_frame,
)

# Under one line of the user's, a library line with less of the wait is not a holder of its own.
_MINOR_SHARE = 0.15
# The native stack is followed inwards for as long as it stands for this much of the wait.
_NATIVE_SHARE = 0.3
_FLAME_PATHS = 150
_BLOCKING_THREADS = 12
_LONGEST = 1  # Its column among the figures.


@dataclass
class Holders:
    holders: list[Holder]
    # For each piece of the process's blame, its holder, or -1 if it cost the victims nothing.
    of_piece: Ints
    # The same for each row of the contention's folded blame.
    of_folded: Ints
    flame: Flame


def find_holders(indirect: Indirect, process_index: int) -> Holders:
    contention, charges = indirect.wakes.contentions[process_index], indirect.charges[process_index]
    process, pieces, folded = contention.process, contention.process.blame, contention.folded_blame
    roles = [thread_role(thread.name) for thread in process.threads]
    thread_of_row = np.append(pieces.thread, folded.holder)
    site_of_row = np.append(pieces.site, folded.site)
    direct = np.append(contention.caused, folded.caused * contention.victims[folded.thread])
    cost = direct + charges.caused
    first, pair_of_row = group(Numbering[str]().of(roles)[thread_of_row], site_of_row)
    pairs = [
        (roles[thread], process.sites[site], caused)
        for thread, site, caused in zip(
            thread_of_row[first].tolist(),
            site_of_row[first].tolist(),
            sum_by(pair_of_row, cost, len(first)).tolist(),
            strict=True,
        )
    ]
    members = _places(pairs)
    holder_of_pair = np.full(len(pairs), -1)
    for index, rows in enumerate(members):
        holder_of_pair[rows] = index
    of_row = np.where(cost > 0, holder_of_pair[pair_of_row], -1)
    of_piece, of_folded = np.split(of_row, [len(pieces)])

    waits = Spans.join([contention.victim_waits, charges.waits])
    whole = _figures(process, waits, of_piece, len(members))
    brief = _folded_figures(folded[of_folded >= 0], of_folded[of_folded >= 0], len(members))
    figures = whole + brief
    figures[:, _LONGEST] = np.maximum(whole[:, _LONGEST], brief[:, _LONGEST])
    # A hold counts twice if both a whole wait and a folded one sat through it.
    most_held, most_holds = (
        sum_by(process.holds.thread, column, len(roles))
        for column in (process.holds.held, process.holds.count)
    )
    order = np.argsort(of_row, kind="stable")
    bounds = np.searchsorted(of_row[order], np.arange(len(members) + 1))
    holders = []
    for index, (held, longest, holds, wait_count, prompt) in enumerate(figures.tolist()):
        weighted = [pairs[pair][1:] for pair in members[index]]
        own = order[bounds[index] : bounds[index + 1]]
        threads, through = distinct(thread_of_row[own]), own[charges.caused[own] > 0]
        holders.append(
            Holder(
                pid=process.facts.pid,
                worker=process.facts.name if process.facts.is_worker else "",
                thread=common_name(process.threads[thread].name for thread in threads.tolist()),
                threads=len(threads),
                site=typical_site(weighted),
                caused_ns=float(direct[own].sum()),
                indirect_ns=float(charges.caused[own].sum()),
                detour=indirect.detour(charges.route[through], charges.caused[through]),
                held_ns=min(held, float(most_held[threads].sum())),
                max_hold_ns=longest,
                holds=min(max(round(holds), 1), round(most_holds[threads].sum())),
                waits=round(wait_count),
                waits_of_one_interval=round(prompt),
                caused_by_gc_ns=sum(caused for site, caused in weighted if site.cause == "gc"),
            )
        )
    names = _names_by_role(process)
    return Holders(holders, of_piece, of_folded, _flame([(names[r], s, c) for r, s, c in pairs]))


def _names_by_role(process: Process) -> dict[str, str]:
    names = defaultdict(list)
    for thread in process.threads:
        names[thread_role(thread.name)].append(thread.name)
    return {role: common_name(some) for role, some in names.items()}


def _places(pairs: list[tuple[str, Site, float]]) -> list[list[int]]:
    """Groups the rows of (thread's role, site, wait) by the user's line.

    One line of the user's can stand for a whole framework, so long calls at different lines of a
    library stay apart. Python code, which is spread thinly over many lines, does not.
    """
    lines: dict[Hashable, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, (thread, site, caused) in enumerate(pairs):
        if caused <= 0:
            continue
        frame = site.frame
        line = (frame.file, frame.line) if frame else (site.cause, site.native_call)
        apart = site.stack and site.cause != "python" and user_frame(site.stack)
        inner = (site.stack[0].file, site.stack[0].line) if apart else line
        lines[thread, line][inner].append(row)

    def weight(rows: list[int]) -> float:
        return sum(pairs[row][2] for row in rows)

    places = []
    for parts in lines.values():
        largest, *others = sorted(parts.values(), key=weight, reverse=True)
        total = sum(map(weight, parts.values()))
        places.append(largest)
        for rows in others:
            if weight(rows) < _MINOR_SHARE * total:
                largest.extend(rows)
            else:
                places.append(rows)
    return places


def _figures(process: Process, waits: Spans, holder_of_piece: Ints, count: int) -> Floats:
    """For each holder: time held, longest hold, holds, waits, and waits of one switch interval."""
    blamed = holder_of_piece >= 0
    hold = hold_of(process.holds, process.blame)
    # A hold is shared out by the sampled part of it, since nobody waited in the rest.
    sampled = sum_by(hold, process.blame.duration, len(process.holds))
    first, same = group(holder_of_piece[blamed], hold[blamed])
    holder, rows = holder_of_piece[blamed][first], hold[blamed][first]
    holds = process.holds[rows]
    held = holds.held * sum_by(same, process.blame.duration[blamed], len(first)) / sampled[rows]

    prompt = waits[lasts_one_interval(waits, process.facts.switch_interval_ns)]
    columns: list[Floats] = [
        sum_by(holder, held, count),
        max_by(holder, held / np.maximum(holds.count, 1), count),
        sum_by(holder, holds.count, count),
    ]
    middles = (process.blame.start + process.blame.duration // 2)[blamed][first]
    for some in (waits, prompt):
        waiting = Coverage(some)
        columns.append(sum_by(holder, waiting.level[waiting.stretch(middles)], count))
    return np.stack(columns, axis=1)


def _folded_figures(blame: FoldedBlame, holder: Ints, count: int) -> Floats:
    """The same from folded waits. Several victims may have sat through the same holds, so those
    of the victim that sat through the most are counted."""
    first, same = group(holder, blame.thread)
    held, holds = (
        max_by(holder[first], sum_by(same, column, len(first)), count)
        for column in (blame.caused, blame.holds)
    )
    waits, prompt = (sum_by(holder, c, count) for c in (blame.waits, blame.waits_of_one_interval))
    return np.stack((held, max_by(holder, blame.longest, count), holds, waits, prompt), axis=1)


def _heaviest(weighted: list[tuple[Site, float]], attribute: str) -> list[tuple[Site, float]]:
    """The sites that agree with most of the wait on this attribute."""
    totals: dict[object, float] = defaultdict(float)
    for site, caused in weighted:
        totals[getattr(site, attribute)] += caused
    best = max(totals, key=totals.__getitem__)
    return [(site, caused) for site, caused in weighted if getattr(site, attribute) == best]


def typical_site(weighted: list[tuple[Site, float]]) -> Site:
    for attribute in ("cause", "generation", "stack"):
        weighted = _heaviest(weighted, attribute)
    site = weighted[0][0]
    with_native = [(site, caused) for site, caused in weighted if site.native or site.syscall]
    if not with_native:
        return site
    with_native = _heaviest(with_native, "syscall")
    native = _heaviest_path([(site.native[::-1], caused) for site, caused in with_native])
    return Site(site.stack, native[::-1], site.cause, with_native[0][0].syscall, site.generation)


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


def _flame(named: list[tuple[str, Site, float]]) -> Flame:
    frames: Numbering[FlameFrame] = Numbering()
    paths: dict[tuple[int, ...], float] = defaultdict(float)
    ranked = sorted((pair for pair in named if pair[2] > 0), key=lambda pair: -pair[2])
    for position, (thread, site, caused) in enumerate(ranked):
        path = [
            FlameFrame("library" if frame.in_library else "user", frame.function, frame.place)
            for frame in site.stack[::-1]
        ]
        path += [FlameFrame("native", frame.function) for frame in site.native[::-1]]
        if site.cause == "gc":
            path.append(FlameFrame("gc", str(site.generation)))
        if position >= _FLAME_PATHS or not path:
            path = [FlameFrame("other" if path else "unknown")]
        paths[tuple(map(frames.number, (FlameFrame("thread", thread), *path)))] += caused
    return Flame(frames.in_order(), [(list(path), caused) for path, caused in paths.items()])


def who_blocks_whom(contention: Contention) -> list[tuple[str, str, float]]:
    threads, blame = contention.process.threads, contention.process.blame
    waits, folded, folded_blame = contention.waits, contention.folded_waits, contention.folded_blame
    waited = sum_by(waits.thread, waits.duration, len(threads))
    waited = (waited + sum_by(folded.thread, folded.waited, len(threads))) * ~contention.hidden
    by_role = _names_by_role(contention.process)
    names, role = [*by_role.values()], Numbering(*by_role).of(thread_role(t.name) for t in threads)
    waited = sum_by(role, waited, len(names))
    totals: Counter[tuple[str, str]] = Counter()
    worst = np.argsort(-waited, kind="stable")[:_BLOCKING_THREADS]
    for waiter in worst[waited[worst] > 0].tolist():
        own = folded_blame[role[folded_blame.thread] == waiter]
        caused = contention.caused_to(waits[role[waits.thread] == waiter])
        by_holder = sum_by(role[blame.thread], caused, len(names))
        by_holder += sum_by(role[own.holder], own.caused, len(names))
        for holder in np.flatnonzero(by_holder).tolist():
            totals[names[holder], names[waiter]] += round(by_holder[holder])
    return [(*pair, float(caused)) for pair, caused in totals.most_common(_BLOCKING_THREADS**2)]
