"""Cuts a free-threaded interpreter's pauses into pieces, each with the thread that was in the way.

Here `thread` and `culprit` columns are the kernel's ids, and a culprit of 0 is unknown.
"""

from dataclasses import dataclass, replace

import numpy as np

from gilmon.intervals import following, gaps, intersect, min_by, run_starts
from gilmon.model import Ints, Spans
from gilmon.spool.layout import PauseKind
from gilmon.spool.reader import PauseRecords

# A queue at one lock is followed back through at most this many threads.
_MOST_HOPS = 16


@dataclass(frozen=True)
class Pieces(Spans):
    pause: Ints  # This is the row of the piece's pause.
    culprit: Ints
    kind: Ints


def pieces_of(pauses: PauseRecords, sightings: PauseRecords, of_sighting: Ints) -> Pieces:
    """Returns pieces that cover the pauses. `of_sighting` has the row of each sighting's pause."""
    order = np.lexsort((sightings.time, of_sighting))
    sightings = sightings[order]
    pause = of_sighting[order]
    is_named = sightings.culprit != 0
    is_at_lock = pauses.kind[pause] == PauseKind.AWAITS_LOCK

    # A stop has one requester, and of its laggards only the last decides how long it takes.
    culprit = np.zeros(len(pauses), np.int64)
    culprit[pause[is_named & ~is_at_lock]] = sightings.culprit[is_named & ~is_at_lock]
    culprit = np.where(
        pauses.kind == PauseKind.AWAITS_LOCK, 0, np.where(pauses.culprit, pauses.culprit, culprit)
    )
    whole = Pieces(
        pauses.tid, pauses.began, pauses.time, np.arange(len(pauses)), culprit, pauses.kind
    )

    # A lock can change hands while a thread waits for it. An owner is not always found at once, but
    # a stop of the world says nothing of the time before it.
    first_named = min_by(pause[is_named], np.flatnonzero(is_named), len(pauses))[pause]
    is_owner = (
        np.append(sightings.kind, 0)[np.minimum(first_named, len(pause))] == PauseKind.AWAITS_LOCK
    )
    counts = is_at_lock & ~(is_owner & (np.arange(len(pause)) < first_named))
    sightings = sightings[counts]
    pause = pause[counts]
    opens = run_starts(pause, sightings.culprit, sightings.kind)
    sightings = sightings[opens]
    pause = pause[opens]
    is_first = run_starts(pause)
    start = np.where(is_first, whole.start[pause], np.minimum(sightings.time, whole.end[pause]))
    end = np.where(np.roll(is_first, -1), whole.end[pause], np.roll(start, -1))
    seen = Pieces(sightings.tid, start, end, pause, sightings.culprit, sightings.kind)

    pieces = Pieces.join([whole[~np.isin(whole.pause, pause)], seen])
    is_unseen = (pieces.culprit == 0) & (pieces.kind == PauseKind.AWAITS_LOCK)
    return Pieces.join([pieces[~is_unseen], _by_wakers(pieces[is_unseen], pauses)])


def _by_wakers(pieces: Pieces, pauses: PauseRecords) -> Pieces:
    """Blames the thread that released the lock, except while it was waiting for a lock itself."""
    at_locks = pauses[pauses.kind == PauseKind.AWAITS_LOCK]
    at_locks = at_locks[np.argsort(at_locks.time, kind="stable")]
    # Time is reversed here, so that `following` finds the latest pause that had ended.
    latest = int(pauses.time.max(initial=0))
    ends = Spans.of(at_locks.tid, latest - at_locks.time)
    pieces = replace(pieces, culprit=pauses.culprit[pieces.pause])
    done = []
    for _ in range(_MOST_HOPS):
        rows = following(ends, pieces.culprit, latest - pieces.end + 1)
        resumed = np.append(at_locks.time, 0)[rows]
        has_waited = resumed > pieces.start
        done.append(replace(pieces, start=np.where(has_waited, resumed, pieces.start)))
        earlier = np.append(at_locks.culprit, 0)[rows]
        pieces = replace(pieces, end=resumed, culprit=earlier)[has_waited]
        if not len(pieces):
            break
    return Pieces.join([*done, replace(pieces, culprit=np.zeros(len(pieces), np.int64))])


def with_laggards(pieces: Pieces, lags: Pieces) -> Pieces:
    """Blames a stop of the world on whoever delays it, up to the time when the world has stopped.

    `lags` are the requesters' waits for those threads.
    """
    lags = lags[lags.culprit != 0].by_start()
    reach = np.append(0, np.maximum.accumulate(lags.end))[:-1]
    lags = replace(lags, start=np.maximum(lags.start, reach))
    lags = lags[lags.duration > 0]
    is_stopped = pieces.kind == PauseKind.STOPPED
    early, _, lag = intersect(pieces[is_stopped], lags)
    early = replace(early, culprit=lags.culprit[lag], kind=lags.kind[lag])
    late = intersect(pieces[is_stopped], gaps(lags))[0]
    pieces = Pieces.join([pieces[~is_stopped], early, late])
    pieces = replace(pieces, culprit=pieces.culprit * (pieces.culprit != pieces.thread))
    pieces = pieces[pieces.duration > 0]
    return pieces[np.lexsort((pieces.start, pieces.pause))]
