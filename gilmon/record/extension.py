"""Access to the native core, which not every platform has."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from gilmon.activities import Activity
from gilmon.errors import GilmonError, pass_on_interruption, reason_of
from gilmon.spool import layout

if TYPE_CHECKING:
    from gilmon import _native as native
else:

    class _LazyCore:
        def __getattr__(self, name: str) -> Any:
            try:
                from gilmon import _native
            except ImportError as error:
                pass_on_interruption(error)
                raise GilmonError(_why_missing(error)) from error
            value = vars(self)[name] = getattr(_native, name)
            return value

    native = _LazyCore()

__all__ = ["PACKAGE", "native", "note", "notice", "own_work", "places"]

PACKAGE = os.path.dirname(os.path.dirname(__file__))
LOADED_NS = time.time_ns()


def _why_missing(error: ImportError) -> str:
    if sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64"):
        return (
            f"cannot load the native core ({reason_of(error)}); recording needs a build of gilmon "
            "for this CPython, 3.10 to 3.15, and its main interpreter."
        )
    return "recording needs Linux on x86-64 or aarch64; reading traces works here."


def note(kind: str, /, **fields: Any) -> bytes:
    """Returns a note as one line of a spool. spool/notes.py lists the kinds."""
    return json.dumps({"note": kind, **fields}, ensure_ascii=False).encode(errors="replace") + b"\n"


def places(walk: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int, str]]:
    """Returns a stack in the form that notes use: the file, line and function of each frame."""
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk]


def notice(kind: str, message: str) -> bytes:
    """Returns a note that becomes a finding in the report."""
    return note("notice", kind=kind, message=message)


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """Keeps what gilmon and torch.profiler do with the GIL out of the user's figures."""
    native.mark(layout.Mark.SPAN_BEGIN, Activity.OWN_WORK)
    try:
        yield
    finally:
        native.mark(layout.Mark.SPAN_END, Activity.OWN_WORK)
