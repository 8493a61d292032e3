"""Tells which group of ranks each wait for a collective or a transfer was in."""

from typing import Any

import torch

from gilmon.record.extension import native, note
from gilmon.record.faults import contained
from gilmon.spool import layout

_GROUPS = contained("which ranks waited for which")


class Groups:
    """A wait is for the group that was last given a collective, or for the last transfer's peer.
    torch numbers each group's collectives, also those that C++ code starts."""

    def __init__(self) -> None:
        self._dist: Any = torch.distributed
        self._numbers: dict[tuple[int, ...], int] = {}
        # By its name, each group has its count of collectives and its number.
        self._known: dict[str, tuple[int, int]] = {}
        self._peer: tuple[Any, int] | None = None
        self._latest: int | None = None

    def before_transfer(
        self, group: Any, _: object = None, peer: object = None, *__: object
    ) -> None:
        if isinstance(peer, int):
            self._peer = group, peer

    def after_wait(self, _: object) -> None:
        groups = self._dist.distributed_c10d._world.pg_names
        if len(groups) == 1 and self._peer is None and self._latest is None:
            return
        with _GROUPS:
            for group, name in list(groups.items()):
                self._look_at(group, name)
            if peer := self._peer:
                ranks = self._dist.get_process_group_ranks(peer[0])
                self._latest = self._number(self._dist.get_rank(), ranks[peer[1]])
                self._peer = None
            if self._latest is not None:
                native.mark(layout.Mark.GROUP, self._latest)

    def _look_at(self, group: Any, name: str) -> None:
        try:
            count = group._get_sequence_number_for_group()
        except RuntimeError:  # Not every backend counts.
            return
        before, number = self._known.get(name, (0, -1))
        if count != before:
            if number < 0:
                number = self._number(*self._dist.get_process_group_ranks(group))
            self._known[name] = count, number
            self._latest = number

    def _number(self, *ranks: int) -> int:
        if (key := tuple(sorted(ranks))) not in self._numbers:
            self._numbers[key] = number = len(self._numbers)
            native.add_lasting_notes(note("group", number=number, ranks=key))
        return self._numbers[key]
