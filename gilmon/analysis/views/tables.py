"""A rank's holds, waits, blame and steps as plain columns, with the totals of its summary."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gilmon.analysis.summary import RankSummary
from gilmon.analysis.timeline import Costs
from gilmon.intervals import containing, group, max_by, rounded, sum_by
from gilmon.model import Floats, Ints, Spans, Steps
from gilmon.sites import Frame

Columns = dict[str, list[Any]]
# With None, pandas would make the numbers floats and leave the rows out of its groups.
_NOWHERE = Frame("", 0, "")
_TYPES: dict[str, type] = {
    **dict.fromkeys(("thread", "file", "function", "cause"), str),
    **dict.fromkeys(("victim", "start_up"), bool),
}


def tables_of(
    costs: Costs, summary: RankSummary, steps: Steps, counted: Steps
) -> Iterator[tuple[str, Columns]]:
    """`steps` are all of the rank's, and `counted` those that the summary has figures for."""
    timeline = costs.timeline
    threads = costs.threads

    def common(spans: Spans, duration: Floats | Ints) -> Columns:
        owners = spans.thread.tolist()
        return {
            "pid": [threads.process(thread).facts.pid for thread in owners],
            "rank": [summary.rank] * len(spans),
            "tid": [threads.all[thread].tid for thread in owners],
            "thread": [threads.all[thread].name for thread in owners],
            "start_ns": spans.start.tolist(),
            "end_ns": spans.end.tolist(),
            "duration_ns": _whole(duration),
            "step": np.append(steps.number, -1)[containing(steps, spans.start)].tolist(),
        }

    def places(sites: Ints) -> Columns:
        known = {site: timeline.sites[site].frame or _NOWHERE for site in set(sites.tolist())}
        frames = [known[site] for site in sites.tolist()]
        return {key: [getattr(f, key) for f in frames] for key in ("file", "line", "function")}

    def in_order(spans: Spans, wanted: Any) -> Ints:
        order = np.lexsort((spans.start, threads.process_of[spans.thread]))
        rows: Ints = order[wanted[order]]
        return rows

    rows = in_order(timeline.holds, ~threads.hidden[timeline.holds.thread])
    holds = timeline.holds[rows]
    yield "holds", common(holds, timeline.held_ns[rows]) | {"count": holds.count.tolist()}

    first, same = group(timeline.waits.lane, timeline.waits.origin)
    waits = replace(timeline.waits[first], end=max_by(same, timeline.waits.end, len(first)))
    rows = in_order(waits, ~threads.hidden[waits.thread])
    waits = waits[rows]
    columns = common(waits, sum_by(same, timeline.waits.ns, 0)[rows])
    columns |= {"count": waits.count.tolist(), "victim": threads.victims[waits.thread].tolist()}
    yield "waits", columns | places(waits.site)

    rows = in_order(timeline.causes, costs.direct + costs.indirect > 0)
    causes = timeline.causes[rows]
    columns = common(causes, costs.direct[rows]) | {"indirect_ns": _whole(costs.indirect[rows])}
    kinds = [timeline.sites[site].cause for site in causes.site.tolist()]
    yield "blame", columns | places(causes.site) | {"cause": kinds}

    early = summary.start_up.steps if summary.start_up else []
    figures = np.array([*early, *summary.steps.rows], np.int64).reshape(-1, 4)
    number, duration, waited, indirect = figures.T
    skipped = int(np.count_nonzero(steps.end <= summary.main.start))
    spans = Steps.join([steps[skipped : skipped + len(early)], counted])[: len(number)]
    columns = common(spans, duration) | {"step": number.tolist(), "gil_wait_ns": waited.tolist()}
    is_early = [row < len(early) for row in range(len(number))]
    yield "steps", columns | {"indirect_ns": indirect.tolist(), "start_up": is_early}


def with_types(columns: Columns) -> dict[str, Any]:
    """An empty list has no type of its own, so an empty array stands in for it."""
    return {
        name: values or np.empty(0, _TYPES.get(name, np.int64)) for name, values in columns.items()
    }


def _whole(nanoseconds: Floats | Ints) -> list[int]:
    """Rounds them so that the errors do not add up."""
    totals = rounded(np.cumsum(nanoseconds, dtype=np.float64))
    whole: list[int] = np.diff(totals, prepend=0).tolist()
    return whole
