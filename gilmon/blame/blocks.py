"""Keeps the times in which threads were blocked, within a budget.

Here `thread` and `waker` columns are the kernel's ids, and `site` is the number of a stack.
"""

from dataclasses import replace

import numpy as np

from gilmon.activities import Blocked
from gilmon.intervals import (
    following,
    group,
    hold_of,
    longest,
    max_by,
    min_by,
    rounded,
    run_starts,
    sum_by,
)
from gilmon.model import GRID_NS, NOBODY, Blocks, Floats, FoldedBlocks, Ints, Spans
from gilmon.spool import layout
from gilmon.spool.reader import BlockRecords

# With more blocks than this, all but the longest half are folded.
BLOCK_BUDGET = 40_000
# A sighting must stay in its own step, or a slow step would be put down to the usual lines.
_FINER_FOR_SIGHTINGS = 8
_FIRST_BUCKET_NS = 1 << 25
# A thread that does no more than this between a timeout and the same wait is still waiting.
_RETRY_NS = 1_000_000
# On busy cores the thread may also lose its core for some time slices when it gives up the GIL.
# Work without the GIL looks the same, but such a thread takes the GIL more often, or is away for
# longer.
_RETRY_HOLDS = 3
_RETRY_AWAY_NS = 20_000_000


class BlockLog:
    def __init__(self, start: int) -> None:
        self._start = start
        self._bucket_ns = _FIRST_BUCKET_NS
        self._whole = Blocks.empty()
        self._folded = FoldedBlocks.empty()
        # After one of these timeouts, the thread may still try again.
        self._timed_out = Blocks.empty()
        self._open = Blocks.empty()  # These blocks have not ended.

    def add(self, records: BlockRecords, holds: Spans, waits: Spans) -> tuple[Blocks, Blocks]:
        """Returns the blocks that these records end, and the sightings of a thread
        asleep. `holds` and `waits` are those of the GIL in the same time."""
        if not len(records):
            return Blocks.empty(), Blocks.empty()
        is_open = np.isin(records.waker, (layout.STILL_BLOCKED, layout.STILL_ON_DEVICE))
        on_device = np.isin(records.waker, (layout.ON_DEVICE, layout.STILL_ON_DEVICE))
        is_running = records.waker == layout.SEEN_RUNNING
        is_seen = (records.waker == layout.SEEN_ASLEEP) | is_running
        waker = np.where((records.waker == 0) | on_device | is_seen, NOBODY, records.waker)
        blocks = Blocks.of(
            records.tid,
            np.maximum(records.began, self._start),
            records.time,
            kind=np.select(
                (is_running, is_seen, on_device),
                (Blocked.RUNNING, Blocked.ASLEEP, Blocked.DEVICE),
                Blocked.LOCK,
            ),
            site=records.stack,
            waker=np.where(is_open, layout.STILL_BLOCKED, waker),
            lag=records.time - records.woken,
        )
        self._open = _last_of_each_thread(Blocks.join([self._open, blocks[~is_seen]]))
        self._open = self._open[self._open.waker == layout.STILL_BLOCKED]

        ended = blocks[~is_open & ~is_seen & (blocks.duration > 0)]
        seen = blocks[is_seen & (blocks.duration > 0)]
        self._fold(seen)
        self.keep(ended[ended.kind == Blocked.DEVICE])
        self.keep(self._with_retries_resolved(ended[ended.kind == Blocked.LOCK], holds, waits))
        return ended, seen[seen.kind == Blocked.ASLEEP]

    def _with_retries_resolved(self, ended: Blocks, holds: Spans, waits: Spans) -> Blocks:
        """Gives a block that timed out and was tried again the waker of the last try.

        A block whose last try is not known yet is held back.
        """
        if not len(ended):
            return ended
        blocks = Blocks.join([self._timed_out, ended])
        blocks = blocks[np.argsort(blocks.thread, kind="stable")]
        is_last = np.roll(run_starts(blocks.thread), -1)
        kind = blocks.kind.copy()
        same_place = ~np.roll(run_starts(blocks.thread, blocks.site), -1) & (blocks.site != 0)
        if len(rows := np.flatnonzero(same_place & (blocks.waker == NOBODY))):
            between = Spans(blocks.thread[rows], blocks.end[rows], blocks.start[rows + 1])
            held, count = _inside(between, holds)
            waited, _ = _inside(between, waits)
            spent = between.duration - waited
            is_idle = (count > 0) & (count <= _RETRY_HOLDS) & (held < _RETRY_NS)
            is_idle &= spent < np.minimum(blocks.duration[rows], _RETRY_AWAY_NS)
            kind[rows[(spent < _RETRY_NS) | is_idle]] = Blocked.RETRIED
        tries = np.flatnonzero((kind != Blocked.RETRIED) | is_last)
        last_try = tries[np.searchsorted(tries, np.arange(len(blocks)))]
        blocks = replace(blocks, kind=kind, waker=blocks.waker[last_try])
        is_undecided = is_last[last_try] & (blocks.waker == NOBODY)
        if is_undecided.sum() > BLOCK_BUDGET // 4:
            is_undecided &= is_last
        self._timed_out = blocks[is_undecided]
        return blocks[~is_undecided]

    def keep(self, blocks: Blocks) -> None:
        self._whole = Blocks.join([self._whole, blocks])
        if len(self._whole) > BLOCK_BUDGET:
            stays = longest(self._whole, BLOCK_BUDGET // 2)
            self._fold(self._whole[~stays])
            self._whole = self._whole[stays]

    def _fold(self, blocks: Blocks) -> None:
        if not len(blocks):
            return
        new = FoldedBlocks.of(**vars(blocks), count=1, blocked=blocks.duration)
        self._folded = _totals(FoldedBlocks.join([self._folded, new]), self._bucket_ns)
        recorded_ns = int(blocks.end.max()) - self._start
        while len(self._folded) > BLOCK_BUDGET // 2 and self._bucket_ns < recorded_ns:
            self._bucket_ns *= 2
            self._folded = _totals(self._folded, self._bucket_ns)

    def tables(self, until: int, activity: Spans) -> tuple[Blocks, FoldedBlocks]:
        """Returns the blocks as if every open one ended at `until`.

        An open block is left out if its thread has later `activity`, because its end was then lost
        to a full buffer.
        """
        goes_on = following(activity, self._open.thread, self._open.start + GRID_NS) >= 0
        still = self._open[~goes_on]
        still = Blocks.of(still.thread, still.start, until, still.kind, still.site, NOBODY)
        return Blocks.join([self._whole, self._timed_out, still[still.duration > 0]]), self._folded


def _inside(gaps: Spans, spans: Spans) -> tuple[Floats, Ints]:
    """Returns the total length and the number of the same thread's spans that lie in each gap."""
    order = np.argsort(gaps.start, kind="stable")
    gaps = gaps[order]
    gap = hold_of(gaps, spans)
    gap = np.where(spans.end <= np.append(gaps.end, 0)[gap], gap, -1)
    rows = order[gap[gap >= 0]]
    return sum_by(rows, spans.duration[gap >= 0], len(gaps)), np.bincount(rows, minlength=len(gaps))


def _last_of_each_thread(blocks: Blocks) -> Blocks:
    blocks = blocks[np.lexsort((blocks.end, blocks.thread))]
    return blocks[np.roll(run_starts(blocks.thread), -1)]


def _totals(rows: FoldedBlocks, bucket_ns: int) -> FoldedBlocks:
    """Adds up the rows by bucket. Sightings can overlap the thread's other blocks, so they get
    stretches of their own."""
    sighting = rows.kind * np.isin(rows.kind, (Blocked.ASLEEP, Blocked.RUNNING))
    widths = np.where(sighting, bucket_ns // _FINER_FOR_SIGHTINGS, bucket_ns)
    first, stretch = group(rows.start // widths, rows.thread, sighting)
    start, end = min_by(stretch, rows.start, len(first)), max_by(stretch, rows.end, len(first))
    first, same = group(stretch, rows.kind, rows.site, rows.waker)
    count, blocked = (rounded(sum_by(same, c, len(first))) for c in (rows.count, rows.blocked))
    return replace(
        rows[first],
        start=start[stretch[first]],
        end=end[stretch[first]],
        lag=np.zeros(len(first), np.int64),
        count=count,
        blocked=blocked,
    )
