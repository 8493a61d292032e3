"""The socket by which `gilmon attach` and `gilmon top` get this process's recording."""

import contextlib
import os
from collections.abc import Iterator

from gilmon.errors import GilmonError, pass_on_interruption, reason_of
from gilmon.record import ranks
from gilmon.record.extension import native
from gilmon.record.spooling import NotedRank, preamble


def address_prefix(pid: int) -> str:
    """Returns the start of the address on which process `pid` listens. Random digits follow it, so
    that nobody can take the address first."""
    return f"gilmon/{pid}/"


class AttachServer:
    """Serves the recording to clients. What a client is told about the process (the preamble) is
    written in advance, because the GIL may be stuck when one connects."""

    def __init__(self, worker_name: str | None = None) -> None:
        self._worker_name = worker_name
        self._rank = NotedRank(None if worker_name else ranks.of_job(), self._update_preamble)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Listens until the block ends. The recorder must be running throughout. All servers that
        are open in a process share one socket."""
        address = address_prefix(os.getpid()) + os.urandom(8).hex()
        try:
            native.open_attach_server(address.encode(), self._preamble())
        except RuntimeError as error:
            pass_on_interruption(error)
            raise GilmonError(f"cannot listen for `gilmon attach`: {reason_of(error)}.") from error
        try:
            with self._rank.followed():
                yield
        finally:
            native.close_attach_server()

    def rename(self, worker_name: str) -> None:
        self._worker_name = worker_name
        self._rank.info = None
        self._update_preamble()

    def _preamble(self) -> bytes:
        return preamble("", self._worker_name, self._rank.info)

    def _update_preamble(self) -> None:
        native.set_attach_preamble(self._preamble())
