"""Finds the time that `--steps` and `--between` stand for in a rank."""

from gilmon.analysis.summary import Window, identity_of
from gilmon.intervals import FOREVER
from gilmon.model import Rank, Steps


def bounds(window: Window, rank: Rank, steps: Steps) -> tuple[int, int] | None:
    """None if the rank has nothing there. An open end is 0 or FOREVER."""
    main, start, end = rank.processes[0], 0, FOREVER
    if (origin := window.origins.get(identity_of(main))) is None:
        return None
    first, after = window.steps
    if window.steps != (None, None):
        numbers = steps.number
        lowest, limit = min(first or 0, FOREVER), FOREVER if after is None else min(after, FOREVER)
        if not len(chosen := steps[(numbers >= lowest) & (numbers < limit)]):
            return None
        start = start if not first else int(chosen.start.min())
        end = end if after is None else int(chosen.end.max())
    since, until = (
        None if seconds is None else origin + round(min(seconds, FOREVER / 4e9) * 1e9)
        for seconds in window.seconds
    )
    start, end = max(start, since or 0), min(end, until or FOREVER)
    return (start, end) if max(start, main.start) < min(end, main.end) else None
