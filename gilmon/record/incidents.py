"""Decides which stalls a monitor dumps, and has all ranks dump the same ones.

The ranks keep a numbered list of incidents in torch.distributed's store. Each looks for the next
entry now and then, and never waits there.
"""

import bisect
import json
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from gilmon.activities import ENDLESS_STEP_NS
from gilmon.errors import pass_on_interruption
from gilmon.record import ranks
from gilmon.record.helper_thread import HelperThread
from gilmon.record.step_ends import StepEnds

# Within `min_interval` of a dump, a stall is dumped only if it is this much worse.
_WORSE = 1.2
# A dump goes on for this long after its stall, or for two steps, so that all ranks end that step.
_AFTERMATH_SECONDS = 0.25
_USUAL_STEPS = 50
_FEWEST_STEPS = 5
_STEPS_BETWEEN_MEDIANS = 16
_POLL_SECONDS = 0.25
# All ranks together ask the store no more often than this in a second.
_MOST_POLLS = 500
_ANSWER_SECONDS = 1.0
_KEY = "gilmon/incidents/"


class Incident(NamedTuple):
    # These are in Unix time. A dump has the seconds up to the second.
    seen: float
    until: float
    stall_seconds: float
    what: str
    # All ranks' dumps have this in their names.
    stamp: str


class Steps:
    """Times the steps. Only `end` runs on the training thread."""

    def __init__(self, slow_step: float | None, on_slow: Callable[[float], None]) -> None:
        self.usual = 0.0
        self._on_slow = on_slow
        self._slow_step = slow_step
        self._ends = StepEnds()
        self._lengths: deque[float] = deque(maxlen=_USUAL_STEPS)
        self._ended_at = 0.0
        self._stuck_step = 0

    def end(self, optimizer: int | None) -> None:
        if not self._ends.ends_a_step(optimizer):
            return
        now, count = time.monotonic(), self._ends.count
        length, self._ended_at = now - self._ended_at, now
        if count == 1:
            self._lengths.clear()
            return
        self._lengths.append(length)
        is_slow = self._slow_step and self.usual and length >= self._slow_step * self.usual
        if count == _FEWEST_STEPS + 1 or count % _STEPS_BETWEEN_MEDIANS == 0:
            self.usual = statistics.median(self._lengths)
        if is_slow:
            self._on_slow(length)

    def stuck_for(self) -> float:
        """Returns, once, how long a step has lasted that may never end."""
        length = time.monotonic() - self._ended_at
        is_slow = self._slow_step and self.usual and length >= self._slow_step * self.usual
        if not is_slow or length < ENDLESS_STEP_NS / 1e9 or self._stuck_step == self._ends.count:
            return 0
        self._stuck_step = self._ends.count
        return length


class Board:
    """One rank's view of the list in the store."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._next: int | None = None

    def read(self, store: Any) -> list[Incident]:
        """Returns the new entries. The store outlives a restart, so old ones may be there."""
        if self._next is None:
            end = 1
            while store.check([f"{_KEY}{end}"]):
                end *= 2
            is_free = lambda number: not store.check([f"{_KEY}{number}"])  # noqa: E731
            self._next = max(bisect.bisect(range(end), False, key=is_free) - 1, 0)
        found = []
        while store.check([key := f"{_KEY}{self._next}"]):
            found.append(Incident(*json.loads(store.get(key))))
            self._next += 1
        return [incident for incident in found if incident.until > self._since]

    def post(self, store: Any, incident: Incident) -> None:
        """Of the ranks that post together, one wins."""
        store.compare_set(f"{_KEY}{self._next}", "", json.dumps(incident))


class Incidents:
    def __init__(
        self,
        min_interval: float,
        steps: Steps,
        look_for_stalls: Callable[[], None],
        on_news: Callable[[], None],
    ) -> None:
        self.due: deque[Incident] = deque()
        self._min_interval = min_interval
        self._steps = steps
        # The other ranks must hear of a stall also while this one is writing a dump.
        self._look_for_stalls = look_for_stalls
        self._on_news = on_news
        self._board = Board(time.time())
        self._latest: Incident | None = None
        self._worst = 0.0
        # These are this rank's stalls that the other ranks have not been told of.
        self._unposted: deque[Incident] = deque()
        self._has_lost_the_store = False
        # It has a thread of its own, because a call to a frozen host's store does not return.
        self._thread = HelperThread(self._exchange)

    def follow_the_job(self) -> None:
        self._has_lost_the_store = False
        if not self._thread.tid and not self._thread.is_stopping:
            self._thread.start("gilmon-ranks")
        self._thread.channel.wake()

    def stop(self) -> None:
        self._thread.stop(_ANSWER_SECONDS)
        self._take_alone(0)

    def note_stall(self, seconds: float, what: str) -> None:
        seen = time.time()
        stamp = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(seen))}-{int(seen % 1 * 1000):03}"
        until = seen + max(_AFTERMATH_SECONDS, 2 * self._steps.usual) * bool(self._thread.tid)
        incident = Incident(seen, until, seconds, what, stamp)
        if self._is_news(incident):
            self._unposted.append(incident)
            self._thread.channel.wake()

    def look(self) -> float | None:
        """Returns after how many seconds to look again, if a stall is still undecided."""
        is_in_a_job = self._thread.tid and not self._has_lost_the_store
        self._take_alone(_ANSWER_SECONDS if is_in_a_job else 0)
        return _ANSWER_SECONDS if self._unposted else None

    def _take_alone(self, after_seconds: float) -> None:
        for incident in list(self._unposted):
            if time.time() - incident.seen >= after_seconds and self._claim(incident):
                self._take(incident)

    def _claim(self, incident: Incident) -> bool:
        try:
            self._unposted.remove(incident)
        except ValueError:  # The other thread has dealt with it.
            return False
        return self._is_news(incident)

    def _is_news(self, incident: Incident) -> bool:
        if (latest := self._latest) is None:
            return True
        # A rank that was stuck notices its stall only after the others have told of it.
        if incident.seen <= latest.until:
            self._worst = max(self._worst, incident.stall_seconds)
            return False
        is_worse = incident.stall_seconds > _WORSE * self._worst
        return is_worse or incident.seen - latest.seen >= self._min_interval

    def _take(self, incident: Incident) -> None:
        self._latest, self._worst = incident, incident.stall_seconds
        self.due.append(incident)

    def _exchange(self) -> float | None:
        size = 1
        try:
            # The store is not kept, since that would keep its port in use after the job.
            if not self._has_lost_the_store and (job := ranks.from_process_group()):
                size = job.world_size or 1
                self._look_for_stalls()
                self._hear(job.store)
                for incident in list(self._unposted):
                    if self._is_news(incident):
                        self._board.post(job.store, incident)
                        self._hear(job.store)
                    if self._claim(incident):
                        self._take(incident)
            else:
                self._has_lost_the_store = True
        except Exception as error:
            pass_on_interruption(error)
            self._has_lost_the_store = True
        if self.due or self._unposted:
            self._on_news()
        return None if self._has_lost_the_store else poll_seconds(size)

    def _hear(self, store: Any) -> None:
        for incident in self._board.read(store):
            self._take(incident)


# The program's own random numbers must stay as they would have been.
_chance = random.Random()


def poll_seconds(ranks: int) -> float:
    return max(_POLL_SECONDS, ranks / _MOST_POLLS) * _chance.uniform(0.8, 1.2)
