"""Explains a rank's sleeps from their timing: as ticks, as channels, or as suspected waits."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gilmon.activities import Activity
from gilmon.analysis import heuristics as guess
from gilmon.analysis.timeline import kinds, suspects
from gilmon.analysis.timeline.channels import find_channels
from gilmon.analysis.timeline.kinds import Evidence
from gilmon.analysis.timeline.sleeps import Sleeps, find_sleeps
from gilmon.analysis.timeline.stalls import Stalls
from gilmon.analysis.timeline.ticks import Ticks, find_ticks
from gilmon.intervals import Coverage, Numbering, group, heaviest, hold_of, sum_by, time_within
from gilmon.model import NOBODY, Mask, Spans, is_pin_memory

if TYPE_CHECKING:
    from gilmon.analysis.timeline.timeline import Timeline


def inferred_blocks(timeline: "Timeline", blocks: Stalls, steps: Spans) -> tuple[Stalls, Ticks]:
    """Returns the recorded `blocks` together with those that timing shows, and the ticks."""
    is_sighting = blocks.are(Evidence.SAMPLED)
    # A wait on a lock that timed out, or that another process ended, is as good as a sleep.
    is_open = (blocks.waker == NOBODY) & (blocks.is_folded == 0)
    is_open &= ~np.isin(blocks.kind, (kinds.WORKER, kinds.DEVICE))
    sleeps = _sleeps(timeline, blocks[~is_sighting & ~is_open])
    channels, ticks = _channels_and_ticks(timeline, sleeps, steps)
    paced = Stalls.of(**vars(Spans.join([ticks])), weight=1, count=1, waker=NOBODY, kind=kinds.TICK)
    found = Stalls.join([channels, paced])
    unexplained = sleeps[~_overlap(sleeps, found)]
    suspected: list[Stalls] = []
    if len(steps) and timeline.threads.victims[steps.thread[-1]]:
        holdups = _of_suspects(timeline)
        known = Stalls.join([blocks, channels])
        for some in _trainers_blocks(timeline, sleeps, unexplained, known, steps):
            suspected += suspects.with_suspects(some, holdups)
        suspected += suspects.of_readers(timeline.threads, unexplained, channels, holdups)
    found = _with_sites(Stalls.join([found, *suspected]), blocks[is_sighting | is_open])
    blocks = blocks[is_sighting | ~is_open | ~_overlap(blocks, found)]
    return _without_explained_sightings(timeline, Stalls.join([blocks, found])), ticks


def _overlap(spans: Spans, others: Spans) -> Mask:
    return time_within(spans, others) > 0


def _sleeps(timeline: "Timeline", blocks: Stalls) -> Sleeps:
    """Leaves out those that other ranks explain, and those that a holder's use of the core does."""
    threads = timeline.threads
    is_exact = [not (p.facts.is_sampled or p.facts.gil_disabled) for p in threads.processes]
    sleeps = find_sleeps(timeline.waits, timeline.holds, blocks)
    # autograd's threads sleep until the trainer has work for them, which holds nobody up.
    is_timed = np.array(is_exact)[threads.process_of] & ~threads.hidden & ~threads.autograds
    sleeps = sleeps[is_timed[sleeps.thread]]
    marks = threads.processes[0].activities
    meetings: Spans = marks.of_kind(Activity.BACKWARD, Activity.COLLECTIVE, Activity.BARRIER)
    # The trainer sleeps in backward() while one of autograd's threads waits for the GIL or the GPU.
    # Stalls that land now there and now in the trainer's own work would look like ticks.
    working = Spans.join([timeline.device.waits, timeline.waits])
    working = working[threads.autograds[working.thread]]
    for trainer in np.flatnonzero(threads.training & ~threads.autograds).tolist():
        meetings = Spans.join([meetings, Spans.of(trainer, working.start, working.end)])
    queued = timeline.delays[timeline.delays.kind == kinds.QUEUED]
    is_queued = time_within(sleeps, queued, queued.weight) >= guess.QUEUED_SHARE * sleeps.duration
    is_left_out = 2 * Coverage(timeline.left_out[0]).within(sleeps) >= sleeps.duration
    return sleeps[~(_overlap(sleeps, meetings) | is_queued | is_left_out)]


def _channels_and_ticks(timeline: "Timeline", sleeps: Sleeps, steps: Spans) -> tuple[Stalls, Ticks]:
    """A reader of a steady producer wakes as evenly as on a tick, so channels come first."""

    def ticks_besides(channels: Stalls) -> Ticks:
        read_ns = sum_by(channels.thread, channels.duration, len(timeline.threads))
        slept_ns = sum_by(sleeps.thread, sleeps.duration, len(timeline.threads))
        holds = timeline.holds
        ticks = find_ticks(sleeps[~_overlap(sleeps, channels)], holds, timeline.holdups, steps)
        # The few of a reader's sleeps that found no waker are no ticks.
        is_reader = read_ns > guess.READING_SHARE * slept_ns
        # Nor is work without the GIL, which keeps the thread on a CPU or waiting for one.
        working_ns = timeline.cpu_ns - sum_by(holds.thread, holds.held, len(slept_ns))
        working_ns += [thread.run_queue_ns for thread in timeline.threads.all]
        is_at_work = sum_by(ticks.thread, ticks.duration, len(slept_ns)) > 2 * (
            slept_ns - working_ns
        )
        return ticks[~(is_reader | is_at_work)[ticks.thread]]

    channels = find_channels(
        sleeps, timeline.holds, timeline.waits, timeline.causes, timeline.threads
    )
    # While the trainer sleeps in backward(), its step goes on in one of those threads.
    channels = channels[~timeline.threads.autograds[channels.waker]]
    ticks = ticks_besides(channels)
    # If the waker has itself only just woken on a tick, the two may merely share a timer.
    post = channels.end - channels.lag
    is_on_a_tick = _overlap(Spans(channels.waker, post - guess.SAME_TICK_NS, post), ticks)
    _, pair = group(channels.thread, channels.waker)
    shares_a_timer = (2 * sum_by(pair, is_on_a_tick, 0) > np.bincount(pair))[pair]
    channels = channels[~(shares_a_timer & is_on_a_tick)]
    return channels, ticks_besides(channels) if shares_a_timer.any() else ticks


