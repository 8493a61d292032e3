"""Times each fork. The sampler cannot: a fork locks the address space that it reads."""

import contextlib
import itertools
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
    if _state["active"]:
        # All but the end is encoded now: after the fork each page that we touch must be copied.
        stack = places(itertools.islice(traceback.walk_stack(sys._getframe()), _MAX_FRAMES))
        line = note("fork", tid=threading.get_native_id(), stack=stack, began=native.ticks())
        _forking.opening = line.removesuffix(b"}\n")


def _after() -> None:
    if opening := vars(_forking).pop("opening", None):
        native.add_notes(b'%b, "ended": %d}\n' % (opening, native.ticks()))


def _forget() -> None:
    vars(_forking).clear()


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    if not _state["registered"]:
        _state["registered"] = True
        os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_forget)
    _state["active"] = True
    try:
        yield
    finally:
        _state["active"] = False
