"""The socket by which `gilmon attach` and `gilmon top` get this process's recording."""

import contextlib
import os
from collections.abc import Iterator

from gilmon.errors import GilmonError, pass_on_interruption, reason_of
from gilmon.record import broadcasts, ranks
from gilmon.record.extension import native
from gilmon.record.faults import contained
from gilmon.record.spooling import preamble, rank_note


def address_prefix(pid: int) -> str:
    """Random digits follow, so that nobody can take the address first."""
    return f"gilmon/{pid}/"


class Door:
    """What a visitor is told of the process is written ahead, since the GIL may be stuck then."""

    def __init__(self, worker_name: str | None = None) -> None:
        self._worker_name, self._has_stepped = worker_name, False
        self._rank = None if worker_name else ranks.of_job()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """The recorder must be running throughout. All that are open share one socket."""
        address = address_prefix(os.getpid()) + os.urandom(8).hex()
        try:
            native.open_door(address.encode(), self._preamble())
        except RuntimeError as error:
            pass_on_interruption(error)
            raise GilmonError(f"cannot listen for `gilmon attach`: {reason_of(error)}.") from error
        try:
            with (
                broadcasts.joined_process_group.connected(self._on_group),
                broadcasts.stepped.connected(self._on_step),
            ):
                yield
        finally:
            native.close_door()

    def rename(self, worker_name: str) -> None:
        self._worker_name, self._rank = worker_name, None
        native.set_door_preamble(self._preamble())

    def _preamble(self) -> bytes:
        return preamble("", self._worker_name, self._rank)

    def _on_group(self, info: ranks.RankInfo) -> None:
        if info.world_size != 1:
            self._rank = info
            native.set_door_preamble(self._preamble())
            native.add_notes(rank_note(info))

    def _on_step(self, _: object) -> None:
        """Which backend does the work shows only once the program has chosen its device."""
        if not self._has_stepped and self._rank is not None:
            self._has_stepped = True
            with contained("its process group's backend"):
                self._on_group(ranks.from_process_group() or self._rank)
