"""Keeps gilmon's own faults away from the program, and tells the report what they cost."""

import contextlib
from collections.abc import Iterator

from gilmon.errors import pass_on_interruption, reason_of
from gilmon.messages import notify
from gilmon.record.core import native, notice

# The sentences since the recording began. Each spool gets them, whenever it opens.
degradations: list[str] = []


def degrade(sentence: str) -> None:
    if sentence not in degradations:
        degradations.append(sentence)
        native.add_notes(notice("degraded", sentence))
        notify(sentence)


@contextlib.contextmanager
def contained(loss: str) -> Iterator[None]:
    """For whatever we do inside one of the program's own calls. `loss` names what is missing from
    the trace if that fails."""
    try:
        yield
    except Exception as error:
        pass_on_interruption(error)
        degrade(f"The trace may lack {loss}: {reason_of(error)}.")
