"""Chooses the part of a rank's time that a report is about: its window, less start-up."""

from dataclasses import dataclass

from gilmon.activities import TRIALS, Activity
from gilmon.analysis.summary import Selection, identity_of
from gilmon.analysis.timeline.clipping import clipped, with_facts_of, within
from gilmon.analysis.timeline.start_up import loop_start, serving_start
from gilmon.analysis.timeline.steps import find_steps, training_threads
from gilmon.intervals import FOREVER, Coverage
from gilmon.model import Mask, Rank, Steps


@dataclass(frozen=True)
class Stretch:
    rank: Rank
    # The first has the parts of steps at the two ends too.
    steps: Steps
    whole_steps: Steps
    training: Mask | None
    follows_start_up: bool


class Recording:
    """A whole rank, from which stretches are cut."""

    def __init__(self, rank: Rank, selection: Selection) -> None:
        self.rank = rank
        self.selection = selection
        self.steps = find_steps(rank)
        self.serving_start = None if len(self.steps) else serving_start(rank)

    def window(self) -> tuple[int, int] | None:
        """Returns the time that `--steps` and `--between` stand for, or None if the rank has
        nothing there. An open end is 0 or FOREVER."""
        main = self.rank.processes[0]
        steps = self.steps
        start, end = 0, FOREVER
        if (window := self.selection.window) is None:
            return start, end
        if (origin := window.origins.get(identity_of(main))) is None:
            return None
        first, after = window.steps
        if window.steps != (None, None):
            lowest = min(first or 0, FOREVER)
            limit = FOREVER if after is None else min(after, FOREVER)
            if not len(chosen := steps[(steps.number >= lowest) & (steps.number < limit)]):
                return None
            start = start if not first else int(chosen.start.min())
            end = end if after is None else int(chosen.end.max())
        since, until = (
            None if seconds is None else origin + round(min(seconds, FOREVER / 4e9) * 1e9)
            for seconds in window.seconds
        )
        start, end = max(start, since or 0), min(end, until or FOREVER)
        return (start, end) if max(start, main.start) < min(end, main.end) else None

    def start_up_end(self, start: int, end: int) -> int | None:
        """Returns None unless start-up ends in this window. From a given second, all counts."""
        main = self.rank.processes[0]
        window = self.selection.window
        if window and window.seconds[0] is not None:
            return None
        begins = self.serving_start or loop_start(main, self.steps)
        has_steps_left = not len(self.steps) or len(within(self.steps, begins, end))
        return begins if max(main.start, start) < begins < end and has_steps_left else None

    def cut(self, start: int, end: int, follows_start_up: bool = False) -> Stretch:
        rank = self.rank
        trials = Coverage(rank.processes[0].activities.of_kind(*TRIALS))
        steps = self.steps[2 * trials.within(self.steps) <= self.steps.duration]
        part = clipped(rank, start, end)
        # Start-up can end inside a step, which then counts from there.
        whole = within(
            steps[(steps.end <= end) & (follows_start_up | (steps.start >= start))], start, end
        )
        # A step with a gap in it would look calm, and may be several steps.
        unrecorded = Coverage(rank.processes[0].activities.of_kind(Activity.UNRECORDED))
        return Stretch(
            with_facts_of(part, rank) if self.selection.window else part,
            within(steps, start, end),
            whole[unrecorded.within(whole) == 0],
            training_threads(rank, steps) if len(steps) else None,
            follows_start_up,
        )
