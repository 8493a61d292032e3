"""From Python 3.12, os.fork() warns if the process has other threads. Ours must not set that
off."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FILTER = ("ignore", re.compile(r"This process .* is multi-threaded"), DeprecationWarning, None, 0)
_state = {"registered": False, "active": False}


def _program_has_threads() -> bool:
    count = 0
    with contextlib.suppress(OSError):
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                count += not (task / "comm").read_bytes().startswith(b"gilmon-")
            if count > 1:
                break
    return count > 1


def _update_filter() -> None:
    filters: Any = warnings.filters
    if _FILTER in filters:
        filters.remove(_FILTER)
    if _state["active"] and not _program_has_threads():
        filters.insert(0, _FILTER)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    if sys.version_info >= (3, 12) and not _state["registered"]:
        _state["registered"] = True
        # Again afterwards, because OpenBLAS ends its threads during the fork.
        os.register_at_fork(before=_update_filter, after_in_parent=_update_filter)
    _state["active"] = True
    try:
        yield
    finally:
        _state["active"] = False
        _update_filter()
