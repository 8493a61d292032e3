"""`gilmon.arm`."""

from contextlib import ExitStack

from gilmon.record import broadcasts
from gilmon.record.children import family
from gilmon.record.door import door
from gilmon.record.recorder import recorder

_armed: list[ExitStack] = []


def arm() -> None:
    """Lets `gilmon attach` and `gilmon top` record this process and its children exactly.

    Nothing is recorded until one of them asks. Calling it twice is harmless.
    """
    _arm_as(None)


def _arm_as(worker_name: str | None) -> None:
    """All hooks go in now and lie idle. Later, the GIL may be stuck, and patching torch under a
    loop that is running would not be safe."""
    if _armed:
        return
    with ExitStack() as stack:
        stack.enter_context(recorder.use(_disarm))
        stack.enter_context(broadcasts.forked.connected(_disarm))
        stack.enter_context(door.opened(worker_name))
        stack.enter_context(family.bequeathing(_arm_as))
        _armed.append(stack.pop_all())


def _disarm() -> None:
    while _armed:
        _armed.pop().close()
