"""The report object. Its imports are deferred: `import gilmon` must not load numpy into a program
that has yet to set its thread counts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gilmon.errors import GilmonError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from gilmon.analysis.job.job import Job
    from gilmon.traces.sources import Source

Steps = tuple[int | None, int | None]
Seconds = tuple[float | None, float | None]


class Report:
    """What `gilmon report` prints. Show it with `print` or rich, or as a notebook cell's value."""

    def __init__(self, job: Job, sources: list[Source] | None = None) -> None:
        self._job = job
        self._sources = sources

    def to_dict(self) -> dict[str, Any]:
        """Returns the data of `gilmon report --json`."""
        from gilmon.render.as_json import report_json

        return report_json(self._job)

    def tables(self) -> dict[str, dict[str, Any]]:
        """Returns `holds`, `waits`, `blame` and `steps`, each as columns for pandas or polars."""
        from gilmon.loading import load_tables

        if self._sources is None:
            raise GilmonError("this report has no trace file to take tables from; use gilmon.load.")
        return load_tables(self._job, self._sources)

    def __rich__(self) -> RenderableType:
        from gilmon.render import terminal

        return terminal.report(self._job)

    def __str__(self) -> str:
        from gilmon.render import terminal

        return terminal.plain_text(self.__rich__())

    __repr__ = __str__

    def in_full(self) -> str:
        """Returns the text of `gilmon report --all`."""
        from gilmon.render import terminal

        return terminal.plain_text(terminal.report(self._job, is_whole=True))

    def _repr_html_(self) -> str:
        from gilmon.render import as_html

        return as_html.fragment(self._job)


def load(
    *paths: str | os.PathLike[str],
    victim: str | None = None,
    workers: bool = False,
    steps: Steps | None = None,
    between: Seconds | None = None,
) -> Report:
    """Returns the report for existing traces, folders of traces, or the output path of a killed
    run.

    `victim` and `workers` choose whose waits count, like the flags of `gilmon report`.
    `steps=(100, 120)` is steps 100 to 119, and `between=(5.0, 20.0)` is those seconds from the
    recording's start. `None` leaves an end open.
    """
    from gilmon.traces.sources import find_sources

    return report_of(paths, find_sources(paths), victim, workers, steps, between)


def report_of(
    paths: Sequence[str | os.PathLike[str]],
    sources: list[Source],
    victim: str | None,
    workers: bool,
    steps: Steps | None,
    between: Seconds | None,
) -> Report:
    from gilmon.loading import load_job

    job = load_job(paths, victim, workers, 1, steps, between, sources)
    return Report(job, [source.absolute() for source in sources])
