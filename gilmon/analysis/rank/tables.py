"""A rank's holds, waits, blame and steps as plain columns, with the totals of its summary."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gilmon.analysis.rank.clipping import clipped
from gilmon.analysis.rank.contention import Contention
from gilmon.analysis.rank.indirect import Charges, Indirect
from gilmon.analysis.rank.steps import find_steps
from gilmon.analysis.rank.summarize import contentions_of, counted_stretch
from gilmon.analysis.summary import RankSummary, Selection
from gilmon.intervals import Coverage, containing, group, rounded, sum_by
from gilmon.model import Floats, Ints, Process, Rank, Spans, Steps, Waits
from gilmon.sites import Frame

Columns = dict[str, list[Any]]
# Not None, for which pandas would make the numbers floats and leave the rows out of its groups.
_NOWHERE = Frame("", 0, "")


def tables_of_rank(
    rank: Rank, summary: RankSummary, selection: Selection
) -> Iterator[tuple[str, Columns]]:
    """Each kind of table comes at least once, so that even an empty one has its columns."""
    if rank.processes[0].end > summary.recorded_until:  # It is still being recorded.
        rank = clipped(rank, 0, summary.recorded_until)
    all_steps = find_steps(rank)
    stretch, _ = counted_stretch(rank, all_steps, selection)
    indirect = Indirect(contentions_of(stretch, selection), stretch.steps)
    for contention, charges in zip(indirect.wakes.contentions, indirect.charges, strict=True):
        rows = _Rows(contention.process, rank.number, all_steps)
        yield "holds", _holds(contention, rows)
        yield "waits", _waits(contention, rows)
        yield "blame", _blame(contention, charges, rows)
    yield (
        "steps",
        _steps(
            summary,
            all_steps,
            stretch.whole_steps,
            _Rows(rank.processes[0], rank.number, all_steps),
        ),
    )


class _Rows:
    def __init__(self, process: Process, rank: int | None, steps: Steps) -> None:
        self._process, self._rank, self._steps = process, rank, steps

    def common(self, spans: Spans, duration: Floats | Ints) -> Columns:
        threads = [self._process.threads[index] for index in spans.thread.tolist()]
        numbers = [*self._steps.number.tolist(), -1]
        return {
            "pid": [self._process.facts.pid] * len(spans),
            "rank": [self._rank] * len(spans),
            "tid": [thread.tid for thread in threads],
            "thread": [thread.name for thread in threads],
            "start_ns": spans.start.tolist(),
            "end_ns": spans.end.tolist(),
            "duration_ns": _whole(duration),
            "step": [numbers[row] for row in containing(self._steps, spans.start).tolist()],
        }

    def places(self, sites: Ints) -> Columns:
        known = {site: self._process.sites[site].frame for site in set(sites.tolist())}
        frames = [known[site] or _NOWHERE for site in sites.tolist()]
        return {
            name: [getattr(frame, name) for frame in frames]
            for name in ("file", "line", "function")
        }


def _whole(nanoseconds: Floats | Ints) -> list[int]:
    """Rounded so that the errors do not add up."""
    whole: list[int] = np.diff(
        rounded(np.cumsum(nanoseconds, dtype=np.float64)), prepend=0
    ).tolist()
    return whole


def _holds(contention: Contention, rows: _Rows) -> Columns:
    holds = contention.process.holds[~contention.hidden[contention.process.holds.thread]]
    held = holds.held - Coverage(contention.own_work).within(holds) * holds.density
    return rows.common(holds, held) | {"count": holds.count.tolist()}


def _waits(contention: Contention, rows: _Rows) -> Columns:
    pieces, folded = contention.waits, contention.folded_waits
    first, same = group(pieces.wait)
    whole = contention.process.waits[pieces.wait[first]]
    waits = Waits.join([whole, folded])
    waited: Floats = np.append(sum_by(same, pieces.duration, len(first)), folded.waited).astype(
        np.float64
    )
    count = np.append(np.sign(waited[: len(whole)]), folded.count).astype(np.int64)
    kept = np.flatnonzero(~contention.hidden[waits.thread])
    kept = kept[np.argsort(waits.start[kept], kind="stable")]
    return (
        rows.common(waits[kept], waited[kept])
        | {"count": count[kept].tolist(), "victim": contention.victims[waits.thread[kept]].tolist()}
        | rows.places(waits.site[kept])
    )


def _blame(contention: Contention, charges: Charges, rows: _Rows) -> Columns:
    process, folded = contention.process, contention.folded_blame
    holders = Spans.join([process.blame, replace(folded, thread=folded.holder)])
    blame = Waits(**vars(holders), site=np.append(process.blame.site, folded.site))
    direct = np.append(contention.caused, folded.caused * contention.victims[folded.thread])
    kept = np.flatnonzero(direct + charges.caused > 0)
    kept = kept[np.argsort(blame.start[kept], kind="stable")]
    return (
        rows.common(blame[kept], direct[kept])
        | {"indirect_ns": _whole(charges.caused[kept])}
        | rows.places(blame.site[kept])
        | {"cause": [process.sites[site].cause for site in blame.site[kept].tolist()]}
    )


def _steps(summary: RankSummary, steps: Steps, counted: Steps, rows: _Rows) -> Columns:
    figures, early = summary.steps, summary.start_up.steps if summary.start_up else []
    later = zip(figures.number, figures.duration, figures.gil_wait, figures.indirect, strict=True)
    number, duration, waited, indirect = np.array([*early, *later], np.int64).reshape(-1, 4).T
    skipped = int(np.count_nonzero(steps.end <= summary.main.start))
    return rows.common(
        Steps.join([steps[skipped : skipped + len(early)], counted])[: len(number)], duration
    ) | {
        "step": number.tolist(),
        "gil_wait_ns": waited.tolist(),
        "indirect_ns": indirect.tolist(),
        "start_up": [row < len(early) for row in range(len(number))],
    }
