"""Takes off the waits on the path what a slower thread would absorb. Threads are numbered as in
`Wakes`."""

from typing import NamedTuple

import numpy as np

from gilmon.analysis.rank.paths import Legs, Route
from gilmon.analysis.rank.replay import Replay, find_links, replay
from gilmon.analysis.rank.wakes import Wakes
from gilmon.analysis.rank.workloads import Workloads
from gilmon.analysis.roles import common_name
from gilmon.analysis.summary import Pace
from gilmon.intervals import max_by, run_starts, sum_by
from gilmon.model import Floats, Ints, Mask, Spans

_MOST_LINKS_AT_AN_END = 64
# A gain of less than this share of the waits on the path cannot be told from none.
_RESOLUTION = 0.05


class _Balance(NamedTuple):
    """For each victim, its two kinds of wait against what it gains in the replay."""

    own: Floats
    on_path: Floats
    gain: Floats
    is_pacer: Mask


def discount(
    wakes: Wakes, workloads: Workloads, steps: Spans, routes: list[Route], waits: Legs
) -> tuple[Floats, Pace]:
    """For each route the share of its `waits` that could be gained, and what keeps the rest."""
    victim, thread = np.array([(r.victim, r.thread) for r in routes], np.int64).reshape(-1, 2).T
    by_victim = Legs.over(Spans.of(victim[waits.route], waits.start, waits.end), 0, waits.weight)
    whole = wakes.waits[wakes.victims[wakes.waits.thread]]
    brief = wakes.folded_waits[wakes.victims[wakes.folded_waits.thread]]
    own = Legs.join([Legs.over(whole, 0, np.ones(len(whole))), Legs.over(brief, 0, brief.density)])
    links = find_links(wakes, workloads, len(steps))
    # A thread that reads a socket may be idle there until the trainer asks for something.
    is_certain = ~np.isin(links.waker, workloads.listeners)
    best = cautious = _balance(wakes, replay(wakes, workloads, links), steps, own, by_victim)
    if not is_certain.all():
        best = _balance(wakes, replay(wakes, workloads, links[is_certain]), steps, own, by_victim)
    # A victim's own waits always count, and use the gain up first.
    gained = np.clip(best.gain - best.own, 0, best.on_path)
    gained *= gained >= _RESOLUTION * best.on_path
    excess = best.on_path - gained
    counted = cautious.own + cautious.on_path * (1 - excess / np.maximum(best.on_path, 1))

    # The slowest thread's own waits are the last to be excused.
    lost, shares = sum_by(waits.route, waits.lost, len(routes)), np.ones(len(routes))
    for turn in (~best.is_pacer[thread], best.is_pacer[thread]):
        total = sum_by(victim[turn], lost[turn], len(excess))
        excused = np.minimum(excess, total)
        shares[turn] = 1 - (excused / np.maximum(total, 1))[victim[turn]]
        excess -= excused

    def name(threads: Mask) -> str:
        return common_name(list(map(wakes.name, np.flatnonzero(threads).tolist())) or [""])

    return shares, Pace(
        thread=name(best.is_pacer),
        excused_ns=float(lost @ (1 - shares)),
        absorbed_ns=float(np.maximum(best.own - best.gain, 0).sum()),
        possible_thread=name(cautious.is_pacer),
        perhaps_absorbed_ns=float(np.maximum(counted - cautious.gain, 0).sum()),
    )


def _balance(wakes: Wakes, run: Replay, steps: Spans, own: Legs, on_path: Legs) -> _Balance:
    """It is measured between two links of each victim's, and scaled up to all the steps. The first
    step and the last are left out: a pipeline fills and drains in them, which gains only once."""
    count, is_steady = len(wakes.threads), wakes.victims[run.thread]
    if len(steps):
        is_steady &= (run.start >= steps.end[0]) & (run.end <= steps.start[-1])
    run = run[is_steady]
    first, last = (run[rows] for rows in _troughs(run))
    windows = Spans(np.arange(count), *np.zeros((2, count), np.int64))
    windows.start[first.thread], windows.end[last.thread] = first.end, last.end
    gain = np.maximum(sum_by(first.thread, last.lead - first.lead, count), 0)

    # The waits outside a window are taken to be like those inside, unless they are far longer and
    # come after the first step.
    both = Legs.join([own, on_path])
    longest = max_by(both.thread, both.duration * (_overlap(windows, both) > 0), count)
    alike = both[(both.start < steps.end[:1].sum()) | (both.duration <= 2 * longest[both.thread])]
    own_ns, path_ns = (
        sum_by(w.thread, _overlap(windows, w) * w.weight, count) for w in (own, on_path)
    )
    scale = np.clip(sum_by(alike.thread, alike.lost, count) / np.maximum(own_ns + path_ns, 1), 1, 2)
    paced = sum_by(run.pacer, run.setback, count)
    is_pacer = (wakes.role == sum_by(wakes.role, paced, 1).argmax()) & (paced > 0)
    return _Balance(own_ns * scale, path_ns * scale, gain * scale, is_pacer)


def _troughs(run: Replay) -> tuple[Ints, Ints]:
    """For each thread, the rows of its least lead near its first link and near its last. A lead
    rises and falls as the thread turns from one worker to the next."""
    order = np.argsort(run.thread, kind="stable")
    thread = run.thread[order]
    before = np.arange(len(order)) - np.searchsorted(thread, thread)
    links = np.bincount(thread)[thread]
    near = np.clip(links // 6, 1, _MOST_LINKS_AT_AN_END)

    def least(rows: Ints) -> Ints:
        rows = rows[np.lexsort((run.lead[rows], run.thread[rows]))]
        return rows[run_starts(run.thread[rows])]

    # A pipeline of several workers is still filling in the first few.
    is_early = before // near == (links >= 6)
    return least(order[is_early]), least(order[before >= links - near])


def _overlap(windows: Spans, spans: Spans) -> Ints:
    """How much of each span lies in its thread's window."""
    own = windows[spans.thread]
    length: Ints = np.minimum(spans.end, own.end) - np.maximum(spans.start, own.start)
    return length.clip(0)
