"""Events in the program that several parts of a recording subscribe to."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Generic, ParamSpec

from gilmon.record.ranks import RankInfo

P = ParamSpec("P")


class Signal(Generic[P]):
    def __init__(self) -> None:
        self.callbacks: tuple[Callable[P, None], ...] = ()

    @contextlib.contextmanager
    def connected(self, callback: Callable[P, None]) -> Iterator[None]:
        self.callbacks += (callback,)
        try:
            yield
        finally:
            self.callbacks = tuple(other for other in self.callbacks if other is not callback)

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for callback in self.callbacks:
            callback(*args, **kwargs)


# This is emitted on the new thread, before it runs.
thread_started: Signal[[]] = Signal()
# This is emitted on the training thread, with the optimizer's number, or with None if the program
# has marked the step itself.
stepped: Signal[[int | None]] = Signal()
joined_process_group: Signal[[RankInfo]] = Signal()
# This is emitted in the child of a fork, once the parent's hooks and threads have been cleared
# away.
forked: Signal[[]] = Signal()
