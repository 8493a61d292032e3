"""Writes recordings and traces as one trace."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from gilmon.analysis.findings.ranks import describe_clocks
from gilmon.analysis.findings.words import duration
from gilmon.analysis.job.clocks import ClockFix, align_clocks
from gilmon.analysis.summary import Syncs
from gilmon.analysis.timeline.steps import find_steps
from gilmon.analysis.views import collectives
from gilmon.errors import GilmonError
from gilmon.intervals import gaps
from gilmon.loading import encode_summaries, skipped
from gilmon.messages import notify, progress
from gilmon.model import Rank, Spans, tables_of
from gilmon.paths import Rivalry, drafting, prepare_output, put_in_place, replacing
from gilmon.traces.chrome.writer import write_json
from gilmon.traces.combine import Timeline
from gilmon.traces.contents import Contents, read_contents
from gilmon.traces.copies import without_copies
from gilmon.traces.earlier_runs import Reason
from gilmon.traces.sources import find_sources


def write_recording(
    contents: Contents, path: Path, rivalry: Rivalry | None = None, keep: Reason | None = None
) -> tuple[bytes, Path]:
    """Writes one recording with its torch traces. Returns the summary stored with it, and where
    `put_in_place` has put it."""
    with drafting(path) as draft:
        summary = _write(Timeline(contents.ranks, contents.files, {}, keep), draft, path)
        return summary, put_in_place(draft, path, rivalry)


def merge(paths: Iterable[str | os.PathLike[str]], output: str | os.PathLike[str]) -> None:
    target = prepare_output(output)
    sources = find_sources(paths)
    parts: list[Contents] = []
    suspects: list[Contents] = []
    with progress("Reading", len(sources) if len(sources) > 1 else 0) as advance:
        for source in sources:
            try:
                parts.append(read_contents(source.location))
            except GilmonError as error:
                if not source.incidental or (not parts and source is sources[-1]):
                    raise
                notify(skipped(source, error).message)
                continue
            is_output = os.path.abspath(source.path) == str(target)
            if source.incidental and (is_output or len(parts[-1].ranks) > 1):
                suspects.append(parts[-1])
            advance(1)
    for file in (file for part in parts for file in part.files if file.source.truncated):
        notify(f"{file.source.path} is cut off; merging what it has.")
    if len(sources) == 1:
        write_recording(parts[0], target)
        return
    for suspect in suspects:
        parts = _without_earlier_merge(parts, suspect)
    parts = _without_copied_parts(parts)
    _join_halves(parts)
    ranks = [rank for part in parts for rank in part.ranks]
    fixes = _clock_fixes(ranks)
    recorded = without_copies([r for r in ranks if r.processes], lambda rank: rank.processes[0])
    ranks = recorded + [rank for rank in ranks if not rank.processes]
    ranks.sort(key=lambda rank: (rank.number is None, rank.number or 0))
    shifts = {number: fix.shift_ns for number, fix in fixes.items()}
    _warn_of_gaps(parts, shifts)
    with replacing(target) as draft:
        _write(
            Timeline(ranks, [file for part in parts for file in part.files], shifts), draft, target
        )


def _warn_of_gaps(parts: list[Contents], shifts: dict[int | None, int]) -> None:
    """The cycles that a profiler's schedule cut from one recording follow one another by design."""
    times: dict[object, list[int]] = defaultdict(list)
    for rank in (rank for part in parts for rank in part.ranks):
        own = [time for process in rank.processes[:1] for time in (process.start, process.end)]
        for spans in () if own else filter(len, tables_of(rank.torch).values()):
            own += int(spans.start.min()), int(spans.end.max())
        recording = rank.processes[0].facts.recording if rank.processes else ""
        times[recording or id(rank)] += (time + shifts.get(rank.number, 0) for time in own)
    spans = Spans.of(0, *([end(own) for own in times.values() if own] for end in (min, max)))
    if len(apart := gaps(spans)[1:-1]):
        notify(
            f"the inputs do not all overlap in time: nothing was recorded for "
            f"{duration(apart.duration.max())} between two of them. Are they from one run?"
        )


def _write(timeline: Timeline, draft: Path, target: Path) -> bytes:
    """Returns the trace's summary."""
    summary = encode_summaries(timeline.ranks(target))
    if target.name.endswith(".pftrace"):
        from gilmon.traces.perfetto.writer import write_pftrace

        write_pftrace(draft, timeline.header(), timeline.parts())
    else:
        write_json(draft, target.name, timeline.header(), timeline.parts(), summary)
    return summary


def _without_earlier_merge(parts: list[Contents], suspect: Contents) -> list[Contents]:
    """A file in the folder is no input if all its recordings are there beside it."""

    def recordings(part: Contents) -> set[str]:
        return {process.facts.recording for rank in part.ranks for process in rank.processes}

    others = [part for part in parts if part is not suspect]
    covered = set().union(*map(recordings, others))
    return others if recordings(suspect) and recordings(suspect) <= covered else parts


def _without_copied_parts(parts: list[Contents]) -> list[Contents]:
    """An input whose recordings are all in others is left out whole, torch's events too."""

    def fullness(part: Contents) -> tuple[int, int]:
        return len(part.ranks), sum(file.source.path.stat().st_size for file in part.files)

    fullest_first = sorted(parts, key=fullness, reverse=True)
    recorded = [(part, rank) for part in fullest_first for rank in part.ranks if rank.processes]
    needed = {id(part) for part, _ in without_copies(recorded, lambda pair: pair[1].processes[0])}
    return [part for part in parts if id(part) in needed or not part.ranks[0].processes]


def _join_halves(parts: list[Contents]) -> None:
    """A torch trace and a GIL recording of one process are one rank, though only one may say
    which."""
    recorded = [rank for part in parts for rank in part.ranks if rank.processes]
    for part in parts:
        half = part.ranks[0]
        file = next(iter(part.files), None)
        if half.processes or file is None or file.rank_of_pid:
            continue
        owners = [rank for rank in recorded if rank.torch_pid in file.pids]
        if len(owners) == 1 and half.number is None:
            half.number = file.rank = owners[0].number
        elif len(owners) == 1 and owners[0].number is None:
            owners[0].number = owners[0].processes[0].facts.rank = half.number
            owners[0].processes[0].facts.world_size = half.world_size
            for other in (
                f for p in parts if any(r is owners[0] for r in p.ranks) for f in p.files
            ):
                other.rank = half.number


def _clock_fixes(ranks: list[Rank]) -> dict[int | None, ClockFix]:
    by_number: dict[int | None, tuple[str, list[Syncs]]] = {}
    for rank in ranks:
        seen = collectives.find_syncs(rank, find_steps(rank))
        host = rank.processes[0].facts.host if rank.processes else ""
        known_host, known = by_number.get(rank.number, (host, seen))
        best = [
            max(pair, key=lambda syncs: len(syncs.step)) for pair in zip(known, seen, strict=True)
        ]
        by_number[rank.number] = known_host or host, best
    fixes = dict(zip(by_number, align_clocks(list(by_number.values())), strict=True))
    for sentence in describe_clocks(fixes):
        notify(sentence)
    return fixes
