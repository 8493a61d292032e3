"""Notices and progress, on stderr."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

from gilmon.errors import ignoring

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


def printable(text: str) -> str:
    """Returns `text` with whatever could steer a terminal written out as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def notify(message: str) -> None:
    # A closed, binary or failing stderr is no reason to stop a training run.
    with ignoring(Exception):
        sys.stderr.write(f"gilmon: {printable(message)}\n")
        sys.stderr.flush()


class _Bar:
    """A progress bar, drawn on a terminal once the work has proved slow. Only one shows at a
    time."""

    def __init__(self, description: str, total: int) -> None:
        self._description = description
        self._total = total
        self._done = 0
        self._due = time.monotonic() + _QUIET_SECONDS
        self._draw: Callable[[int], None] | None = None
        self.cleanup = contextlib.ExitStack()

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _REDRAW_SECONDS
            self._draw = self._draw or self._show()
            self._draw(self._done)

    def _show(self) -> Callable[[int], None]:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        # The bar has no refresh thread: this also runs at exit, when none can be started.
        bar = Progress(
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.cleanup.enter_context(bar)
        task = bar.add_task(escape(printable(self._description)), total=self._total)
        return lambda done: bar.update(task, completed=done, refresh=True)


_bars: list[_Bar] = []


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done."""
    try:
        wanted = total > 0 and not _bars and sys.stderr.isatty()
    except (AttributeError, ValueError):
        wanted = False
    if not wanted:
        yield lambda amount: None
        return
    bar = _Bar(description, total)
    _bars.append(bar)
    try:
        with bar.cleanup:
            yield bar.advance
    finally:
        _bars.remove(bar)
