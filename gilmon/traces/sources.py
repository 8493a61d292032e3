"""Finds the traces and recordings that a path stands for."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from gilmon.errors import GilmonError, UnreadableError, pass_on_interruption, reason_of
from gilmon.paths import SUFFIXES, split_suffix
from gilmon.spool.folder import SpoolFolder


@dataclass(frozen=True)
class Source:
    location: Path | SpoolFolder
    # Found in a folder, which may hold other files too, and not named by the user.
    incidental: bool = False
    # An older trace at the path that the user named, which is passed over for this.
    superseded: Path | None = None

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
        if spool := SpoolFolder.at(path):
            return [Source(spool)]
        files = [file for file in path.iterdir() if file.name.endswith((*SUFFIXES, ".gz"))]
        if found := _newest(
            [file for file in files if file.is_file()], SpoolFolder.all_in(path), True
        ):
            return found
        raise UnreadableError(path, "the folder has no traces in it")
    if path.exists() and not path.is_file():
        raise UnreadableError(path, "it is not a regular file")

    try:
        siblings, spools = os.listdir(path.parent), SpoolFolder.all_in(path.parent)
    except OSError:
        siblings, spools = [], []
    own = [spool for spool in spools if spool.target.name == path.name]
    single = _newest([path] if path.exists() else [], own, False)
    # The path that a job of several ranks was given.
    stem, suffix = split_suffix(path)
    ranked = re.compile(rf"{re.escape(stem)}\.rank\d+{re.escape(suffix)}").fullmatch
    files = [path.with_name(name) for name in siblings if ranked(name)]
    job = _newest(files, [spool for spool in spools if ranked(spool.target.name)], True)
    if not single and not job:
        raise UnreadableError(path, "there is no such file")
    if single and job and single[0].modified_ns < max(source.modified_ns for source in job):
        return [replace(job[0], superseded=path), *job[1:]]
    return single or job


def _newest(files: list[Path], spools: list[SpoolFolder], incidental: bool) -> list[Source]:
    """For each trace, the file or, if it is newer, a recording that never became one."""
    sources = {file.name: Source(file, incidental) for file in files}
    for spool in sorted(spools, key=lambda spool: spool.modified_ns):
        target = spool.target
        if not target.is_file() or target.stat().st_mtime_ns < spool.modified_ns:
            sources[target.name] = Source(spool, incidental, target if target.is_file() else None)
    return [sources[name] for name in sorted(sources, key=_natural_order)]


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), name)
