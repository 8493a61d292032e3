"""Checks a window against the job that it is to be cut from, and puts it into words."""

import math
import numbers
from typing import Any

from gilmon.analysis.job.job import Job
from gilmon.analysis.summary import Identity, Window
from gilmon.errors import GilmonError

_START_UP_SAID_NS = 10_000_000


def ends_of(value: object, name: str, kind: type[int | float], example: str) -> tuple[Any, Any]:
    if value is None:
        return None, None

    def is_an_end(end: Any) -> bool:
        # numpy's numbers are welcome: they come out of the tables.
        is_number = isinstance(end, numbers.Integral if kind is int else numbers.Real)
        return end is None or (is_number and (kind is int or not math.isnan(end)))

    if not isinstance(value, tuple | list) or len(value) != 2 or not all(map(is_an_end, value)):
        raise GilmonError(f"{name} must be a pair such as {example}, not {value!r}.")
    first, after = (None if end is None else kind(end) for end in value)
    return first, after


def window_in(job: Job, steps: tuple[Any, Any], seconds: tuple[Any, Any]) -> Window:
    """Raises GilmonError unless both ranges make sense."""
    for ends, name in ((steps, "steps"), (seconds, "seconds")):
        first, after = ends
        if min(first or 0, after or 0) < 0:
            raise refusal(job, f"the {name} {_typed(ends)} are negative")
        if after is not None and after <= (first or 0):
            how = "run backward" if after < (first or 0) else "are empty, since the end is left out"
            raise refusal(job, f"the {name} {_typed(ends)} {how}")
    return Window(steps, seconds, _origins(job))


def _origins(job: Job) -> dict[Identity, int]:
    """The ranks of a job share one."""
    starts = [r.main.start + fix.shift_ns for r, fix in zip(job.ranks, job.clocks, strict=True)]
    earliest = min(starts)
    return {
        rank.identity: earliest - fix.shift_ns if job.is_distributed else rank.main.start
        for rank, fix in zip(job.ranks, job.clocks, strict=True)
    }


def nothing_in(job: Job, window: Window) -> GilmonError:
    ranges = (("the steps", window.steps), ("the seconds", window.seconds))
    asked = [f"{name} {_typed(ends)}" for name, ends in ranges if ends != (None, None)]
    return refusal(job, f"there is nothing in {' and '.join(asked)}")


def refusal(job: Job, fault: str) -> GilmonError:
    known = _step_numbers(job)
    steps = f"steps {min(known)} to {max(known)}" if known else "no steps"
    return GilmonError(f"{fault}; the recording has {steps} and lasts {_seconds(job):g} s.")


def describe(window: Window, whole: Job, part: Job) -> str:
    """Names what there is, which may be less than was asked for, as in "Steps 100 to 119"."""
    texts = []
    if window.steps != (None, None) and (known := _step_numbers(part)):
        first, last = min(known), max(known)
        texts.append(f"step {first}" if first == last else f"steps {first} to {last}")
    if window.seconds != (None, None):
        (since, until) = window.seconds
        length = _seconds(whole)
        texts.append(f"from {since or 0:g} s to {min(until or length, length):g} s")
    # Imports can outweigh all else, so a reader must not overlook them.
    ends = {r.identity: r.main.start + r.main.start_up_ns for r in whole.ranks if r.start_up}
    counted = (r for r in part.ranks if not r.start_up)
    early_ns = max(
        (min(ends.get(r.identity, 0), r.main.end) - r.main.start for r in counted), default=0
    )
    if early_ns >= _START_UP_SAID_NS:
        texts.append(f"with {early_ns / 1e9:.3g} s of start-up")
    text = ", ".join(texts)
    return text[:1].upper() + text[1:]


def _step_numbers(job: Job) -> list[int]:
    early = [step[0] for rank in job.ranks if rank.start_up for step in rank.start_up.steps]
    return early + [number for rank in job.ranks for number in rank.steps.number]


def _seconds(job: Job) -> float:
    origins = _origins(job)
    return round(max(rank.main.end - origins[rank.identity] for rank in job.ranks) / 1e9, 3)


def _typed(ends: tuple[Any, Any]) -> str:
    return ":".join("" if end is None else str(end).removesuffix(".0") for end in ends)
