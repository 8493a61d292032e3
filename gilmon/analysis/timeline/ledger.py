"""Divides the time of a thread, or of the threads that train together, so that no moment counts
twice. A wait comes first, then an indirect wait, a collection and the fetch of a batch."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gilmon.analysis.timeline import kinds
from gilmon.analysis.timeline.device import without_spinning
from gilmon.analysis.timeline.indirect import IndirectWaits
from gilmon.analysis.timeline.kinds import Account, Evidence
from gilmon.analysis.timeline.paths import Paths
from gilmon.analysis.timeline.stalls import Stalls, Weighted, blame, explained
from gilmon.intervals import Coverage, gaps, intersect, time_within, union
from gilmon.model import Floats, Ints, Mask, Spans


class Ledger:
    """Each of its coverages says how much of a window went to one thing."""

    def __init__(self, paths: Paths, indirect: IndirectWaits, threads: Mask) -> None:
        self._timeline = timeline = paths.timeline
        self._paths = paths
        self._threads = threads
        self._left_out = timeline.left_out[timeline.threads.process_of[threads].max(initial=0)]
        self.waits = self._own(Account.WAIT).as_one()
        self.delays = self._own(Account.DELAY)
        self.indirect_waits = indirect[threads[indirect.thread]]
        device = timeline.device
        self.device_busy = device.busy[threads[device.busy.thread]]
        self.drained_at = device.drains.start[threads[device.drains.thread]]
        self.left_out = Coverage(self._left_out)
        self.waited = self.waits.coverage()
        self.indirect = self.indirect_waits.coverage()

    def _own(self, account: Account) -> Stalls:
        stalls = self._timeline.stalls[account]
        return stalls[self._threads[stalls.thread]]

    @cached_property
    def kept_by_collections(self) -> Coverage:
        causes = self._timeline.causes
        ns = explained(self.waits, causes[self._timeline.is_gc_site[causes.site]])
        return Coverage(self.waits, ns / np.maximum(self.waits.duration, 1))

    def _rest_of(self, account: Account, *inside: Weighted) -> Weighted:
        """Returns the account's time, and with negative weights what is to be taken off it."""
        spans = intersect(union(self._own(account)), gaps(self._left_out))[0]
        taken = intersect(Weighted.join(inside), spans)[0]
        return Weighted.join([Weighted.of(**vars(spans), weight=1), taken.negated()])

    @cached_property
    def _collections(self) -> Weighted:
        return self._rest_of(Account.COLLECTION, self.waits, self.indirect_waits)

    @cached_property
    def collecting(self) -> Coverage:
        return self._collections.coverage()

    @cached_property
    def fetching(self) -> Coverage:
        """No mark times a loader that is not torch's, so it counts while it blocks the trainer."""
        is_loader = self._paths.is_other_loader
        blocks = self._paths.blocks
        blocks = blocks[is_loader[blocks.place] & self._threads[blocks.thread]]
        in_loader = is_loader[self.indirect_waits.place]
        marked = self._rest_of(
            Account.FETCH, self.waits, self.indirect_waits[~in_loader], self._collections
        )
        return Weighted.join([marked, blocks, self.indirect_waits[in_loader].negated()]).coverage()

    @cached_property
    def on_device(self) -> Coverage:
        waits = self._timeline.device.waits
        return waits[self._threads[waits.thread]].as_one().during(gaps(self._left_out)).coverage()

    @cached_property
    def hidden(self) -> Coverage:
        """These are its holdups that the GPU worked through."""
        device = self._timeline.device
        holdups = self.waits, self.delays, device.while_blocked(self.indirect_waits)
        return Weighted.join(list(map(device.hidden, holdups))).coverage()

    def total(self, windows: Spans) -> Ints:
        return windows.duration - self.left_out.within(windows)

    def divide(self, windows: Spans, cpu_ns: Floats | Ints, queued_ns: Floats | Ints) -> list[Ints]:
        """Returns the parts of each window as a `TimeSpent` has them. The kernel's two figures get
        only the time that is left, since a woken thread is queued and still blocked."""
        total = self.total(windows)
        waited = np.minimum(self.waited.within(windows), total)
        indirect = np.clip(self.indirect.within(windows), 0, total - waited)
        device = np.minimum(self.on_device.within(windows), total - waited - indirect)
        blocks = self._paths.blocks
        own = blocks[blocks.kind == kinds.DEVICE]
        cpu_ns = without_spinning(cpu_ns, time_within(windows, own, own.weight))
        blocks = blocks[blocks.are(Evidence.EXACT) & (blocks.kind != kinds.DEVICE)]
        away = waited + device + np.maximum(time_within(windows, blocks, blocks.weight), indirect)
        running = np.clip(cpu_ns, 0, np.maximum(total - away, 0)).astype(np.int64)
        room = np.maximum(total - away - running, 0)
        # The kernel is asked less often than steps end, so a short step gets some of a long one's
        # time. What does not fit goes to the windows with room, unless it may lie in their stalls.
        fitted = np.clip(queued_ns, 0, room)
        rest = max((queued_ns - fitted).sum() - away.sum(), 0)
        spare = room - fitted
        queued = (fitted + spare * min(rest / max(spare.sum(), 1), 1)).astype(np.int64)
        parts = [running, waited, indirect, queued]
        return [*parts, total - sum(parts) - device, device]


class Costs:
    """For each of the timeline's causes, how long it held the victims up."""

    def __init__(self, paths: Paths, indirect: IndirectWaits) -> None:
        self.timeline = timeline = paths.timeline
        self.threads = timeline.threads
        self.paths = paths
        self.victim_waits = timeline.waits[timeline.threads.victims[timeline.waits.thread]]
        self.victim_delays = timeline.delays[timeline.threads.victims[timeline.delays.thread]]
        self.indirect_waits = indirect
        self.direct = blame(self.victim_waits, timeline.causes)
        self.indirect = indirect.blame(timeline.causes).clip(0)
        self.delayed = blame(self.victim_delays, timeline.causes)
        self.total = self.direct + self.indirect + self.delayed
        self._ledgers: dict[bytes, Ledger] = {}

    def on_the_device(self, *holdups: Stalls) -> tuple[Floats, Floats]:
        """Returns for each cause how much of these holdups and of the indirect waits was hidden,
        and how much was bare."""
        device, causes = self.timeline.device, self.timeline.causes

        def caused(part: Callable[[Any], Any]) -> Floats:
            indirect: Floats = part(device.while_blocked(self.indirect_waits)).blame(causes).clip(0)
            return indirect + sum(blame(part(stalls), causes) for stalls in holdups)

        return caused(device.hidden), caused(device.bare)

    def ledger(self, threads: Mask) -> Ledger:
        if (key := threads.tobytes()) not in self._ledgers:
            self._ledgers[key] = Ledger(self.paths, self.indirect_waits, threads)
        return self._ledgers[key]
