"""From paths to an analysed job."""

import os
import shlex
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gilmon import windows
from gilmon.analysis.findings import run, words
from gilmon.analysis.job.job import Finding, Job
from gilmon.analysis.summarize import has_window, summarize, tables_of_rank
from gilmon.analysis.summary import RankSummary, Selection, identity_of
from gilmon.analysis.views.tables import Columns, with_types
from gilmon.errors import GilmonError, NoGilDataError
from gilmon.messages import progress
from gilmon.model import Rank
from gilmon.paths import rank_in_name
from gilmon.spool.folder import SpoolFolder
from gilmon.traces.contents import read_contents, read_recording, reading
from gilmon.traces.copies import without_copies
from gilmon.traces.sources import Source, find_sources
from gilmon.traces.stored_summary import read_summary

_SUMMARIES = msgspec.msgpack.Decoder(list[RankSummary])
_PATHS_QUOTED = 2
_RUNS_NAMED = 3
T = TypeVar("T")


def load_job(
    paths: Iterable[str | os.PathLike[str]],
    victim: str | None,
    workers: bool,
    cores: int = 1,
    steps: object = None,
    between: object = None,
    sources: list[Source] | None = None,
) -> Job:
    """`sources` are what the paths stand for, if the caller has found that already."""
    paths = list(paths)
    selection = Selection(victim, workers)
    sources = sources or find_sources(paths)
    ranges = (
        windows.ends_of(steps, "steps", int, "(100, 120)"),
        windows.ends_of(between, "between", float, "(5.0, 20.0)"),
    )
    if ranges == ((None, None), (None, None)):
        job = _job(*_read(sources, selection, cores), selection)
    else:
        # Mostly from the stored summaries: which steps there are, and when the first rank began.
        whole = Job(_read(sources, Selection(), cores)[0])
        window = windows.window_in(whole, *ranges)
        selection = Selection(victim, workers, window)
        summaries, findings = _read(sources, selection, cores)
        if not summaries:
            raise windows.nothing_in(whole, window)
        outside = {rank.rank for rank in whole.ranks} - {rank.rank for rank in summaries}
        job = _job(summaries, findings, selection, outside)
        job.window = windows.describe(window, whole, job)
    job.command = _report_command(paths, selection)
    return job


def _report_command(paths: Sequence[str | os.PathLike[str]], selection: Selection) -> str:
    files = shlex.join(map(os.fsdecode, paths)) if len(paths) <= _PATHS_QUOTED else "PATH..."
    victim = "" if selection.victim is None else f" --victim {shlex.quote(selection.victim)}"
    return f"gilmon report {files}{victim}{' --workers' if selection.workers else ''}"


def load_tables(job: Job, sources: list[Source]) -> dict[str, dict[str, Any]]:
    """Reads the events again, since a job has only their summaries."""
    wanted = {summary.identity: summary for summary in job.ranks}
    tables: dict[str, Columns] = {}
    for source in sources:
        try:
            ranks = read_contents(source.location).ranks
        except GilmonError:
            continue  # The report has left it out too, or else its ranks are missed below.
        for rank in (rank for rank in ranks if rank.processes):
            summary = wanted.get(identity_of(rank.processes[0]))
            if summary and summary.recorded_until <= rank.processes[0].end:
                del wanted[summary.identity]
                for name, columns in tables_of_rank(rank, summary, job.selection):
                    for key, values in columns.items():
                        tables.setdefault(name, {}).setdefault(key, []).extend(values)
    if wanted:
        raise GilmonError("the trace has been changed or removed since this report was made.")
    return {name: with_types(columns) for name, columns in tables.items()}


def _read(
    sources: list[Source], selection: Selection, cores: int
) -> tuple[list[RankSummary], list[Finding]]:
    summaries: list[RankSummary] = []
    findings: list[Finding] = []
    errors: list[GilmonError] = []
    shared: dict[object, object] = {}
    with progress("Reading ranks", len(sources) if len(sources) > 1 else 0) as advance:
        for source in sources:
            try:
                found = _summaries(source, selection, cores, summaries)
                summaries += (_deduplicated(summary, shared) for summary in found)
            except GilmonError as error:
                errors.append(error)
                if not source.incidental and rank_in_name(source.path) is None:
                    raise
                findings.append(skipped(source, error))
            if source.superseded:
                what = (
                    source.path.name
                    if isinstance(source.location, Path)
                    else "an unfinished recording"
                )
                message = f"This reads {what}, which is newer than {source.superseded.name} itself."
                findings.append(Finding("incomplete", message))
            advance(1)
    if earlier := [path for source in sources for path in source.earlier]:
        commands = [f"`gilmon report {shlex.quote(str(path))}`" for path in earlier[-_RUNS_NAMED:]]
        others = f"{words.counted(len(earlier), 'other run')} to the same path"
        if sources[0].path.name.startswith("stall-"):
            others = f"{words.counted(len(earlier), 'other incident')} in that folder"
        message = f"Left out: {others}. See {', '.join(commands)}."
        findings.append(Finding("skipped_file", message))
    if not summaries and selection.window is None:
        raise errors[0]
    _tell_hosts_apart(summaries, findings)
    summaries = without_copies(summaries, lambda summary: summary.main)
    if all(source.incidental for source in sources):
        summaries = _of_latest_job(summaries, findings)
    return summaries, findings


