"""A monitor's figures, from the counts that the native core keeps."""

from __future__ import annotations

import itertools
import math
import os
import time
from _thread import RLock  # gevent's locks do not keep real threads apart.
from typing import TYPE_CHECKING, Any

from gilmon.errors import ignoring
from gilmon.record.extension import native

if TYPE_CHECKING:
    from gilmon._native import HolderRow
    from gilmon.record.top_holders import TopHolders

_Json = dict[str, Any]
_OWN_THREADS = (b"gilmon-dump", b"gilmon-ranks", b"gilmon-trials")


def _figures(totals: dict[str, int], prefix: str = "") -> dict[str, float]:
    times = {f"{prefix}{n}_ms": totals[f"{n}_ns"] / 1e6 for n in ("waited", "held", "max_wait")}
    return times | {f"{prefix}{name}": totals[name] for name in ("waits", "acquisitions")}


def overall(
    own: dict[str, int], everyone: dict[str, int], elapsed_ns: int, dropped: int
) -> dict[str, float]:
    return {
        "elapsed_ms": elapsed_ns / 1e6,
        "wait_percent": 100 * own["team_waited_ns"] / elapsed_ns,
        **_figures(own),
        **_figures(everyone, "all_"),
        "dropped_events": dropped,
    }


def _histogram(counts: list[int]) -> list[_Json]:
    bounds = [*(bound / 1000 for bound in native.WAIT_BOUNDS_US), math.inf]
    buckets = zip(bounds, itertools.accumulate(counts), strict=True)
    return [{"le_ms": bound, "count": count} for bound, count in buckets]


class Totals:
    def __init__(self) -> None:
        self._began_ns = time.monotonic_ns()
        self._lock = RLock()
        self._holders: TopHolders | None = None
        self._rows: list[HolderRow] = []
        self._is_adding = False

    def _ranked_holders(self) -> list[_Json]:
        """Adds the pending rows and returns the holders. A signal handler may read the totals in
        the middle of this; that inner call adds no rows, and leaves them pending."""
        if self._rows and not self._is_adding:
            try:
                self._is_adding = True
                rows, self._rows = self._rows, []
                with ignoring(ImportError):  # msgspec cannot be installed on Python 3.13t.
                    from gilmon.record.top_holders import TopHolders

                    self._holders = self._holders or TopHolders()
                    self._holders.add(rows)
            finally:
                self._is_adding = False
        return self._holders.ranked() if self._holders else []

    def read(self, rank: int | None) -> _Json:
        """Returns the totals, or raises RuntimeError if another thread has stopped the monitor."""
        whose = {"pid": os.getpid(), "rank": rank}
        with self._lock:
            threads, rows, dropped = native.read_totals()
            elapsed_ns = time.monotonic_ns() - self._began_ns
            self._rows += (row for row in rows if row["name"] not in _OWN_THREADS)
            holders = [whose | holder for holder in self._ranked_holders()]
        own = threads[0]
        threads = [thread for thread in threads if thread["name"] not in _OWN_THREADS]
        everyone = {
            name: (max if name.startswith("max") else sum)(t["totals"][name] for t in threads)
            for name in own["totals"]
        }
        return {
            **overall(own["totals"], everyone, elapsed_ns, dropped),
            "threads": [
                {
                    **whose,
                    "tid": thread["tid"] or None,
                    "name": thread["name"].decode(errors="replace"),
                    "threads": thread["threads"],
                    "victim": thread["is_victim"],
                    **_figures(thread["totals"]),
                    "wait_histogram": _histogram(thread["ended_waits"]),
                }
                for thread in threads
            ],
            "wait_histogram": _histogram(own["ended_waits"]),
            "holders": holders,
        }
