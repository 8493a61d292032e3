"""Tells the recording each thread's Python name as soon as it has one: the thread may be gone,
or the process killed, by the end."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gilmon.record import broadcasts
from gilmon.record.extension import native
from gilmon.record.faults import contained
from gilmon.record.patches import patched

_NAMES = "the names of threads"
# This maps each id to the thread that has it now. A greenlet, or a thread that has ended, must not
# rename another.
_threads: weakref.WeakValueDictionary[int, threading.Thread] = weakref.WeakValueDictionary()


def announce(tid: int | None, name: object, is_new: bool = False) -> None:
    if tid is not None:
        native.name_thread(tid, str(name).encode(errors="replace"), is_new)


def _adopt(tid: int | None, thread: threading.Thread, is_new: bool = False) -> None:
    if tid is not None:
        _threads[tid] = thread
        announce(tid, thread.name, is_new)


def _announce_running() -> None:
    # Under gevent, greenlets share the id of their thread, which was listed before them.
    threads = [t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)]
    for thread in reversed(threads):
        with contained(_NAMES):
            # In the child of a fork, older Pythons still have the parent's id. eventlet's main
            # thread has none.
            is_caller = thread.ident == threading.get_ident()
            tid = (
                threading.get_native_id()
                if is_caller
                else getattr(thread, "native_id", os.getpid())
            )
            _adopt(tid, thread)


def _announcing_start(set_native_id: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(set_native_id)
    def wrapper(thread: threading.Thread) -> None:
        set_native_id(thread)
        with contained(_NAMES):
            is_greenlet = threading.get_ident() != native.thread_ident()
            if not is_greenlet and not isinstance(thread, threading._DummyThread):
                broadcasts.thread_started.emit()
                _adopt(thread.native_id, thread, thread is not threading.main_thread())

    return wrapper


def _announcing_rename(name: Any) -> Any:
    def rename(thread: threading.Thread, value: str) -> None:
        name.fset(thread, value)
        with contained(_NAMES):
            tid = getattr(thread, "native_id", None)
            if tid is not None and _threads.get(tid) is thread:
                announce(tid, value)

    return name.setter(rename)


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    with (
        patched(threading.Thread, "_set_native_id", _announcing_start, _NAMES),
        patched(threading.Thread, "name", _announcing_rename, _NAMES),
    ):
        _announce_running()
        yield
