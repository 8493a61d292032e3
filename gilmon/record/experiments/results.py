"""Turns the timed blocks into results, each with a 95% interval."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gilmon.record.experiments.survey import launches_to_catch_up
from gilmon.record.experiments.trials import Trial

_FEWEST_ROUNDS = 3
_USUAL_ROUNDS = 4
_MOST_ROUNDS = 30
_MOST_FAILURES = 2
# An interval is tight enough within this share of the gain, or else this share of the step.
_OF_THE_GAIN = 0.07
_OF_THE_STEP = 0.015
# No number of rounds shows a smaller share of the step, since a trial has side effects too. This
# also makes up for looking at the interval after each round.
_BIAS = 0.005
# A longer switch interval is kinder to the other threads, and is chosen if it gains this much.
_NEARLY_ALL = 0.95


class Step(NamedTuple):
    length_ns: int
    # It does not count if something went wrong in it, or in the one before.
    counts: bool
    launches: int
    met_the_device: bool
    # A trainer that waits for old events can be so many launches ahead. It is zero for others.
    lead: int


def mean_of(steps: list[Step], settling: int) -> tuple[float, int] | None:
    """Returns the mean of a block's steps and their number, unless too few of them count.

    A trainer may run ahead of its GPU, so only the time between two meetings with it is true. With
    no meeting, the first launches are left out, since they may only have filled its queue.
    """
    met = [row for row, step in enumerate(steps) if step.met_the_device and row + 1 >= settling]
    if len(met) > 1:
        timed = steps[met[0] + 1 : met[-1] + 1]
    else:
        launches = max(sum(step.launches for step in steps), 1)
        needed = launches_to_catch_up(steps[-1].lead if steps else 0)
        filling = needed * len(steps) // launches if launches > 1 else 0
        timed = steps[max(settling, filling) :]
    lengths = [step.length_ns for step in timed if step.counts]
    return (statistics.fmean(lengths), len(lengths)) if 2 * len(lengths) > len(timed) else None


def _student(freedom: int) -> float:
    """Returns the 97.5th percentile of Student's t, to within 1%."""
    return 1.96 + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3 + 1.8 / freedom**4


@dataclass
class Result:
    trial: Trial
    # Each round gives the mean plain step and the mean step under the trial.
    pairs: list[tuple[float, float]] = field(default_factory=list)
    steps: int = 0
    failures: list[str] = field(default_factory=list)
    impossible: str = ""
    # These are the share of a core that its threads got, without the trial and with it.
    shares: list[tuple[float, float]] = field(default_factory=list)
    grown_bytes: int = 0

    @property
    def before_ns(self) -> float:
        return statistics.fmean(before for before, _ in self.pairs)

    @property
    def gain_ns(self) -> float:
        return statistics.fmean(before - after for before, after in self.pairs)

    @property
    def error_ns(self) -> float:
        """It comes from the rounds, since neighbouring steps are not independent."""
        spread = statistics.stdev(before - after for before, after in self.pairs)
        return _student(len(self.pairs) - 1) * spread / math.sqrt(len(self.pairs))

    @property
    def obstacle(self) -> str:
        has_failed = len(self.failures) >= max(_MOST_FAILURES, len(self.pairs))
        return self.impossible or (self.failures[-1] if has_failed else "")

    @property
    def rounds_to_go(self) -> int:
        done = len(self.pairs)
        if self.obstacle or done < _FEWEST_ROUNDS:
            return 0 if self.obstacle else _USUAL_ROUNDS - done
        wanted_ns = max(_OF_THE_GAIN * self.gain_ns, _OF_THE_STEP * self.before_ns)
        needed = math.ceil(done * (self.error_ns / wanted_ns) ** 2)
        return max(min(max(needed, _USUAL_ROUNDS), _MOST_ROUNDS) - done, 0)

    @property
    def is_measured(self) -> bool:
        return not self.obstacle and len(self.pairs) >= _FEWEST_ROUNDS

    def fields(self, optimizer_steps: int, steps_needed: int) -> dict[str, Any]:
        """Returns those of an `Experiment`."""
        trial = self.trial
        fields = {"kind": trial.kind, "thread": trial.thread, "steps": self.steps}
        fields["steps_needed"] = steps_needed if self.rounds_to_go else 0
        if not self.is_measured:
            return fields | {"skipped": self.obstacle or "the run ended too soon"}
        if self.shares and (plain := sum(before for before, _ in self.shares)):
            fields["others_speed"] = sum(after for _, after in self.shares) / plain
        return fields | {
            "before_ns": self.before_ns,
            "after_ns": self.before_ns - self.gain_ns,
            "error_ns": self.error_ns + _BIAS * self.before_ns,
            "apply": trial.lines(optimizer_steps) or "",
            "grown_bytes": self.grown_bytes,
        }


def reported(results: list[Result]) -> list[Result]:
    """Keeps one of the switch intervals that were tried."""
    intervals = [result for result in results if result.trial.kind == "switch_interval"]
    if measured := [result for result in intervals if result.is_measured]:
        most = max(result.gain_ns for result in measured)
        # Where all gain nothing, choosing the best would be choosing the luckiest.
        sure = [r for r in measured if r.gain_ns >= max(_NEARLY_ALL * most, 2 * r.error_ns)]
        intervals = sure or measured[len(measured) // 2 :]
    return [*intervals[:1], *(r for r in results if r.trial.kind != "switch_interval")]
