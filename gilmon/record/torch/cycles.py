"""One run of torch.profiler, from its start to its export."""

from collections.abc import Callable
from pathlib import Path

from gilmon.errors import ignoring
from gilmon.messages import notify
from gilmon.record.extension import native, note
from gilmon.spool.folder import SpoolFolder


class Cycle:
    """A cycle is noted in the spool, so that a reader knows if its events never came, and whether
    the wall clock was changed meanwhile."""

    def __init__(self, folder: Callable[[], SpoolFolder], recording: str) -> None:
        self._folder = folder
        self._recording = recording
        self._began = native.ticks()
        # As a lasting note it also reaches a spool that has yet to open.
        native.add_lasting_notes(self._note(has_ended=False))

    @property
    def path(self) -> Path:
        return self._folder().torch_trace(self._began)

    def end(self) -> None:
        native.add_notes(self._note(has_ended=True))

    def _note(self, has_ended: bool) -> bytes:
        fields = {"recording": self._recording, "began": self._began, "has_ended": has_ended}
        return note("cycle", wall_offset=native.wall_offset(), **fields)


def check_export(path: Path) -> None:
    """Tells the user if torch's export has failed, since torch says nothing. What the export left
    is removed, to leave room for the rest of the trace."""
    with ignoring(OSError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4096, 0))
        if b'"traceName"' in (tail := file.read()) and tail.rstrip().endswith(b"}"):
            return
    for remnant in path.parent.glob(f"{path.name}*"):
        remnant.unlink(missing_ok=True)
    notify(
        f"torch could not write its events to {path.parent.parent}, whose disk may be full. The "
        "trace has the GIL without them."
    )
