"""What `gilmon top` knows: the last seconds of a followed job, and its recent stalls."""

import time
from pathlib import Path

from gilmon.analysis.findings.headline import unfollowed_worker
from gilmon.analysis.job.job import Job
from gilmon.analysis.summarize import summarize
from gilmon.analysis.summary import Selection
from gilmon.analysis.views.long_waits import LongWait, latest_long_waits
from gilmon.attach.following import Follower
from gilmon.attach.reading import read_job
from gilmon.attach.saving import save
from gilmon.blame.recording import Window
from gilmon.loading import build_job
from gilmon.model import Rank

WINDOW_SECONDS = 10
KEEP_SECONDS = 30
_STALLS_KEPT = 20
# Two readings of a recording may put the same moment this far apart.
_SLACK_NS = 2_000_000


def job_of(ranks: list[Rank], workers: bool = False) -> Job:
    return build_job([summarize(rank, Selection(workers=workers)) for rank in ranks], [])


def _are_the_same(one: LongWait, other: LongWait) -> bool:
    is_same_thread = (one.process.pid, one.thread.tid) == (other.process.pid, other.thread.tid)
    return is_same_thread and min(one.end, other.end) - max(one.start, other.start) > _SLACK_NS


class Watch:
    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self._stalls: list[LongWait] = []
        self._renewed_at = time.monotonic()

    def keep_up(self) -> None:
        self.follower.scan()
        if time.monotonic() - self._renewed_at >= KEEP_SECONDS:
            self._renewed_at = time.monotonic()
            self.follower.renew(KEEP_SECONDS)

    def look(self) -> tuple[Job, list[LongWait]]:
        since = time.time_ns() - WINDOW_SECONDS * 10**9
        return self.digest(read_job(self.follower, Window(since)))

    def digest(self, ranks: list[Rank]) -> tuple[Job, list[LongWait]]:
        for known in self._stalls:
            known.goes_on = False
        for rank in ranks:
            for stall in latest_long_waits(rank, _STALLS_KEPT):
                same = [known for known in self._stalls if _are_the_same(known, stall)]
                # The window may have cut off its beginning.
                stall.start = min([stall.start, *(known.start for known in same)])
                self._stalls = [*(known for known in self._stalls if known not in same), stall]
        self._stalls = sorted(self._stalls, key=lambda stall: -stall.end)[:_STALLS_KEPT]
        job = job_of(ranks)
        # The screen has no flag with which to ask for the workers.
        if not job.is_contended and unfollowed_worker(job):
            job = job_of(ranks, workers=True)
        return job, list(self._stalls)

    def save(self, path: Path) -> Path:
        return save(self.follower, path, 0, Window())[1]
