"""Recognises one recording in several files: a merged trace beside its parts, or a whole recording
beside the cycles that a profiler's schedule exported from it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol, TypeVar

from gilmon.model import ProcessFacts

T = TypeVar("T")


class Recorded(Protocol):
    facts: ProcessFacts
    start: int
    end: int


def without_copies(items: list[T], main_process: Callable[[T], Recorded]) -> list[T]:
    """Of those that cover the same time of the same process, keeps the longest."""
    kept: list[T] = []
    seen: dict[tuple[str, int], list[Recorded]] = defaultdict(list)
    for item in sorted(items, key=lambda item: main_process(item).start - main_process(item).end):
        main = main_process(item)
        others = seen[main.facts.recording, main.facts.pid] if main.facts.recording else []
        # Merging may have moved a rank's clock, but not changed its length.
        if not any(
            (other.start < main.end and main.start < other.end)
            or other.end - other.start == main.end - main.start
            for other in others
        ):
            others.append(main)
            kept.append(item)
    return kept
