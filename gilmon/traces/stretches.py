"""Draws the stretches of folded waits and of pauses."""

from collections.abc import Iterator

import numpy as np

from gilmon.intervals import (
    EndToEnd,
    containing,
    group,
    max_by,
    sum_by,
    union,
)
from gilmon.model import (
    NOBODY,
    FoldedBlame,
    FoldedWaits,
    Spans,
)
from gilmon.traces import events
from gilmon.traces.canvas import (
    FOLDED_ROW,
    PAUSE_ROW,
    PAUSING_ROW,
    Args,
    Canvas,
    Drawn,
    culprit,
    details_of,
    main_sites_of,
    numbers_as_text,
    tuples,
)
from gilmon.traces.schema import FOLDED_BLAME_COLUMNS, FOLDED_WAIT_COLUMNS


class StretchDrawing(Canvas):
    def __iter__(self) -> Iterator[Drawn]:
        process = self._process
        waits = process.folded_waits
        blame = process.folded_blame
        if not len(waits) and not len(blame):
            return
        is_pause = process.in_pause(waits.site)
        first, stretch = group(
            *(np.append(vars(waits)[c], vars(blame)[c]) for c in ("start", "thread"))
        )
        of_pause = (first < len(waits)) & np.append(is_pause, False)[np.minimum(first, len(waits))]
        in_pause = of_pause[stretch[len(waits) :]]
        yield from self._folded_waits(waits[~is_pause], blame[~in_pause], are_pauses=False)
        yield from self._folded_waits(waits[is_pause], blame[in_pause], are_pauses=True)
        yield from self._pausing(blame[in_pause])

    def _pausing(self, blame: FoldedBlame) -> Iterator[Drawn]:
        """Draws, on a row for each thread, the times in which it kept any other thread paused."""
        layout = EndToEnd(causes := Spans(blame.holder, blame.start, blame.end), len(self._tids))
        moved = layout.moved(causes)
        joined = union(moved)
        owner = containing(joined, moved.start)
        thread = max_by(owner, blame.holder, len(joined))
        spans = layout.moved_back(Spans(thread, joined.start, joined.end))
        sites = main_sites_of(owner, blame.site, blame.caused, len(joined))
        order = np.argsort(spans.start, kind="stable")
        spans = spans[order]
        sites = sites[order]
        details = {site: details_of(self._process.sites[site]) for site in set(sites.tolist())}

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            known = [details[site] for site in sites[some].tolist()]
            args = [own | more for own, more in zip(self._args(spans, some), known, strict=True)]
            return [
                f"{one.get('role', 'requester').title()}: {one['culprit']}" for one in known
            ], args

        return self._on_own_rows(events.PAUSING, spans, PAUSING_ROW, "pausing", describe)

    def _folded_waits(
        self, waits: FoldedWaits, blame: FoldedBlame, are_pauses: bool
    ) -> Iterator[Drawn]:
        """Draws a slice for each stretch, named after the site that caused most of its waiting."""
        both = Spans.join([waits, blame])
        first, stretch = group(both.start, both.thread)
        stretches = both[first]
        of_waits = stretch[: len(waits)]
        of_blame = stretch[len(waits) :]
        count = len(stretches)
        main_sites = main_sites_of(of_blame, blame.site, blame.caused, count)
        culprits = {site: culprit(self._process.sites[site]) for site in set(main_sites.tolist())}
        figures = {"waits": waits.count, "waited_ns": waits.waited}
        names = [f"Folded waits: {culprits[site]}" for site in main_sites.tolist()]
        if are_pauses:
            figures["spinning_ns"] = waits.waited * self._process.in_pause(waits.site, "spinning")
            holders = main_sites_of(of_blame, blame.holder + 1, blame.caused, count) - 1
            names = [
                self._pause_name(holder, site, culprits[site])
                for holder, site in tuples(holders, main_sites)
            ]
        totals = {key: sum_by(of_waits, c, count).astype(np.int64) for key, c in figures.items()}

        def describe(some: slice) -> tuple[list[str], list[Args]]:
            args = self._args(stretches, some, **totals)
            for key, table, owner, columns in (
                ("sites", waits, of_waits, FOLDED_WAIT_COLUMNS),
                ("blame", blame, of_blame, FOLDED_BLAME_COLUMNS),
            ):
                rows = np.flatnonzero((owner >= some.start) & (owner < some.stop))
                rows = rows[np.argsort(owner[rows], kind="stable")]
                numbers = (vars(table)[name][rows] for name in columns)
                for one, text in zip(
                    args,
                    numbers_as_text(owner[rows] - some.start, len(args), *numbers),
                    strict=True,
                ):
                    one[key] = text
            return names[some], args

        if are_pauses:
            return self._on_own_rows(events.PAUSE, stretches, PAUSE_ROW, "paused", describe)
        return self._on_own_rows(events.FOLDED, stretches, FOLDED_ROW, "folded", describe)

    def _pause_name(self, holder: int, site: int, place: str) -> str:
        if holder == NOBODY:
            return "Paused"
        role = self._process.sites[site].pause
        return f"Paused by {self._process.threads[holder].name} ({role}): {place}"
