"""Implements `gilmon.arm`."""

from contextlib import ExitStack

from gilmon.record import broadcasts
from gilmon.record.attach_server import AttachServer
from gilmon.record.children import family
from gilmon.record.recorder import recorder

_armed: list[tuple[AttachServer, ExitStack]] = []


def arm() -> None:
    """Lets `gilmon attach` and `gilmon top` record this process and its children exactly.

    Nothing is recorded until one of them asks. Calling it twice is harmless.
    """
    _arm_as(None)


def _arm_as(worker_name: str | None) -> None:
    """Installs all hooks now, to lie idle until a client asks. By then the GIL may be stuck, and
    patching torch under a running training loop would not be safe."""
    if _armed:
        if worker_name is not None:  # A spawned child has run its parent's main module again.
            _armed[0][0].rename(worker_name)
        return
    with ExitStack() as stack:
        stack.enter_context(recorder.use(_disarm))
        stack.enter_context(broadcasts.forked.connected(_disarm))
        server = AttachServer(worker_name)
        stack.enter_context(server.opened())
        stack.enter_context(family.calling_in_children(_arm_as))
        _armed.append((server, stack.pop_all()))


def _disarm() -> None:
    while _armed:
        _armed.pop()[1].close()
