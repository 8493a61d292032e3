"""Adds the native core's rows of stacks up to holders, as a report has them, in bounded memory."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.rows import row_key, typical_site
from gilmon.blame.evidence import (
    Symbol,
    in_a_collection,
    movement_of,
    native_stack,
    program_frames,
    site_of,
)
from gilmon.blame.instructions import Instruction, rebinds, source_around, source_lines
from gilmon.record.extension import LOADED_NS, PACKAGE
from gilmon.sites import Frame, Site, place_json
from gilmon.spool import layout

if TYPE_CHECKING:
    from gilmon._native import HolderRow

_HOLDERS_SHOWN = 20
_HOLDERS_KEPT = 200
_SITES_KEPT = 8
_TIDS_KEPT = 1000
_FILES_KEPT = 8


@dataclass
class _Holder:
    name: str
    tids: set[int] = field(default_factory=set)
    sites: Counter[Site] = field(default_factory=Counter)
    caused_ns: int = 0
    held_ns: int = 0
    max_hold_ns: int = 0
    holds: int = 0


class TopHolders:
    def __init__(self) -> None:
        self._holders: dict[Hashable, _Holder] = {}

    def add(self, rows: list[HolderRow]) -> None:
        for row in rows:
            name = _text(row["name"])
            site = _site(row)
            key = row_key(thread_role(name), site)
            holder = self._holders.setdefault(key, _Holder(name, sites=Counter({site: 0})))
            if thread_role(name) == thread_role(holder.name):  # Any thread may collect garbage.
                holder.name = common_name((holder.name, name))
            holder.tids.update(row["tids"][: _TIDS_KEPT - len(holder.tids)])
            holder.sites[site] += row["caused_ns"]
            holder.caused_ns += row["caused_ns"]
            holder.held_ns += row["held_ns"]
            holder.max_hold_ns = max(holder.max_hold_ns, row["max_hold_ns"])
            holder.holds += row["holds"]
        ranked = sorted(self._holders.items(), key=lambda pair: -pair[1].caused_ns)
        self._holders = dict(ranked[:_HOLDERS_KEPT])
        for holder in self._holders.values():
            if len(holder.sites) > _SITES_KEPT:
                holder.sites = Counter(dict(holder.sites.most_common(_SITES_KEPT)))

    def ranked(self) -> list[dict[str, Any]]:
        return [_as_json(holder) for holder in list(self._holders.values())[:_HOLDERS_SHOWN]]


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


@functools.lru_cache(_FILES_KEPT)
def _lines(file: str) -> list[str]:
    return source_lines(Path(file), LOADED_NS)


def _site(row: HolderRow) -> Site:
    parts = _text(row["stack"]).split("\0")
    places = zip(parts[0::3], map(int, parts[1::3]), parts[2::3], strict=False)
    stack = program_frames(places, PACKAGE, Frame)
    signs = row["signs"]
    if not stack:
        return Site()
    symbols = (
        Symbol(_text(function), _text(library), is_pythons, os.fsdecode(path))
        for function, library, is_pythons, path in row["native"]
    )
    evidence = native_stack(symbols, row["syscall"], PACKAGE)
    movement = movement_of(row["followed"], row["stayed"])

    def instruction() -> Instruction:
        # What it calls would take a parser, whose warnings cannot be silenced for one thread.
        if not row["columns"] or stack[0].line != int(parts[1]):
            return Instruction()
        around = source_around(_lines(stack[0].file), stack[0].line, *row["columns"])
        return Instruction(rebinds=rebinds(*around))

    site = site_of(stack, evidence, row["kind"], signs, movement, instruction, lambda: False)
    return in_a_collection(site, signs, None) if signs & layout.COLLECTING else site


def _as_json(holder: _Holder) -> dict[str, Any]:
    site = typical_site([(site, float(ns)) for site, ns in list(holder.sites.items())])
    frame = None if site.is_collector else site.frame
    return {
        "thread": holder.name,
        "threads": len(holder.tids),
        "file": frame and frame.file,
        "line": frame and frame.line,
        "function": frame and frame.function,
        "caused_wait_ms": holder.caused_ns / 1e6,
        "held_ms": holder.held_ns / 1e6,
        "max_hold_ms": holder.max_hold_ns / 1e6,
        "holds": max(holder.holds, 1),
        "package": site.package,
        **place_json(site),
        # As in a report of one process in which no wait is followed through other threads.
        "worker": None,
        "indirect_wait_ms": 0.0,
        "lost_ms": None,
        "run_queue_ms": None,
        "via": [],
        "inferred": False,
    }
