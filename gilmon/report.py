"""The report object. Its imports are deferred: `import gilmon` must not load numpy into a program
that has yet to set its thread counts."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import RenderableType

    from gilmon.analysis.job.results import Job


class Report:
    """What `gilmon report` prints. Show it with `print` or rich, or as a notebook cell's value."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def to_dict(self) -> dict[str, Any]:
        """The data of `gilmon report --json`."""
        from gilmon.render.as_json import report_json

        return report_json(self._job)

    def __rich__(self) -> RenderableType:
        from gilmon.render import terminal

        return terminal.report(self._job)

    def __str__(self) -> str:
        from gilmon.render import terminal

        return terminal.plain_text(self.__rich__())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from gilmon.render import as_html

        return as_html.fragment(self._job)


def load(
    *paths: str | os.PathLike[str], victim: str | None = None, workers: bool = False
) -> Report:
    """The report for existing traces, folders of traces, or the output path of a killed run.

    `victim` and `workers` choose whose waits count, like the flags of `gilmon report`.
    """
    from gilmon.loading import load_job

    return Report(load_job(paths, victim, workers))
