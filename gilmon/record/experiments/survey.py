"""Watches some steps, and says which trials they make worth trying."""

import bisect
import gc
import itertools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gilmon.analysis.roles import common_name, thread_role
from gilmon.record.experiments.trials import Trial
from gilmon.record.extension import native
from gilmon.spool import layout

_FEWEST_STEPS = 10
_SHORTEST_NS = 300_000_000
# So many slow steps show how often they come. It gives up on those after many steps and a long
# time, or after the most steps.
_FEWEST_SLOW_STEPS = 2.5
_MANY_STEPS, _LONGEST_NS, _MOST_STEPS = 60, 3_000_000_000, 1000
_SLOW_STEP = 1.5
# A smaller share of the time is not worth a trial.
_WORTHWHILE = 0.02
_MOST_HOLDERS = 3
# There is a convoy if this share of all waiting is in waits of about one switch interval.
_CONVOY_SHARE = 0.3
_INTERVALS = (0.001, 0.0002, 0.00005)
_LONG_COLLECTION_NS = 3_000_000
_COLLECTION_PERIODS = (10, 20, 50, 100)
# A GPU's queue takes about a third of this many launches.
_LAUNCHES_TO_FILL_A_QUEUE = 3000
# A trainer that is only a little quicker than its GPU takes this many times its lead to gain it.
_LEADS_TO_CATCH_UP = 6


def launches_to_catch_up(lead: int) -> int:
    return min(_LEADS_TO_CATCH_UP * lead or _LAUNCHES_TO_FILL_A_QUEUE, _LAUNCHES_TO_FILL_A_QUEUE)


@dataclass
class Seen:
    """What one rank saw. It goes to the first rank as JSON."""

    step_ns: float
    # The steps from one slow step to the next, and those that it takes to catch up with a GPU.
    rhythm: float
    device_lag: float
    # By the name of a role, this is the share of the time for which it may have held others up.
    holders: dict[str, float] = field(default_factory=dict)
    convoy: str = ""
    gc_share: float = 0
    gc_period: float = 1


class Survey:
    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.tids: dict[str, list[int]] = {}
        # This is the step in which the last long collection was.
        self.collected_in = 0
        self._collections: list[int] = []
        self._collecting_since = self._total_ns = 0
        self._device = native.device_progress()
        self._steps_on_device: set[int] = set()
        native.start_survey()
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._collecting_since = time.perf_counter_ns()
        elif self._collecting_since:
            self._collections.append(spent_ns := time.perf_counter_ns() - self._collecting_since)
            if spent_ns >= _LONG_COLLECTION_NS:
                self.collected_in = len(self.lengths)

    def _slow_steps(self) -> float:
        """Those that follow one another count as one, and a minor one counts for little."""
        usual = statistics.median(self.lengths)
        excess = [(ns - usual) * (ns > _SLOW_STEP * usual) for ns in self.lengths]
        runs = [sum(run) for _, run in itertools.groupby(excess, bool)]
        if sum(runs) < _WORTHWHILE * sum(self.lengths):
            return 0
        return sum(runs) ** 2 / sum(ns**2 for ns in runs)

    def add(self, length_ns: int, meetings: int) -> None:
        self.lengths.append(length_ns)
        self._total_ns += length_ns
        self._steps_on_device.add(meetings)

    def has_seen_enough(self, fewest: int) -> bool:
        if len(self.lengths) < max(fewest, _FEWEST_STEPS) or self._total_ns < _SHORTEST_NS:
            return False
        count = len(self.lengths)
        if count >= _MOST_STEPS or (count >= _MANY_STEPS and self._total_ns >= _LONGEST_NS):
            return True
        # Looking takes time, which grows with the steps.
        return count % (1 + count // 20) == 0 and not 0 < self._slow_steps() < _FEWEST_SLOW_STEPS

    def drop(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def end(self) -> Seen:
        self.drop()
        threads, rows, _ = native.end_survey()
        count, total_ns = max(len(self.lengths), 1), max(sum(self.lengths), 1)
        launched, _, lead = native.device_progress()
        launches = (launched - self._device[0]) % 2**32 / count
        meetings = len(self._steps_on_device - {self._device[1]})
        catching_up = launches_to_catch_up(lead) / max(launches, 1)
        lag = count / meetings if meetings and not lead else catching_up
        slow = self._slow_steps() if self.lengths else 0
        seen = Seen(total_ns / count, count / slow if slow else 1, lag if launches else 0)
        seen.gc_share = sum(self._collections) / total_ns
        if long_ones := sum(ns >= _LONG_COLLECTION_NS for ns in self._collections):
            seen.gc_period = count / long_ones
        if getattr(sys, "_is_gil_enabled", lambda: True)():
            self._add_holders(seen, threads, rows, total_ns)
        return seen

    def _add_holders(self, seen: Seen, threads: list[Any], rows: list[Any], total_ns: int) -> None:
        """A thread may also hold up one that the trainer needs, which no tally follows. So its
        holds count for half as long as others waited."""
        waited_ns = sum(thread["totals"]["waited_ns"] for thread in threads)
        names: dict[str, list[str]] = {}
        held: Counter[str] = Counter()
        others_waited: Counter[str] = Counter()
        for thread in threads[1:]:
            name = thread["name"].decode(errors="replace")
            # The main thread has to run the handlers of signals.
            if not (thread["is_victim"] or name.startswith("gilmon-") or name == "MainThread"):
                names.setdefault(role := thread_role(name), []).append(name)
                self.tids.setdefault(role, []).append(thread["tid"])
                held[role] += thread["totals"]["held_ns"]
                others_waited[role] = (
                    others_waited.get(role, waited_ns) - thread["totals"]["waited_ns"]
                )
        caused: Counter[str] = Counter()
        for row in rows:
            if not row["signs"] & layout.COLLECTING:
                caused[thread_role(row["name"].decode(errors="replace"))] += row["caused_ns"]
        for role, some in names.items():
            cost_ns = max(caused[role], min(held[role], others_waited[role]) / 2)
            if cost_ns >= _WORTHWHILE * total_ns:
                seen.holders[common_name(some)] = cost_ns / total_ns
        interval = sys.getswitchinterval()
        bucket = bisect.bisect(native.WAIT_BOUNDS_US, 1.05e6 * interval)
        turns = sum(thread["ended_waits"][bucket] for thread in threads)
        if seen.holders and turns * interval * 1e9 >= _CONVOY_SHARE * waited_ns:
            seen.convoy = max(seen.holders, key=seen.holders.__getitem__)


def worth_trying(ranks: list[Seen]) -> Iterator[Trial]:
    """Holding a thread back comes last, since its work then piles up for the steps that follow."""
    if convoy := next((seen.convoy for seen in ranks if seen.convoy), ""):
        shorter = (value for value in _INTERVALS if 2 * value <= sys.getswitchinterval())
        yield from (Trial("switch_interval", convoy, value) for value in shorter)
    if max(seen.gc_share for seen in ranks) >= _WORTHWHILE:
        yield Trial("gc_freeze")
        # No garbage is then kept for much longer than it is now.
        period = max(seen.gc_period for seen in ranks)
        if gc.isenabled():
            yield Trial("gc_in_step", "", min(_COLLECTION_PERIODS, key=lambda n: abs(n - period)))
    holders = sorted((pair for seen in ranks for pair in seen.holders.items()), key=lambda p: -p[1])
    by_role = {thread_role(name): name for name, _ in reversed(holders)}
    roles = list(dict.fromkeys(thread_role(name) for name, _ in holders))[:_MOST_HOLDERS]
    yield from (Trial("hold_back", by_role[role]) for role in roles)
