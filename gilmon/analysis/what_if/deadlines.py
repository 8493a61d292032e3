"""A wait before a sleep that ends on a tick is free until it overruns the tick."""

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import Pace
from gilmon.analysis.timeline import Costs, Weighted
from gilmon.intervals import split, time_within
from gilmon.model import Floats, Mask, Spans


def paces(costs: Costs) -> dict[int, Pace]:
    """Has a row for each victim that keeps to ticks. An event loop has requests to serve between
    its ticks, so those excuse nothing."""
    threads = costs.threads
    timeline = costs.timeline
    is_paced = threads.victims & (threads.training | ~threads.serving)
    ticks = timeline.ticks[is_paced[timeline.ticks.thread]]
    lost = Weighted.join([costs.victim_waits, costs.victim_delays, costs.indirect_waits])
    found = {}
    for own in filter(len, split(ticks, ticks.thread, len(threads))):
        lost_ns = time_within(own.cycles, lost, lost.weight)
        # The recording may end before the sleep that would have made up for the last waits.
        rest = Spans.of(own.thread[-1:], own.end[-1], own.end[-1] + own.period[-1])
        last_ns = min(time_within(rest, lost, lost.weight)[0], np.median(own.duration + lost_ns))
        last_ns *= threads.lives.end[own.thread[0]] - rest.end[0] < 2 * own.period[-1]
        absorbed_ns = lost_ns.sum() + last_ns - max(own.gain(lost_ns).sum(), 0)
        found[int(own.thread[0])] = Pace(int(own.period[0]), float(absorbed_ns))
    return found


def pace_of_steps(lengths: Floats, held_up: Floats, indirect: Floats) -> Pace:
    """A loop may also spin until its tick, or wait for a device. That shows if calm steps and
    stalled ones take just as long, or if the calm ones are more even than real work ever is.
    A supplier that is itself held up can be as steady, though."""
    is_known = np.isfinite(lengths)
    lengths, held_up = lengths[is_known], held_up[is_known]
    is_calm = held_up <= guess.CALM_STEP_SHARE * lengths
    has_a_supplier = np.nansum(indirect) > guess.CALM_STEP_SHARE * lengths.sum()
    if has_a_supplier or is_calm.sum() < max(
        guess.FEW_STEPS_SHARE * len(lengths), guess.FEWEST_PLAIN_STEPS
    ):
        return Pace(0, 0)
    period = float(np.median(lengths[is_calm]))
    jitter = guess.tick_jitter_ns(period)
    on_time = np.abs(lengths - period) <= jitter / 2

    def are_on_time(some: Mask) -> bool:
        enough = max(guess.ON_TIME_SHARE * some.sum(), guess.FEWEST_PLAIN_STEPS)
        return bool(on_time[some].sum() >= enough)

    # Only a step that follows a late one makes up for anything.
    excess = lengths - period
    makes_up = np.append(False, ~is_calm[:-1] | (excess[:-1] < -jitter))
    low, high = np.percentile(lengths[is_calm], (25, 75))
    is_by_the_clock = high - low <= guess.CLOCKWORK_SHARE * period
    is_by_the_clock &= is_calm.sum() >= guess.FEWEST_TICKS
    # Stalled steps that are shorter than the calm ones are steps of another kind.
    is_by_the_clock &= (excess[~is_calm] < -jitter).sum() <= guess.FEW_STEPS_SHARE * (
        ~is_calm
    ).sum()
    if not (are_on_time(is_calm) and (is_by_the_clock or are_on_time(held_up > 2 * jitter))):
        return Pace(0, 0)
    gain = np.minimum(np.where(makes_up, excess, excess.clip(0)), held_up).sum()
    return Pace(round(period), float(held_up.sum() - max(gain, 0)))
