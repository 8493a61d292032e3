"""A wait before a sleep that ends on a tick is free until it overruns the tick."""

import numpy as np

from gilmon.analysis.summary import Pace
from gilmon.analysis.timeline import Costs, Weighted
from gilmon.intervals import split, time_within
from gilmon.model import Spans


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
        # The recording ends before the sleep that would have made up for the last waits.
        rest = Spans.of(own.thread[-1:], own.end[-1], own.end[-1] + own.period[-1])
        last_ns = min(time_within(rest, lost, lost.weight)[0], np.median(own.duration + lost_ns))
        absorbed_ns = lost_ns.sum() + last_ns - max(own.gain(lost_ns).sum(), 0)
        found[int(own.thread[0])] = Pace(int(own.period[0]), float(absorbed_ns))
    return found
