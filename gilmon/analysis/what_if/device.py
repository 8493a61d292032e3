"""How much of each stall a GPU would give back, where the program's calls leave that open."""

from typing import NamedTuple

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import NO_FIX, Exposure, StepFigures
from gilmon.intervals import sum_by
from gilmon.model import Floats, Ints, Mask


class Caused(NamedTuple):
    """Rows of a step and a fix, with shares of all that held that step up."""

    step: Ints
    fix: Ints
    whole: Floats
    # The GPU would make up for the rest of the whole.
    best: Floats
    cautious: Floats


def caused_in(figures: StepFigures) -> Caused:
    count = len(figures.number)
    step, fix, exposure, ns = (np.array(column, np.int64) for column in figures.caused)
    whole = ns / np.maximum(sum_by(step, ns, count), 1)[step]
    best = cautious = whole * (exposure == Exposure.BARE)
    if (is_unknown := exposure == Exposure.UNKNOWN).any():
        held_up = np.sum([figures.gil_wait, figures.indirect, figures.delay], axis=0)
        # A wait that does not happen has no hand-off, so each cause has its share of that.
        waits = np.zeros((count, NO_FIX + 1))
        waits[step[is_unknown], fix[is_unknown]] = (whole * held_up[step])[is_unknown]
        bare_ns = held_up * sum_by(step, best, count)
        # A wait is free only if the wait for the GPU shrinks by as much. The step alone may stay as
        # long for another reason: the later a thread asks for the GIL, the less of a hold is left.
        most, _ = _costly_shares(waits, held_up + figures.device - bare_ns)
        _, least = _costly_shares(waits, np.subtract(figures.duration, figures.profiling) - bare_ns)
        # A trainer that runs ahead makes up for a longer step in the steps that follow.
        least = np.minimum(least * guess.is_most(figures.drained, count), most)
        best = best + whole * is_unknown * most[step, fix]
        cautious = cautious + whole * is_unknown * least[step, fix]
    return Caused(step, fix, whole, best, cautious)


def _costly_shares(waits: Floats, lengths: Floats) -> tuple[Floats, Floats]:
    """Returns the most and the least share of each of these waits that its step would gain.

    A step grows with a wait ever more steeply, as the GPU's queue runs out. So the slope that the
    steps show bounds the gain. It is fitted for all fixes at once, since one may wait for another.
    """
    most, least = np.ones(waits.shape), np.zeros(waits.shape)
    fixes = np.flatnonzero(waits.any(axis=0))
    if not len(fixes) or len(lengths) < guess.FEWEST_STEPS_TO_FIT + len(fixes):
        return most, least
    # The first step may have set-up in it, and any other may have lost its core. One that waited
    # far longer than the rest would pull the fit to itself.
    waited = waits.sum(axis=1)
    is_usual = waited <= guess.ALIKE_FACTOR * np.percentile(waited[waited > 0], 90)
    # So would the few that waited least: a call that is slow by chance makes a wait look hidden.
    may_count = np.arange(len(waited)) > 0
    may_count[np.argsort(waited, kind="stable")[: guess.too_few_to_fit(len(waited))]] = False
    is_usual &= may_count
    for _ in range(2):
        _, _, excess = _fitted(waits[:, fixes], lengths, is_usual)
        is_usual = may_count & (abs(excess) <= guess.unusual_excess_ns(np.median(abs(excess))))
    slopes, errors, excess = _fitted(waits[:, fixes], lengths, is_usual)
    # Whatever a step takes beyond the fit may be the cost of its waits after all.
    unexplained = ~is_usual * excess.clip(0) / np.maximum(waited, 1)
    for fix, slope, error in zip(fixes.tolist(), slopes.tolist(), errors.tolist(), strict=True):
        if guess.is_slope_credible(slope + error):
            highest, lowest = np.clip((slope + error, slope - error), 0, 1)
            own = waits[:, fix]
            steady = np.minimum(np.percentile(own[is_usual], 5) / np.maximum(own, 1), 1)
            below = guess.doubt_below_the_waits_seen(highest)
            most[:, fix] = np.minimum((1 - steady) * highest + steady * below + unexplained, 1)
            # The steps gain at least what they are longer than those that waited least.
            calmest = is_usual & (own <= np.percentile(own[is_usual], 10))
            doubt = guess.STANDARD_ERRORS * excess[is_usual].std() / np.sqrt(calmest.sum())
            longer = lowest * (own[is_usual].mean() - own[calmest].mean()) - excess[calmest].mean()
            least[is_usual, fix] = np.clip((longer - doubt) / max(own[is_usual].mean(), 1), 0, 1)
    return most, least


def _fitted(waits: Floats, lengths: Floats, rows: Mask) -> tuple[Floats, Floats, Floats]:
    """Fits the lengths of these rows. Returns the slopes, their errors, and each step's excess."""
    x, y = waits - waits[rows].mean(axis=0), lengths - lengths[rows].mean()
    squares = x[rows].T @ x[rows]
    # A wait that never varies gets a huge error this way, and not an undefined one.
    inverse = np.linalg.inv(squares + np.diag(1 + 1e-9 * squares.diagonal()))
    slopes = inverse @ x[rows].T @ y[rows]
    excess = y - x @ slopes
    noise = np.sqrt((excess[rows] ** 2).sum() / max(rows.sum() - len(slopes) - 1, 1e-9))
    errors = guess.STANDARD_ERRORS * max(noise, guess.LEAST_JITTER_NS) * np.sqrt(inverse.diagonal())
    return slopes, errors, excess
