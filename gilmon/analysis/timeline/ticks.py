"""Finds the sleeps that end on a tick, as those of a control loop or a rate limiter do.

Such a sleep shortens one for one as the work before it grows, so the ends stay evenly apart. A
sleep of a fixed length keeps its length instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline.sleeps import Sleeps
from gilmon.analysis.timeline.stalls import Weighted
from gilmon.intervals import containing, run_starts, split, sum_by, time_within
from gilmon.model import Floats, Holds, Ints, Spans


@dataclass(frozen=True)
class Ticks(Spans):
    """Each row is a sleep, and ends a cycle that `began` where the sleep before it ended."""

    began: Ints
    period: Ints
    # A loop that overruns its tick does not sleep, so a cycle can have several rounds of work.
    rounds: Ints
    # The cycle began with a wait for the GIL of this length.
    late: Ints

    @property
    def cycles(self) -> Spans:
        return Spans(self.thread, self.began, self.end)

    def gain(self, lost_ns: Floats) -> Floats:
        """Returns how much shorter each cycle would be if it had not lost that time.

        A loop that misses a tick and sleeps until the next loses more than it waited. The gain is
        negative where a loop makes up for an earlier cycle.
        """
        planned = self.rounds * self.period
        excess = self.end - self.began - planned
        work = self.start - self.began
        has_overrun = work > self.period
        would_fit = has_overrun & (work - lost_ns <= self.period)
        return np.minimum(
            excess, np.where(would_fit, excess, np.where(has_overrun, lost_ns, self.late))
        )


class _Fit(NamedTuple):
    cycles: int
    period: int
    sleeps: Sleeps


def find_ticks(sleeps: Sleeps, holds: Holds, holdups: Weighted, steps: Spans) -> Ticks:
    counts = np.bincount(sleeps.thread, minlength=1)
    slept = sum_by(sleeps.thread, sleeps.duration, 1) * (counts >= guess.FEWEST_TICKS)
    chosen = np.argsort(-slept)[: min(guess.MOST_THREADS_TIMED, np.count_nonzero(slept))]
    sleeps = sleeps[np.isin(sleeps.thread, [*chosen, *steps.thread[-1:]])]
    found = []
    for own in split(sleeps, sleeps.thread, len(counts)):
        if fits := [fit for some in _candidates(own, steps) for fit in _fits(some)]:
            found.append(_ticks(max(fits, key=lambda fit: fit.cycles), holds, holdups, steps))
    return Ticks.join(found)


def _candidates(sleeps: Sleeps, steps: Spans) -> Iterator[Sleeps]:
    """A thread has other sleeps too. Its ticks may be the longest of each step, or all that are
    above some length."""
    if len(sleeps) and sleeps.thread[0] in steps.thread[-1:]:
        step = containing(steps, sleeps.start)
        order = np.lexsort((-sleeps.duration, step))
        if len(longest := np.sort(order[run_starts(step[order])])) >= guess.FEWEST_TICKS:
            yield sleeps[longest]
    while len(sleeps) >= guess.FEWEST_TICKS:
        yield sleeps
        sleeps = sleeps[sleeps.duration >= 2 * sleeps.duration.min()]


def _fits(sleeps: Sleeps) -> list[_Fit]:
    """A loop counts its period from the last tick, or from when it next read the clock."""
    fits = []
    for began in (sleeps.end[:-1], (sleeps.end + sleeps.late)[:-1]):
        apart = sleeps.end[1:] - began
        has_room = sleeps.start[1:] - began < np.percentile(apart, 25)
        apart, lengths = apart[has_room], sleeps.duration[1:][has_room]
        if len(apart) < guess.FEWEST_TICKS - 1:
            continue
        period = int(np.median(apart))
        is_even = np.abs(apart - period) <= guess.tick_jitter_ns(period)
        if is_even.sum() < max(guess.ON_TIME_SHARE * len(apart), 3):
            continue
        # The cycles that are on time must show it by themselves, and the others must not undo that.
        evidence = min(
            _surprise(lengths[some]) - _surprise(apart[some]) for some in (is_even, slice(None))
        )
        # A pattern among a step's brief calls is no pace for the rest of its time.
        is_lasting = is_even.sum() * period >= guess.PACED_TIME_SHARE * np.ptp(sleeps.end)
        if is_lasting and evidence >= guess.ENOUGH_EVIDENCE:
            fits.append(_Fit(int(is_even.sum()), period, sleeps))
    return fits


def _surprise(times: Ints) -> float:
    """Tells how unlikely it is that they are all one time with noise, as a negative log-likelihood.
    The noise is Cauchy's, since any timer is far too late now and then."""
    error = np.abs(times - np.median(times))
    scale = max(np.median(error), guess.LEAST_JITTER_NS)
    return float(np.log(scale + error**2 / scale).sum())


def _ticks(fit: _Fit, holds: Holds, holdups: Weighted, steps: Spans) -> Ticks:
    sleeps = fit.sleeps
    began = np.append(min(sleeps.end[0] - fit.period, sleeps.start[0]), sleeps.end[:-1])
    awake = Spans(sleeps.thread, began, sleeps.start)
    is_plain = awake.duration <= fit.period

    def in_rounds(amounts: Floats | Ints) -> Floats:
        return amounts / max(float(np.median(amounts[is_plain])), 1e-9)

    def per_cycle(ends: Ints, counts: Ints) -> Ints:
        totals = np.append(0, np.cumsum(counts))
        return np.diff(totals[np.searchsorted(ends, np.append(began[0], sleeps.end))])

    step_ends = steps.end[steps.thread == sleeps.thread[0]]
    stepped = per_cycle(step_ends, np.ones(len(step_ends), np.int64))
    if np.median(stepped[is_plain]) >= 1:
        rounds = in_rounds(stepped)
    else:
        # Contention adds to the holds, and noise to the work, so the lesser count is the better.
        own = holds[holds.thread == sleeps.thread[0]]
        work = awake.duration - time_within(awake, holdups, holdups.weight)
        rounds = np.minimum(in_rounds(per_cycle(own.start, own.count)), in_rounds(work))
    most = np.rint((sleeps.end - began) / fit.period)
    rounds = np.maximum(np.minimum(np.floor(rounds + 0.5), most), 1)
    late = np.append(0, sleeps.late[:-1])
    return Ticks.of(sleeps.thread, sleeps.start, sleeps.end, began, fit.period, rounds, late)
