"""Adds the native core's rows of stacks up to holders, as a report has them, in bounded memory."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gilmon.analysis.roles import common_name, thread_role
from gilmon.analysis.rows import row_key, typical_site
from gilmon.blame.evidence import Symbol, cause_of, movement_of, native_stack, program_frames
from gilmon.record.extension import PACKAGE
from gilmon.sites import Frame, Site, place_json
from gilmon.spool import layout

if TYPE_CHECKING:
    from gilmon._native import HolderRow

_HOLDERS_SHOWN, _HOLDERS_KEPT, _SITES_KEPT, _TIDS_KEPT = 20, 200, 8, 1000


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
            name, site = _text(row["name"]), _site(row)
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


def _site(row: HolderRow) -> Site:
    parts = _text(row["stack"]).split("\0")
    places = zip(parts[0::3], map(int, parts[1::3]), parts[2::3], strict=False)
    stack, signs = program_frames(places, PACKAGE, Frame), row["signs"]
    if not stack:
        return Site()
    if signs & layout.COLLECTING:
        return Site(stack, cause="gc", is_finalizing=bool(signs & layout.FINALIZING))
    symbols = (
        Symbol(_text(function), _text(library), is_pythons, os.fsdecode(path))
        for function, library, is_pythons, path in row["native"]
    )
    evidence = native_stack(symbols, row["syscall"], PACKAGE)
    cause = cause_of(evidence, row["kind"], signs, movement_of(row["followed"], row["stayed"]))
    if signs & layout.FAULTING and evidence.syscall is None:
        cause = "blocked"
    if cause == "python":
        return Site(stack, cause=cause)
    return Site(stack, evidence.frames, cause, evidence.syscall, hides_entry=evidence.hides_entry)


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
        "via": [],
        "inferred": False,
    }