def _job(
    summaries: list[RankSummary],
    findings: list[Finding],
    selection: Selection,
    outside: Set[int | None] = frozenset(),
) -> Job:
    job = build_job(summaries, findings, outside)
    victim = selection.victim
    job.selection = selection
    if victim is not None and not job.victims and (job.roles or not job.has_no_gil):
        names = dict.fromkeys(t.name for r in summaries for p in r.processes for t in p.threads)
        raise GilmonError(
            f"no victim's name contains {victim!r}; the threads are {', '.join([*names][:20])}."
        )
    return job


def _tell_hosts_apart(summaries: list[RankSummary], findings: list[Finding]) -> None:
    """From outside, a rank that `mp.spawn` started may be known only by its index on its host."""
    local = [s for s in summaries if s.rank is not None and not s.world_size]
    hosts = sorted({summary.main.facts.host for summary in local})
    if len(hosts) > 1 and len({summary.rank for summary in local}) < len(local):
        each = 1 + max(summary.rank or 0 for summary in local)
        for summary in local:
            summary.rank = (summary.rank or 0) + each * hosts.index(summary.main.facts.host)
        message = (
            "The ranks' own numbers are not known, so they are numbered by their hosts' names."
        )
        findings.append(Finding("sampled", message))


def _of_latest_job(summaries: list[RankSummary], findings: list[Finding]) -> list[RankSummary]:
    """A job leaves the files of a larger one's higher ranks lying in its folder."""
    sized = [summary for summary in summaries if summary.world_size]
    size = max(sized, key=lambda summary: summary.main.end).world_size if sized else None
    if stale := [summary.rank for summary in sized if summary.world_size != size]:
        message = f"Left out: {words.ranks(stale)} of an earlier job of another size."
        findings.append(Finding("skipped_file", message))
    return [summary for summary in summaries if summary.world_size in (None, size)]


def skipped(source: Source, error: GilmonError) -> Finding:
    rank = rank_in_name(source.path)
    if rank is None:
        return Finding("skipped_file", f"Left out: {error}")
    return Finding("incomplete", f"The trace of rank {rank} is left out: {error}")


def build_job(
    summaries: list[RankSummary], findings: list[Finding], outside: Set[int | None] = frozenset()
) -> Job:
    """`outside` are the ranks that have nothing in its window."""
    job = Job(summaries, outside)
    job.findings = run.all_findings(job, findings, outside)
    return job


def encode_summaries(ranks: Sequence[Rank]) -> bytes:
    """Returns what is stored with a trace: the summaries for the default choice of victims."""
    summaries = [summarize(rank, Selection()) for rank in ranks if rank.processes]
    try:
        return msgspec.msgpack.encode(summaries)
    except OverflowError:  # An edited file can have numbers of any size, and gets no summary.
        return b""


def decode_summaries(data: bytes | None) -> list[RankSummary]:
    """Returns none if they cannot be used."""
    try:
        return _SUMMARIES.decode(data or b"")
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []


def _summaries(
    source: Source, selection: Selection, cores: int, others: list[RankSummary]
) -> list[RankSummary]:
    if source.stands_in and isinstance(source.location, SpoolFolder):
        from gilmon.blame.recording import Window

        spans = [(rank.main.start, rank.recorded_until) for rank in others[:1]]
        ranks = [
            r for span in spans for r in read_recording(source.location, [], Window(*span)).ranks
        ]
        ranks = [rank for rank in ranks if rank.processes[0].end > rank.processes[0].start]
        for rank in ranks:
            rank.processes[0].facts.is_dump = True
        return [summarize(rank, selection) for rank in ranks if has_window(rank, selection)]
    if isinstance(source.location, Path) and selection == Selection():
        with reading(source.location):
            if stored := decode_summaries(read_summary(source.location)):
                return stored
    ranks = [rank for rank in read_contents(source.location, cores).ranks if rank.processes]
    if not ranks:
        raise NoGilDataError(source.path)
    return [summarize(rank, selection) for rank in ranks if has_window(rank, selection)]


def _deduplicated(summary: RankSummary, shared: dict[object, object]) -> RankSummary:
    """The ranks of a job run the same code. Keeping each stack once keeps a thousand of them
    small."""

    def once(value: T) -> T:
        return shared.setdefault(value, value)  # type: ignore[return-value]

    for holder in summary.holders:
        holder.fix = once(holder.fix)
        for part in holder.parts:
            part.site = once(part.site)
    for site in summary.wait_sites:
        site.stack = once(site.stack)
    for place in summary.places.values():
        place.stack = once(place.stack)
    summary.stacks = [(thread, once(site), ns) for thread, site, ns in summary.stacks]
    return summary
