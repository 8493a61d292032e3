"""Watches the bounded queues of a thread under trial, since what does not fit in may be dropped."""

import contextlib
import gc
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from queue import Queue
from threading import Thread, current_thread
from types import ModuleType
from typing import Any

# A thread's queues are looked for within so many references of it, and among so many objects.
_DEEPEST = 12
_MOST_OBJECTS = 5000
# A longer container holds the program's data.
_LONGEST = 200
# A queue keeps room for so many times the most that one step has added.
_SPARE_STEPS = 4


def _within_reach(threads: list[Thread]) -> Iterator[Any]:
    """It leaves the frames' locals alone, since reading them would keep their values alive."""
    frames = sys._current_frames()
    level: list[Any] = [*threads]
    for top in filter(None, (frames.get(thread.ident or 0) for thread in threads)):
        for frame, _ in traceback.walk_stack(top):
            level += map(frame.f_globals.get, frame.f_code.co_names)
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        fresh = {id(found): found for found in level[:_MOST_OBJECTS] if id(found) not in seen}
        seen.update(fresh)
        yield from fresh.values()
        level = gc.get_referents(*filter(_may_lead_to_a_queue, fresh.values()))


def _may_lead_to_a_queue(found: Any) -> bool:
    """Classes, modules and their globals lead to everything."""
    if type(found) in (list, tuple, dict, set, deque) and len(found) > _LONGEST:
        return False
    is_globals = type(found) is dict and "__builtins__" in found
    return not (is_globals or issubclass(type(found), (type, ModuleType)))


class _Inbox:
    def __init__(self, items: Any, capacity: int) -> None:
        self.items, self.capacity = items, capacity
        self.first = self.latest = len(items)
        self.most_added = 0
        # The thread fills this queue itself, as a prefetcher does.
        self.is_its_own = False

    def note_step(self) -> None:
        added = len(self.items) - self.latest
        self.latest += added
        self.most_added = max(self.most_added, added)

    def is_filling(self) -> bool:
        length = len(self.items)
        needed = max(2 * length, length + _SPARE_STEPS * self.most_added)
        return length > self.first and needed > self.capacity and not self.is_its_own


class Inboxes:
    def __init__(self, threads: list[Thread]) -> None:
        self._threads = threads
        found = list(_within_reach(threads))
        self._queues = {
            queue: _Inbox(queue.queue, queue.maxsize)
            for queue in found
            if issubclass(type(queue), Queue) and queue.maxsize > 0 and hasattr(queue, "queue")
        }
        deques = (_Inbox(d, d.maxlen) for d in found if type(d) is deque and d.maxlen)
        self._all = [*self._queues.values(), *deques]

    def note_step(self) -> None:
        for inbox in self._all:
            inbox.note_step()

    def are_filling(self) -> bool:
        return any(inbox.is_filling() for inbox in self._all)

    def have_jobs(self) -> bool:
        return any(inbox.items for inbox in self._queues.values())

    @contextlib.contextmanager
    def watched(self, once_filling: Callable[[], None] = lambda: None) -> Iterator[None]:
        """One step may fill a `Queue`, so that is checked as each item goes in."""

        def watch(queue: Any, inbox: _Inbox) -> Callable[[Any], None]:
            def put(item: Any) -> None:
                type(queue)._put(queue, item)
                inbox.is_its_own = current_thread() in self._threads
                if inbox.is_filling():
                    once_filling()

            return put

        with contextlib.ExitStack() as undoing:
            for queue, inbox in self._queues.items():
                if "_put" not in vars(queue):
                    undoing.callback(vars(queue).pop, "_put", None)
                    vars(queue)["_put"] = watch(queue, inbox)
            yield
