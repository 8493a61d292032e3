"""Handles a fork: it is timed, our threads set off no warning, and the child leaves its parent's
recording and starts its own."""

import contextlib
import functools
import itertools
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import get_native_id, main_thread
from typing import Any

from gilmon.errors import ignoring
from gilmon.record.extension import native, note, places
from gilmon.record.faults import contained

Action = Callable[[], None]

_MAX_FRAMES = 64
_MOST_HANDLERS = 1000
# From Python 3.12, os.fork() warns if the process has other threads.
_FORK_WARNS = sys.version_info >= (3, 12)
_FILTER = ("ignore", re.compile(r"This process .* is multi-threaded"), DeprecationWarning, None, 0)


@dataclass
class _Fork:
    # This is the fork's note without its end time. It is built beforehand, because after the fork
    # each page that we touch must be copied.
    opening: bytes
    in_child: Action | None = None


class _Forks:
    def __init__(self) -> None:
        # This is called before a fork. It returns what the child is to do once all fork handlers
        # have run.
        self.plan_for_child: Callable[[], Action | None] = lambda: None
        self._leave_recording: Action | None = None
        self._under_way: dict[int, _Fork] = {}
        self._last_handler: Action | None = None
        self._last_registered = self._last_called = 0
        self._resenders = 0

    @contextlib.contextmanager
    def watched(self, leave_recording: Action) -> Iterator[None]:
        """Handles forks until the block ends. A child calls `leave_recording` before all else."""
        if self._last_handler is None:  # Python cannot remove a fork handler.
            self._last_handler = functools.partial(native.call_after_fork, self._last_in_child)
            os.register_at_fork(
                before=functools.partial(native.call_before_fork, self._before),
                after_in_parent=functools.partial(native.call_after_fork, self._in_parent),
                after_in_child=functools.partial(native.call_after_fork, self._first_in_child),
            )
            # This runs just before _before. A signal handler's exception can cut one of the two
            # short, and the other still sets the filter.
            os.register_at_fork(
                before=functools.partial(native.call_before_fork, self._add_warning_filter)
            )
            self._add_resender()
        self._leave_recording = leave_recording
        try:
            yield
        finally:
            self._leave_recording = None
            self._update_warning_filter()

    def _before(self) -> None:
        if self._leave_recording is None:
            return
        with contained("a fork and its child"):
            self._update_warning_filter()
            if native.thread_ident() != main_thread().ident:
                self._add_resender()
            # The sampler cannot see a fork, which locks the address space that it reads.
            stack = places(itertools.islice(traceback.walk_stack(sys._getframe()), _MAX_FRAMES))
            line = note("fork", tid=get_native_id(), stack=stack, began=native.ticks())
            fork = self._under_way[native.thread_ident()] = _Fork(line.removesuffix(b"}\n"))
            fork.in_child = self.plan_for_child()
            if fork.in_child is not None and self._last_registered < _MOST_HANDLERS:
                # Handlers run in the order of registration, so only a new one is sure to be last.
                # Those of earlier forks just count, and a server must not collect them without end.
                os.register_at_fork(after_in_child=self._last_handler)
                self._last_registered += 1

    def _add_resender(self) -> None:
        """Registers the handler that passes on an exception which came during a fork. It has to be
        the parent's last handler, and only a newly registered one is sure to be."""
        if self._resenders < _MOST_HANDLERS:
            self._resenders += 1
            add = functools.partial(os.register_at_fork, after_in_parent=native.resend_after_fork)
            native.add_resender(add, main_thread().ident)

    def _in_parent(self) -> None:
        if fork := self._under_way.pop(native.thread_ident(), None):
            with contained("a fork"):
                # The threads are counted again, because OpenBLAS ends its own during the fork.
                self._update_warning_filter()
                native.add_notes(b'%b, "ended": %d}\n' % (fork.opening, native.ticks()))

    def _first_in_child(self) -> None:
        ident = native.thread_ident()
        self._last_called = 0
        self._under_way = {key: fork for key, fork in self._under_way.items() if key == ident}
        if self._leave_recording is not None:
            with contained("a forked child"):
                self._leave_recording()

    def _last_in_child(self) -> None:
        """Carries out the child's plan, if this is the last fork handler.

        Until then the child must start no thread. An allocator hook such as memray's has its lock
        repaired by a handler, and a new thread's first malloc would wait for that lock for ever.
        """
        self._last_called += 1
        if self._last_called == self._last_registered:
            fork = self._under_way.pop(native.thread_ident(), None)
            if fork is not None and fork.in_child is not None:
                fork.in_child()

    def _add_warning_filter(self) -> None:
        if _FORK_WARNS and self._leave_recording is not None:
            filters = _warning_filters()
            filters[:] = [_FILTER, *(other for other in filters if other != _FILTER)]

    def _update_warning_filter(self) -> None:
        # The filter goes in first, so that an exception while counting threads cannot leave it out.
        self._add_warning_filter()
        if _FORK_WARNS and (self._leave_recording is None or _program_has_threads()):
            filters = _warning_filters()
            filters[:] = [other for other in filters if other != _FILTER]


def _warning_filters() -> Any:
    """Returns the list of warning filters that is in force. From Python 3.14t, `catch_warnings`
    keeps a list of its own for the current context."""
    return vars(warnings).get("_get_filters", lambda: warnings.filters)()


def _program_has_threads() -> bool:
    count = 0
    with ignoring(OSError):
        # This avoids Path.iterdir, because Python discards an exception that comes as it closes a
        # generator.
        for tid in os.listdir("/proc/self/task"):
            with ignoring(OSError):
                count += not Path(f"/proc/self/task/{tid}/comm").read_bytes().startswith(b"gilmon-")
            if count > 1:
                break
    return count > 1


forks = _Forks()
