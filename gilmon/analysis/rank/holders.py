"""Groups blamed wait into holders: one thread at one place in the code."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from gilmon.analysis.rank.waiting import Ledger
from gilmon.analysis.summary import Holder
from gilmon.intervals import Coverage, group, hold_of, max_by, sum_by
from gilmon.model import Floats, Ints, NativeFrame, Site, user_frame

# Under one line of the user's, a library line with less of the wait is not a holder of its own.
_MINOR_SHARE = 0.15
# The native stack is followed inwards for as long as it stands for this much of the wait.
_NATIVE_SHARE = 0.3
_FLAME_PATHS = 150
_BLOCKING_THREADS = 12


@dataclass
class Blame:
    holders: list[Holder]
    # For each piece of the process's blame, its holder, or -1 if it cost the victims nothing.
    holder_of_piece: Ints
    flame: list[tuple[str, float]]


def find_holders(ledger: Ledger) -> Blame:
    process, pieces = ledger.process, ledger.process.blame
    first, pair_of_piece = group(pieces.thread, pieces.label)
    pair_caused = sum_by(pair_of_piece, ledger.caused, len(first))
    pairs = [
        (process.threads[thread].name, process.sites[site], caused)
        for thread, site, caused in zip(
            pieces.thread[first].tolist(),
            pieces.label[first].tolist(),
            pair_caused.tolist(),
            strict=True,
        )
    ]
    members = _places(pairs)
    holder_of_pair = np.full(len(pairs), -1)
    for index, rows in enumerate(members):
        holder_of_pair[rows] = index
    holder_of_piece = np.where(ledger.caused > 0, holder_of_pair[pair_of_piece], -1)

    figures = _figures(ledger, holder_of_piece, len(members))
    holders = []
    for rows, (held, longest, holds, waits, prompt) in zip(members, figures, strict=True):
        weighted = [(pairs[row][1], pairs[row][2]) for row in rows]
        holders.append(
            Holder(
                pid=process.facts.pid,
                thread=pairs[rows[0]][0],
                site=_typical_site(weighted),
                caused_ns=sum(caused for _, caused in weighted),
                held_ns=held,
                max_hold_ns=longest,
                holds=round(holds),
                waits=round(waits),
                waits_of_one_interval=round(prompt),
                caused_by_gc_ns=sum(caused for site, caused in weighted if site.cause == "gc"),
            )
        )
    return Blame(holders, holder_of_piece, _flame(pairs))


def _places(pairs: list[tuple[str, Site, float]]) -> list[list[int]]:
    """Groups the rows of (thread's name, site, wait) by the user's line.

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


def _figures(ledger: Ledger, holder_of_piece: Ints, count: int) -> list[list[float]]:
    """For each holder: time held, longest hold, holds, waits, and waits of one switch interval."""
    process, blamed = ledger.process, holder_of_piece >= 0
    hold = hold_of(process.holds, process.blame)
    # A hold is shared out by the sampled part of it, since nobody waited in the rest.
    sampled = sum_by(hold, process.blame.duration, len(process.holds))
    first, same = group(holder_of_piece[blamed], hold[blamed])
    holder, rows = holder_of_piece[blamed][first], hold[blamed][first]
    holds = process.holds[rows]
    held = holds.value * sum_by(same, process.blame.duration[blamed], len(first)) / sampled[rows]

    waits = ledger.victim_waits
    intervals = waits.duration / max(process.facts.switch_interval_ns, 1)
    prompt = waits[(intervals >= 0.95) & (intervals <= 1.3)]
    columns: list[Floats] = [
        sum_by(holder, held, count),
        max_by(holder, held / np.maximum(holds.label, 1), count),
        sum_by(holder, holds.label, count),
    ]
    middles = (process.blame.start + process.blame.duration // 2)[blamed][first]
    for some in (waits, prompt):
        waiting = Coverage(some)
        columns.append(sum_by(holder, waiting.level[waiting.stretch(middles)], count))
    return np.stack(columns, axis=1).tolist()  # type: ignore[no-any-return]


def _heaviest(weighted: list[tuple[Site, float]], attribute: str) -> list[tuple[Site, float]]:
    """The sites that agree with most of the wait on this attribute."""
    totals: dict[object, float] = defaultdict(float)
    for site, caused in weighted:
        totals[getattr(site, attribute)] += caused
    best = max(totals, key=totals.__getitem__)
    return [(site, caused) for site, caused in weighted if getattr(site, attribute) == best]


def _typical_site(weighted: list[tuple[Site, float]]) -> Site:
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


def _flame(named: list[tuple[str, Site, float]]) -> list[tuple[str, float]]:
    paths: dict[str, float] = defaultdict(float)
    ranked = sorted((pair for pair in named if pair[2] > 0), key=lambda pair: -pair[2])
    for position, (thread, site, caused) in enumerate(ranked):
        # The first letter says what kind of frame it is: thread, user's, library's, native.
        labels = [
            f"{'L' if f.in_library else 'U'}{f.function} ({f.place})" for f in site.stack[::-1]
        ]
        labels += [f"N{frame.function}" for frame in site.native[::-1]]
        if site.cause == "gc":
            labels.append(f"Ngc, generation {site.generation}")
        if position >= _FLAME_PATHS or not labels:
            labels = ["Lother" if labels else "Lunknown"]
        paths["\n".join(label.replace("\n", " ") for label in (f"T{thread}", *labels))] += caused
    return list(paths.items())


def who_blocks_whom(ledger: Ledger) -> list[tuple[str, str, float]]:
    threads, waits = ledger.process.threads, ledger.waits[~ledger.hidden[ledger.waits.thread]]
    waited = sum_by(waits.thread, waits.duration, len(threads))
    totals: Counter[tuple[str, str]] = Counter()
    for waiter in np.argsort(-waited, kind="stable")[:_BLOCKING_THREADS].tolist():
        caused = ledger.caused_to(waits[waits.thread == waiter])
        by_holder = sum_by(ledger.process.blame.thread, caused, len(threads))
        for holder in np.flatnonzero(by_holder).tolist():
            totals[threads[holder].name, threads[waiter].name] += round(by_holder[holder])
    return [(*pair, float(caused)) for pair, caused in totals.most_common(_BLOCKING_THREADS**2)]