def _of_suspects(timeline: "Timeline") -> Stalls:
    """Returns the waits and delays of the threads that a victim may need in an unknown way."""
    threads = timeline.threads
    # The DataLoader says when it waits for these.
    is_known = [
        is_pin_memory(thread.name) or threads.worker(index).startswith("DataLoader worker")
        for index, thread in enumerate(threads.all)
    ]
    is_suspect = ~(threads.victims | threads.hidden | np.array(is_known))
    return timeline.holdups[is_suspect[timeline.holdups.thread]]


def _trainers_blocks(
    timeline: "Timeline", sleeps: Sleeps, unexplained: Sleeps, blocks: Stalls, steps: Spans
) -> tuple[Stalls, Stalls]:
    """Returns when the trainer may have waited for another thread: asleep, and in polls."""
    threads = timeline.threads
    trainer = int(steps.thread[-1])
    own = unexplained[unexplained.thread == trainer]
    held_ns = timeline.holds.held[timeline.holds.thread == trainer].sum()
    awake_ns = timeline.cpu_ns[trainer] - held_ns + threads.all[trainer].run_queue_ns
    # Of its time on a CPU without the GIL, the part in briefer gaps is not in these sleeps.
    life = threads.working_lives[trainer : trainer + 1]
    accounted = Spans.join([timeline.waits, timeline.stalls[kinds.Account.BLOCK], sleeps])
    brief_ns = life.duration[0] - held_ns - time_within(life, accounted)[0]
    blocked_ns = own.duration.sum() - max(awake_ns - max(brief_ns, 0), 0)
    sightings = blocks[(blocks.thread == trainer) & blocks.are(Evidence.SAMPLED)]
    finishes = blocks.start[blocks.waker == trainer]
    explained_ns = sleeps.duration[sleeps.thread == trainer].sum() - own.duration.sum()
    asleep = suspects.uneven_sleeps(
        own, steps, finishes, blocked_ns, sightings.ns.sum() - explained_ns
    )
    if timeline.waits.is_folded[timeline.waits.thread == trainer].any():
        # Folded waits hide the sleeps among them, and only the sightings are left.
        hidden = (
            1 - Coverage(sleeps[sleeps.thread == trainer]).within(sightings) / sightings.duration
        )
        asleep = Stalls.join([asleep, replace(sightings, weight=sightings.weight * hidden)])
    polls = suspects.busy_polls(timeline.causes[timeline.causes.thread == trainer], timeline.sites)
    return asleep, polls


def _with_sites(found: Stalls, seen: Stalls) -> Stalls:
    """Gives the sleeps of each thread and kind the line at which most of them were seen."""
    first, same = group(seen.thread, seen.start)
    # A stretch of sightings ends with a look, whose line is known if the stretch has only one.
    seen = seen[first[np.bincount(same) == 1]]
    found = found.by_start()
    sleep = hold_of(found, Spans(seen.thread, seen.end - 1, seen.end))
    _, alike = group(found.thread, found.kind, found.waker)
    votes, seen = alike[sleep[sleep >= 0]], seen[sleep >= 0]
    site = found.site.copy()
    for number in np.unique(votes).tolist():
        voters = seen[votes == number]
        site[(alike == number) & (site == 0)] = heaviest(voters.site, voters.ns)
    return replace(found, site=site)


def _without_explained_sightings(timeline: "Timeline", blocks: Stalls) -> Stalls:
    """A sighting of a sleeping thread counts only as far as no known sleep at its line does."""
    is_seen = blocks.are(Evidence.SAMPLED)
    threads = timeline.threads
    # autograd's threads have no line of their own. They work while the trainer sleeps at one.
    is_callers = (blocks.kind == kinds.DEVICE) & threads.autograds[blocks.thread]
    seen = blocks[is_seen & threads.training[blocks.thread]]
    meanwhile = blocks[is_callers].coverage().within(seen) * seen.weight
    in_backward = np.array([guess.is_in_backward(site.stack) for site in timeline.sites])
    if (meanwhile := meanwhile * in_backward[seen.site]).any():
        site = np.where(is_callers, heaviest(seen.site, meanwhile), blocks.site)
        blocks = replace(blocks, site=site)
    line = Numbering[object]().of(site.line for site in timeline.sites)
    _, same = group(threads.team[blocks.thread], line[blocks.site])
    is_known = (blocks.kind == kinds.WORKER) | is_callers | ~(is_seen | blocks.are(Evidence.EXACT))
    seen_ns, known_ns = (sum_by(same, blocks.ns * some, 0) for some in (is_seen, is_known))
    unexplained = np.maximum(1 - known_ns / np.maximum(seen_ns, 1), 0)[same]
    return replace(blocks, weight=blocks.weight * np.where(is_seen, unexplained, 1))
