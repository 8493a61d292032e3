"""Times each fork. The sampler cannot: a fork locks the address space that it reads."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator

from gilmon.record.core import native, note, places

_MAX_FRAMES = 64
_state = {"registered": False, "active": False}
_forking = threading.local()


def _before() -> None:
    _forking.began = native.ticks() if _state["active"] else None


def _after() -> None:
    began, _forking.began = getattr(_forking, "began", None), None
    if began is not None:
        ended, tid = native.ticks(), threading.get_native_id()
        stack = places(traceback.walk_stack(sys._getframe()))[:_MAX_FRAMES]
        native.add_notes(note("fork", tid=tid, began=began, ended=ended, stack=stack))


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    if not _state["registered"]:
        _state["registered"] = True
        os.register_at_fork(before=_before, after_in_parent=_after)
    _state["active"] = True
    try:
        yield
    finally:
        _state["active"] = False
