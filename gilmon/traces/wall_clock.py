"""Puts torch's events back where they belong after a change of the wall clock.

gilmon's times follow the monotonic clock. torch counts cycles, and maps them to Unix time by one
straight line through its readings of the wall clock at its start and at its stop. So a step of
that clock stretches all of its events evenly, and a line can undo that.
"""

from dataclasses import dataclass, replace

from gilmon.intervals import rounded
from gilmon.model import Ints, TorchEvents, tables_of
from gilmon.traces.events import EventDict

# Two readings of the clocks differ by less than this if nobody has changed them.
_NOISE_NS = 5_000


@dataclass(frozen=True)
class ClockCorrection:
    # `torch_ns` and `gilmon_ns` are one moment on the two clocks. A length of time on torch's clock
    # is multiplied by `scale` to give the length on gilmon's.
    torch_ns: int
    gilmon_ns: int
    scale: float

    @classmethod
    def of(cls, torch: TorchEvents, first_error: int, last_error: int) -> "ClockCorrection | None":
        """Returns the correction, or None if none is needed or torch's start and stop are unknown.

        The errors say how far the wall clock was ahead of gilmon's at torch's start and stop.
        """
        if max(abs(first_error), abs(last_error)) < _NOISE_NS or not len(torch.windows):
            return None
        start, length = int(torch.windows.start[0]), int(torch.windows.duration[0])
        scale = (length - last_error + first_error) / length if length else 1
        return cls(start, start - first_error, max(scale, 0))

    def _moved(self, times: Ints) -> Ints:
        return rounded((times - self.torch_ns).astype(float) * self.scale) + self.gilmon_ns

    def applied_to(self, torch: TorchEvents) -> TorchEvents:
        tables = {
            name: replace(table, start=self._moved(table.start), end=self._moved(table.end))
            for name, table in tables_of(torch).items()
        }
        return replace(torch, **tables)

    def apply_to_event(self, event: EventDict, base_ns: int) -> None:
        if isinstance(ts := event.get("ts"), int | float):
            since_us = ts - (self.torch_ns - base_ns) / 1000
            event["ts"] = round((self.gilmon_ns - base_ns) / 1000 + since_us * self.scale, 3)
        if isinstance(duration := event.get("dur"), int | float):
            event["dur"] = round(duration * self.scale, 3)
