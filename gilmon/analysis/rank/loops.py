"""Which threads run event loops, and why those froze."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gilmon.activities import COLLECTIONS
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.rows import Weighted, row_key, typical_site
from gilmon.analysis.summary import LagCause, LagKind, Loop
from gilmon.intervals import Coverage, Numbering, gaps, group, intersect, sum_by
from gilmon.model import (
    FREEZE_NS,
    UNKNOWN_SITE,
    EventLoop,
    Floats,
    Freezes,
    Ints,
    Mask,
    Process,
    Rank,
    Spans,
    Thread,
)
from gilmon.sites import Site

_CAUSES_KEPT = 10
# A library's loop in the background turns less often than this.
_BUSY_TURNS = 100
# A loop that is used in passing, say to upload the results, runs for less of the program's time.
_LASTING_SHARE = 0.25
_LEAST_START_UP_NS = 100_000_000


def _lasts(loop: EventLoop, process: Process) -> bool:
    after_imports_ns = process.end - process.start - process.facts.imports_ns
    return loop.end - loop.start >= _LASTING_SHARE * after_imports_ns


def _is_the_programs(thread: Thread, process: Process) -> bool:
    """Whether running this loop is what the program is for."""
    if (loop := thread.loop) is None:
        return False
    is_main = thread.tid == process.facts.pid and not process.facts.is_worker
    return loop.listened is not None or (is_main and _lasts(loop, process))


def serving_threads(process: Process) -> Mask:
    def serves(thread: Thread) -> bool:
        loop, is_worker = thread.loop, process.facts.is_worker
        is_busy = loop is not None and loop.turns >= _BUSY_TURNS and _lasts(loop, process)
        return _is_the_programs(thread, process) or (is_busy and not is_worker)

    return np.array(list(map(serves, process.threads)), bool)


def working_threads(process: Process) -> Mask:
    """All but those that were done before the program's loop began, such as a model's loaders."""
    pairs = ((thread, thread.loop) for thread in process.threads)
    starts = [loop.start for t, loop in pairs if loop and _is_the_programs(t, process)]
    if not starts or process.facts.gil_disabled:
        return np.ones(len(process.threads), bool)
    working, active = serving_threads(process), Spans.join([process.holds, process.waits])
    working[active.thread[active.end > min(starts)]] = True
    return working


def serving_start(rank: Rank) -> int | None:
    """When a server first listened, or else when the program's loop began. What came before, such
    as loading a model, kept no request waiting."""
    main = rank.processes[0]
    loops = [t.loop for p in rank.processes for t in p.threads if t.loop and _is_the_programs(t, p)]
    listened = [loop.listened for loop in loops if loop.listened is not None]
    # A block of the user's may begin inside a callback, and the loop is seen only after that.
    began = [loop.start for loop in loops if main.facts.is_whole_program]
    start = min(listened or began, default=main.start)
    is_long = main.start + _LEAST_START_UP_NS <= start < main.end
    return start if is_long and not main.facts.is_attached else None


@dataclass(frozen=True)
class _Shares(Spans):
    """Parts of freezes, each by one thread at one site."""

    freeze: Ints
    site: Ints
    lag: Floats
    held: Floats


def find_loops(contention: Contention, steps: Spans, has_start_up: bool) -> Iterator[Loop]:
    process, serving = contention.process, serving_threads(contention.process)
    for index, thread in enumerate(process.threads):
        if thread.loop and contention.victims[index]:
            rows = process.freezes[process.freezes.thread == index]
            # One of several workers may listen well after the first.
            since = max(thread.loop.start, (thread.loop.listened or 0) * has_start_up)
            rows = rows[rows.end > since]
            # Training that a callback runs, as in a notebook, is no freeze.
            ends = np.sort(steps.end[steps.thread == index])
            inside = np.searchsorted(ends, rows.end) - np.searchsorted(ends, rows.start)
            rows = rows[(inside < 2) & (_length(rows, contention) >= FREEZE_NS)]
            if len(rows) or serving[index]:
                ran_ns = thread.loop.end - since
                yield _loop(contention, index, rows, max(ran_ns, 1), bool(serving[index]))


def _length(freezes: Spans, contention: Contention) -> Ints:
    return freezes.duration - Coverage(contention.own_work).within(freezes)


def _loop(contention: Contention, index: int, rows: Freezes, ran_ns: int, serves: bool) -> Loop:
    process = contention.process
    first, freeze_of_row = group(rows.start)
    freezes, count = rows[first], len(first)
    length = _length(freezes, contention)
    sites = [*process.sites, Site(cause="gc")]  # The last is for a collection that had no sample.
    is_gc = np.array([site.cause == "gc" for site in sites], bool)

    def shared_out(lag: Floats | Ints, some: Mask, otherwise: int) -> _Shares:
        """Each freeze's `lag`, among the sites of these rows by how long each was seen."""
        own, freeze = rows[some], freeze_of_row[some]
        seen = sum_by(freeze, own.seen, count)
        rate, nowhere = (lag / np.maximum(seen, 1))[freeze], np.zeros(count)
        freeze = np.append(freeze, np.arange(count))
        return _Shares(
            **vars(Spans.of(np.full(len(freeze), index))),
            freeze=freeze,
            site=np.append(own.site, np.full(count, otherwise)),
            lag=np.append(rate * own.seen, lag * (seen == 0)),
            held=np.append(rate * own.held, nowhere),
        )

    waits = contention.waits[contention.waits.thread == index]
    folded = contention.folded_waits[contention.folded_waits.thread == index]
    by_others = _by_others(contention, index, intersect(waits, freezes)[0], freezes)
    kept = sum_by(by_others.freeze, by_others.lag, count)
    waited = Coverage.weighted((waits, 1), (folded, folded.density)).within(freezes)
    collections = process.activities.of_kind(*COLLECTIONS)
    elsewhen = gaps(Spans.join([waits, contention.own_work]))
    collections = intersect(collections[collections.thread == index], elsewhen)[0]
    collecting = np.clip(Coverage(collections).within(freezes), 0, np.maximum(length - kept, 0))
    rest = np.maximum(length - kept - collecting, 0)
    # A thread that has been handed a free GIL waits for a core, and the kernel counts that too.
    queued = np.minimum(np.maximum(freezes.run_queue, waited - kept), rest)

    own_gc = shared_out(collecting, is_gc[rows.site], len(sites) - 1)
    shares: dict[LagKind, _Shares] = {
        "callback": shared_out(rest - queued, ~is_gc[rows.site], UNKNOWN_SITE),
        "gil": by_others[~is_gc[by_others.site]],
        "gc": _Shares.join([by_others[is_gc[by_others.site]], own_gc]),
        "run_queue": shared_out(queued, np.zeros(len(rows), bool), UNKNOWN_SITE),
    }
    causes = [
        c for kind, some in shares.items() for c in _causes(kind, some, length, process, sites)
    ]
    return Loop(
        pid=process.facts.pid,
        worker=process.facts.name if process.facts.is_worker else "",
        thread=process.threads[index].name,
        serves=serves,
        ran_ns=max(ran_ns, int(length.sum())),
        freezes=count,
        longest_ns=int(length.max(initial=0)),
        lag_ns={kind: float(some.lag.sum()) for kind, some in shares.items()},
        causes=sorted(causes, key=lambda cause: -cause.harm)[:_CAUSES_KEPT],
    )


