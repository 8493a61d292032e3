"""Finds the traces and recordings that a path stands for."""

import contextlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from gilmon.errors import GilmonError, UnreadableError, pass_on_interruption, reason_of
from gilmon.paths import SUFFIXES, rank_in_name, split_earlier, split_suffix, without_rank
from gilmon.spool.folder import SpoolFolder

_INCIDENT = re.compile(r"stall-\d{8}-\d{6}-\d{3}")
_SAME_STALL_SECONDS = 1


@dataclass(frozen=True)
class Source:
    location: Path | SpoolFolder
    # An incidental source was not named by the user, but found in a folder that may hold other
    # files too.
    incidental: bool = False
    # This is an older trace at the path that the user named, which is not read because this source
    # is newer.
    superseded: Path | None = None
    # Other runs to the same path have left these beside it. The oldest comes first.
    earlier: tuple[Path, ...] = ()
    # It is a monitor's rolling recording, of a rank that was too stuck to write its dump.
    stands_in: bool = False

    @property
    def modified_ns(self) -> int:
        where = self.location
        return where.modified_ns if isinstance(where, SpoolFolder) else where.stat().st_mtime_ns

    @property
    def path(self) -> Path:
        return self.location.target if isinstance(self.location, SpoolFolder) else self.location

    def absolute(self) -> "Source":
        where = self.location
        if isinstance(where, SpoolFolder):
            return replace(self, location=SpoolFolder(where.path.absolute()))
        return replace(self, location=where.absolute())


def find_sources(paths: Iterable[str | os.PathLike[str]]) -> list[Source]:
    sources: dict[object, Source] = {}
    for path in map(Path, paths):
        try:
            found = _find(path)
        except (OSError, ValueError) as error:
            pass_on_interruption(error)
            raise UnreadableError(path, reason_of(error)) from error
        for source in found:
            where = source.location
            key = os.path.realpath(where.path if isinstance(where, SpoolFolder) else where)
            sources.setdefault(key, source)
    if not sources:
        raise GilmonError("name at least one trace.")
    return list(sources.values())


def _find(path: Path) -> list[Source]:
    if path.is_dir():
        return _in_folder(path)
    if path.exists() and not path.is_file():
        raise UnreadableError(path, "it is not a regular file")
    try:
        siblings = os.listdir(path.parent)
        spools = SpoolFolder.all_in(path.parent)
    except OSError:
        siblings = []
        spools = []
    targets = {spool: spool.target.name for spool in spools}
    own = [spool for spool in spools if targets[spool] == path.name]
    single = _newest([path] if path.exists() else [], own, False)
    # The path may be the one given to a job of several ranks, each of which added its number to it.
    stem, suffix = split_suffix(path)
    ranked = re.compile(rf"{re.escape(stem)}\.rank\d+{re.escape(suffix)}").fullmatch
    files = [path.with_name(name) for name in siblings if ranked(name)]
    job = _newest(files, [spool for spool in spools if ranked(targets[spool])], True)
    earlier = [
        path.with_name(name)
        for name in (*siblings, *targets.values())
        if without_rank(split_earlier(name)[0]) == path.name and split_earlier(name)[1]
    ]
    if single and job and single[0].modified_ns < max(source.modified_ns for source in job):
        return _with_earlier([replace(job[0], superseded=path), *job[1:]], earlier)
    if job and _INCIDENT.match(path.name):
        return _with_stand_ins(job, spools)
    if single or job:
        return _with_earlier(single or job, earlier)
    raise UnreadableError(path, "there is no such file")


def _in_folder(folder: Path) -> list[Source]:
    if spool := SpoolFolder.at(folder):
        return [Source(spool)]
    files = [file for file in folder.iterdir() if file.name.endswith((*SUFFIXES, ".gz"))]
    found = _newest([file for file in files if file.is_file()], SpoolFolder.all_in(folder), True)
    if not found:
        raise UnreadableError(folder, "the folder has no traces in it")
    if stamps := [match[0] for source in found if (match := _INCIDENT.match(source.path.name))]:
        newest = _of_incident(found, max(stamps))
        rolling = [source.location for source in found if _is_rolling(source)]
        job = _with_stand_ins(
            newest, [spool for spool in rolling if isinstance(spool, SpoolFolder)]
        )
        others = [
            source.path for source in found if source not in newest and not _is_rolling(source)
        ]
        killed = [s.path for s in rolling if isinstance(s, SpoolFolder) and s.is_abandoned()]
        return _with_earlier(job, others + killed * (len(job) == len(newest)))
    current = [source for source in found if not split_earlier(source.path.name)[1]]
    earlier = [source.path for source in found if split_earlier(source.path.name)[1]]
    return _with_earlier(current, earlier) if current else found


def _is_rolling(source: Source) -> bool:
    return isinstance(source.location, SpoolFolder) and source.path.name.startswith("monitor-")


def _with_stand_ins(dumps: list[Source], spools: list[SpoolFolder]) -> list[Source]:
    """A stuck rank cannot write its dump, but its monitor goes on recording without the GIL."""
    dumped = {None, *(rank_in_name(source.path) for source in dumps)}
    began_by = min(source.modified_ns for source in dumps)
    spools = sorted((s for s in spools if s.began_ns <= began_by), key=lambda s: s.began_ns)
    rolling = (Source(spool, True, stands_in=True) for spool in spools)
    ranks = (spool.manifest().get("rank") for spool in spools)
    by_rank = {
        rank: source
        for rank, source in zip(ranks, rolling, strict=True)
        if isinstance(rank, int) and rank not in dumped and _is_rolling(source)
    }
    return [*dumps, *by_rank.values()] if len(dumped) > 1 else dumps


def _with_earlier(sources: list[Source], files: list[Path]) -> list[Source]:
    jobs = {file.with_name(without_rank(file.name)) for file in files}
    earlier = (*sorted(jobs, key=lambda job: _natural_order(job.name)), *sources[0].earlier)
    return [replace(sources[0], earlier=earlier), *sources[1:]]


def _of_incident(found: list[Source], stamp: str) -> list[Source]:
    """Ranks that have lost their store each name the same stall by their own clock."""

    def seconds(name: str) -> float:
        with contextlib.suppress(ValueError):
            return datetime.strptime(name[: len(stamp)], "stall-%Y%m%d-%H%M%S-%f").timestamp()
        return math.nan

    alike = [source for source in found if source.path.name.startswith(stamp)]
    near = (s for s in found if seconds(stamp) - seconds(s.path.name) < _SAME_STALL_SECONDS)
    by_rank = {rank_in_name(source.path): source for source in near}
    known = {None, *(rank_in_name(source.path) for source in alike)}
    return alike + [source for rank, source in by_rank.items() if rank not in known]


def _newest(files: list[Path], spools: list[SpoolFolder], incidental: bool) -> list[Source]:
    """Returns each trace's file, or a recording that never became a trace if that is newer."""
    sources = {file.name: Source(file, incidental) for file in files}
    passed_over: dict[str, list[Path]] = defaultdict(list)
    for spool in sorted(spools, key=lambda spool: -spool.modified_ns):
        target = spool.target
        known = sources.get(target.name)
        if known is None or known.modified_ns < spool.modified_ns:
            sources[target.name] = Source(spool, incidental, target if known else None)
        elif not spool.is_kept:
            passed_over[target.name].insert(0, spool.path)
    names = sorted(sources, key=_natural_order)
    return [replace(sources[name], earlier=tuple(passed_over[name])) for name in names]


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), name)
