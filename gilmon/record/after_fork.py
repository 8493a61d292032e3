"""Runs something in the child of a fork once everyone else's fork handlers have run.

Until then the child must start no thread. An allocator hook such as memray's has its lock repaired
by a handler, and a new thread's first malloc would wait for that lock for ever.
"""

import functools
import os
import threading
from collections.abc import Callable

Action = Callable[[], None]


class LastForkHandler:
    """`prepare` is called before each fork, and returns what the child is to do, if anything."""

    def __init__(self, prepare: Callable[[], Action | None]) -> None:
        self._prepare = prepare
        self._forking = threading.local()
        os.register_at_fork(before=self._before, after_in_parent=self._forget)

    def _before(self) -> None:
        # Handlers run in the order of registration, so only a new one is sure to be last. None
        # can be removed; those of earlier forks do nothing.
        if (action := self._prepare()) is not None:
            token = object()
            os.register_at_fork(after_in_child=functools.partial(self._in_child, token))
            self._forking.due = token, action

    def _forget(self) -> None:
        self._forking.due = None

    def _in_child(self, token: object) -> None:
        due = getattr(self._forking, "due", None)
        if due is not None and due[0] is token:
            self._forget()
            due[1]()