def _by_others(contention: Contention, index: int, waits: Spans, freezes: Spans) -> _Shares:
    """The holds that the loop's thread sat through, given its whole waits inside the freezes."""
    blame, folded = contention.process.blame, contention.folded_blame
    pieces, rows, _ = intersect(blame, waits)
    folded = folded[folded.thread == index]
    parts, folded_rows, _ = intersect(folded, freezes)
    spans = Spans.join([pieces, replace(parts, thread=parts.holder)])
    lag: Floats = spans.duration.astype(np.float64) * np.append(
        blame.density[rows], (folded.caused / np.maximum(folded.duration, 1))[folded_rows]
    )
    freeze = np.searchsorted(freezes.start, spans.start, "right") - 1
    site = np.append(pieces.site, parts.site)
    return _Shares(**vars(spans), freeze=freeze, site=site, lag=lag, held=lag)


def _causes(
    kind: LagKind, shares: _Shares, length: Ints, process: Process, sites: list[Site]
) -> Iterator[LagCause]:
    shares = shares[shares.lag > 0]
    first, same = group(shares.thread, shares.site)
    keys: Numbering[Hashable] = Numbering()
    weighted: dict[int, Weighted] = defaultdict(list)
    names: dict[int, set[str]] = defaultdict(set)
    cause_of = np.zeros(len(first), np.int64)
    for pair, lag in enumerate(sum_by(same, shares.lag, len(first)).tolist()):
        name, site = (
            process.threads[shares.thread[first[pair]]].name,
            sites[shares.site[first[pair]]],
        )
        cause = cause_of[pair] = keys.number(row_key(thread_role(name), site))
        weighted[cause].append((site, lag))
        names[cause].add(name)
    # A request that comes at a random moment of a freeze waits for half of it.
    harm = sum_by(cause_of[same], shares.lag * length[shares.freeze] / 2, len(weighted))
    for cause in np.argsort(-harm)[:_CAUSES_KEPT].tolist():
        own = shares[cause_of[same] == cause]
        by_freeze = sum_by(own.freeze, own.lag, len(length))
        role = thread_role(min(names[cause]))
        yield LagCause(
            kind=kind,
            thread=common_name(name for name in names[cause] if thread_role(name) == role),
            site=typical_site(weighted[cause]),
            lag_ns=float(own.lag.sum()),
            longest_ns=float(by_freeze.max()),
            freezes=int(np.count_nonzero(by_freeze)),
            harm=float(harm[cause]),
            keeps_gil=bool(2 * own.held.sum() > own.lag.sum()),
        )
