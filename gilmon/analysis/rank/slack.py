"""Takes off the waits on the path what a slower thread would absorb. Threads are numbered as in
`Wakes`."""

import numpy as np

from gilmon.analysis.rank.paths import Legs, Route
from gilmon.analysis.rank.places import PlacedBlocks
from gilmon.analysis.rank.replay import Replay, find_links, replay
from gilmon.analysis.rank.wakes import Wakes
from gilmon.analysis.rank.workloads import Workloads
from gilmon.analysis.roles import common_name
from gilmon.analysis.summary import Pace
from gilmon.intervals import max_by, min_by, sum_by
from gilmon.model import NOBODY, Floats, Mask, Spans


def discount(
    wakes: Wakes,
    workloads: Workloads,
    roots: PlacedBlocks,
    steps: Spans,
    routes: list[Route],
    waits: Legs,
) -> tuple[Floats, Pace]:
    """For each route the share of its `waits` that could be gained, and what keeps the rest."""
    windows = _windows(roots[roots.waker != NOBODY], steps, len(wakes.threads))
    links = find_links(wakes, len(steps))
    # A thread that reads a socket may be idle there until the trainer asks for something.
    is_certain = ~np.isin(links.waker, workloads.listeners)
    best = replay(wakes, workloads, links[is_certain], windows)
    cautious = best if is_certain.all() else replay(wakes, workloads, links, windows)
    is_pacer = _pacers(wakes, best)

    victim, thread = np.array([(r.victim, r.thread) for r in routes], np.int64).reshape(-1, 2).T
    brief = wakes.folded_waits
    own = _inside(windows, wakes.waits, 1) + _inside(windows, brief, brief.density)
    on_path = _inside(windows, Spans.of(victim[waits.route], waits.start, waits.end), waits.weight)
    # A victim's own waits always count, and use the gain up first.
    counted = own + np.clip(best.gain_ns - own, 0, on_path)
    excess = own + on_path - counted
    # The first step is outside the windows, and is taken to be like the others.
    excess *= len(steps) / (len(steps) - 1) if len(steps) > 1 else 1

    # The slowest thread's own waits are the last to be excused.
    lost, shares = sum_by(waits.route, waits.lost, len(routes)), np.ones(len(routes))
    for turn in (~is_pacer[thread], is_pacer[thread]):
        total = sum_by(victim[turn], lost[turn], len(windows))
        excused = np.minimum(excess, total)
        shares[turn] = 1 - (excused / np.maximum(total, 1))[victim[turn]]
        excess -= excused

    def name(threads: Mask) -> str:
        return common_name(list(map(wakes.name, np.flatnonzero(threads).tolist())) or [""])

    return shares, Pace(
        thread=name(is_pacer),
        excused_ns=float(lost @ (1 - shares)),
        absorbed_ns=float(np.maximum(counted - best.gain_ns, 0).sum()),
        possible_thread=name(_pacers(wakes, cautious)),
        perhaps_absorbed_ns=float(np.maximum(counted - cautious.gain_ns, 0).sum()),
    )


def _pacers(wakes: Wakes, result: Replay) -> Mask:
    role = sum_by(wakes.role, result.paced_ns, 1).argmax()
    pacers: Mask = (wakes.role == role) & (result.paced_ns > 0)
    return pacers


def _windows(blocks: PlacedBlocks, steps: Spans, count: int) -> Spans:
    """For each thread, the time from its first of these wakes to its last. The first step is left
    out, since a pipeline fills in it, and a quicker one gains that time just once."""
    start = min_by(blocks.thread, blocks.end, count)
    if len(steps) > 1:
        in_first = blocks[blocks.start < steps.end[0]]
        start = np.maximum(start, max_by(in_first.thread, in_first.end, count))
    end = max_by(blocks.thread, blocks.end, count)
    return Spans(np.arange(count), np.minimum(start, end), end)


def _inside(windows: Spans, spans: Spans, density: Floats | float) -> Floats:
    """For each thread, the total of its spans within its window."""
    own = windows[spans.thread]
    inside = np.minimum(spans.end, own.end) - np.maximum(spans.start, own.start)
    return sum_by(spans.thread, np.maximum(inside, 0) * density, len(windows))
