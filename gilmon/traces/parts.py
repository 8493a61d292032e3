"""What the writer of either format is given to write."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gilmon.traces.canvas import Drawn
from gilmon.traces.events import EventDict


@dataclass(frozen=True)
class UnchangedFile:
    """A JSON trace whose events need no change, so a writer of JSON can copy their text."""

    text: Callable[[], Iterator[bytes]]
    whole_events: Callable[[], Iterator[list[EventDict]]]


# A part is something that gilmon drew, a batch of another tool's events, or a file of such events.
Part = Drawn | list[EventDict] | UnchangedFile
