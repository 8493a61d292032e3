"""Runs something in the child of a fork once everyone else's fork handlers have run.

Until then the child must start no thread. An allocator hook such as memray's has its lock repaired
by a handler, and a new thread's first malloc would wait for that lock for ever.
"""

import os
import threading
from collections.abc import Callable

Action = Callable[[], None]


class LastForkHandler:
    """`prepare` is called before each fork, and returns what the child is to do, if anything."""

    def __init__(self, prepare: Callable[[], Action | None]) -> None:
        self._prepare = prepare
        self._forking = threading.local()
        self._handler = self._in_child  # One object, so that a registration costs one pointer.
        self._registered = self._called = 0
        os.register_at_fork(before=self._before, after_in_parent=self._forget)

    def _before(self) -> None:
        self._forking.action, self._called = self._prepare(), 0
        if self._forking.action is not None:
            # Handlers run in the order of registration, so only a new one is sure to be last.
            # None can be removed; those of earlier forks just count.
            os.register_at_fork(after_in_child=self._handler)
            self._registered += 1

    def _forget(self) -> None:
        self._forking.action = None

    def _in_child(self) -> None:
        self._called += 1
        action = getattr(self._forking, "action", None)
        if action is not None and self._called == self._registered:
            self._forget()
            action()
