"""Groups blamed wait into holders: the threads of one role at one place in the code."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.hold_figures import HoldFigures
from gilmon.analysis.rank.indirect import Indirect
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.rows import (
    Weighted,
    is_check,
    is_failure,
    is_test,
    part_key,
    row_key,
    typical_site,
)
from gilmon.analysis.summary import Flame, FlameFrame, Holder, Part
from gilmon.intervals import Numbering, distinct, group, integers, max_by, sum_by
from gilmon.model import Floats, Ints, Process, Spans
from gilmon.sites import Site

_PARTS_KEPT = 3
_FLAME_PATHS = 150
_BLOCKING_THREADS = 12


@dataclass
class Holders:
    holders: list[Holder]
    # For each piece of the process's blame, its holder, or -1 if it cost the victims nothing.
    of_piece: Ints
    # The same for each row of the contention's folded blame.
    of_folded: Ints
    by_thread: Floats  # The wait caused.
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
    numbers: Numbering[Hashable] = Numbering()
    keys = [(row_key(role, site), part_key(site)) if ns > 0 else None for role, site, ns in pairs]
    holder_of_pair = integers([numbers.number(key[0]) if key else -1 for key in keys])
    count, numbers = len(numbers.in_order()), Numbering()
    part_of_pair = integers([numbers.number(key) if key else -1 for key in keys])
    of_row, part_of_row = (
        np.where(cost > 0, of_pair[pair_of_row], -1) for of_pair in (holder_of_pair, part_of_pair)
    )
    figures = HoldFigures(contention, Spans.join([contention.victim_waits, charges.waits]))

    weighted: list[Weighted] = [[] for _ in numbers.in_order()]
    failing = {role for role, site, _ in pairs if is_failure(site)}
    fails = [False] * len(weighted)
    for part, (role, site, caused) in zip(part_of_pair.tolist(), pairs, strict=True):
        if part >= 0:
            weighted[part].append((site, caused))
            fails[part] = role in failing
    is_blamed = part_of_row >= 0
    in_whole = sum_by(
        part_of_row[is_blamed], (cost * figures.are_whole())[is_blamed], len(weighted)
    )
    parts: list[list[Part]] = [[] for _ in range(count)]
    holder_of_part = max_by(part_of_row[is_blamed], of_row[is_blamed], len(weighted))
    for holder, sites, row, whole_ns, has_failed in zip(
        holder_of_part.tolist(),
        weighted,
        figures.of(part_of_row, len(weighted)).tolist(),
        in_whole.tolist(),
        fails,
        strict=True,
    ):
        parts[holder].append(_part(sites, row, whole_ns, has_failed))

    # A hold counts twice if both a whole wait and a folded one sat through it.
    most_held, most_holds = (
        sum_by(process.holds.thread, column, len(roles))
        for column in (process.holds.held, process.holds.count)
    )
    order = np.argsort(of_row, kind="stable")
    bounds = np.searchsorted(of_row[order], np.arange(count + 1))
    holders = []
    for index, (held, longest, holds, _, _) in enumerate(figures.of(of_row, count).tolist()):
        own = order[bounds[index] : bounds[index + 1]]
        threads, through = distinct(thread_of_row[own]), own[charges.caused[own] > 0]
        # Collections have threads of several roles, and go by the name of the costliest.
        role = roles[sum_by(thread_of_row[own], cost[own], 0).argmax()]
        names = [process.threads[t].name for t in threads.tolist() if roles[t] == role]
        # A pause has no hold of the GIL to set a limit.
        no_limit = np.inf if process.sites[site_of_row[own[0]]].pause else 0
        holders.append(
            Holder(
                pid=process.facts.pid,
                worker=process.facts.name if process.facts.is_worker else "",
                thread=common_name(names),
                threads=len(threads),
                parts=_kept(parts[index]),
                caused_ns=float(direct[own].sum()),
                indirect_ns=float(charges.caused[own].sum()),
                detour=indirect.detour(charges.route[through], charges.caused[through]),
                held_ns=min(held, float(most_held[threads].sum()) + no_limit),
                max_hold_ns=longest,
                holds=round(min(max(holds, 1), most_holds[threads].sum() + no_limit)),
            )
        )
    by_role = _names_by_role(process)
    if process.facts.is_worker:
        by_role = {r: f"{name} in {thread_role(process.facts.name)}" for r, name in by_role.items()}
    flame = _flame([(by_role[role], site, caused) for role, site, caused in pairs])
    of_piece, of_folded = np.split(of_row, [len(pieces)])
    return Holders(holders, of_piece, of_folded, sum_by(thread_of_row, cost, len(roles)), flame)


def _part(sites: Weighted, figures: list[float], whole_ns: float, fails: bool) -> Part:
    held, longest, holds, waits, prompt = figures
    code = [
        (is_check(site, fails), is_test(site), ns) for site, ns in sites if site.cause == "python"
    ]
    return Part(
        site=typical_site(sites),
        cost_ns=sum(ns for _, ns in sites),
        held_ns=held,
        max_hold_ns=longest,
        holds=max(round(holds), 1),
        waits=round(waits),
        waits_of_one_interval=round(prompt),
        whole_intervals_ns=whole_ns,
        checking_ns=sum(ns for checks, _, ns in code if checks),
        testing_ns=sum(ns for checks, tests, ns in code if checks or tests),
    )


def _kept(parts: list[Part]) -> list[Part]:
    """The costliest, and the one with the longest hold."""
    longest = max(parts, key=lambda part: part.max_hold_ns)
    ranked = enumerate(sorted(parts, key=lambda part: -part.cost_ns))
    return [part for place, part in ranked if place < _PARTS_KEPT or part is longest]


def _names_by_role(process: Process) -> dict[str, str]:
    names = defaultdict(list)
    for thread in process.threads:
        names[thread_role(thread.name)].append(thread.name)
    return {role: common_name(some) for role, some in names.items()}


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
