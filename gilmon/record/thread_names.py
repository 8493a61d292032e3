"""Tells the recording each thread's Python name as soon as it has one: the thread may be gone,
or the process killed, by the end."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gilmon.record import signals
from gilmon.record.core import native
from gilmon.record.patches import patched


def announce(tid: int | None, name: str, is_new: bool = False) -> None:
    if tid is not None:
        native.name_thread(tid, name.encode(errors="replace"), is_new)


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    def announcing_start(set_native_id: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(set_native_id)
        def wrapper(thread: threading.Thread) -> None:
            set_native_id(thread)
            if not isinstance(thread, threading._DummyThread):
                announce(
                    thread.native_id, thread.name, is_new=thread is not threading.main_thread()
                )
                signals.thread_started.emit()

        return wrapper

    def announcing_rename(name: Any) -> Any:
        def rename(thread: threading.Thread, value: str) -> None:
            name.fset(thread, value)
            if thread.ident is not None and thread.is_alive():
                announce(thread.native_id, thread.name)

        return name.setter(rename)

    with (
        patched(threading.Thread, "_set_native_id", announcing_start),
        patched(threading.Thread, "name", announcing_rename),
    ):
        for thread in threading.enumerate():
            # In the child of a fork, older Pythons still have the parent's id here.
            is_caller = thread.ident == threading.get_ident()
            if not isinstance(thread, threading._DummyThread):
                announce(threading.get_native_id() if is_caller else thread.native_id, thread.name)
        yield
