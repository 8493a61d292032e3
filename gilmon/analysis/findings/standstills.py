"""What is said of ranks that stood still while someone was attached."""

from collections import defaultdict
from collections.abc import Iterator

from gilmon.analysis.findings import words
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.job.job import Finding, Job
from gilmon.model import Standstill
from gilmon.sites import Site

_PLACES_SHOWN = 3


def _by_place(job: Job) -> list[tuple[list[int | None], Standstill]]:
    """Puts the fewest ranks first, since the others usually wait for those. A main thread may just
    be waiting for other threads, and if those are contended, that is the news."""
    if job.is_contended and not any(rank.main.facts.hangs for rank in job.ranks):
        return []
    places = defaultdict(list)
    for rank in job.ranks:
        if (still := rank.main.facts.standstill) and not rank.main.facts.hangs:
            places[Site(still.stack).frame].append((rank.rank, still))
    return [
        (
            [rank for rank, _ in pairs],
            min((still for _, still in pairs), key=lambda s: s.duration_ns),
        )
        for pairs in sorted(places.values(), key=len)
    ]


def _who(job: Job, ranks: list[int | None], still: Standstill) -> str:
    return words.thread(still.thread) + (f" of {words.ranks(ranks)}" if job.is_distributed else "")


def standstill_sentence(job: Job) -> str:
    if not (places := _by_place(job)):
        return ""
    (ranks, first), *others = places[:_PLACES_SHOWN]
    shortest_ns = min(still.duration_ns for _, still in places)
    sentence = f"{_who(job, ranks, first)} has stood still for {words.duration(shortest_ns)} at "
    sentence += words.line(first.stack)
    rest = (f", {_who(job, some, still)} at {words.line(still.stack)}" for some, still in others)
    return words.capitalized(f"{sentence}{''.join(rest)}.")


def standstills(job: Job) -> Iterator[Finding]:
    for ranks, still in _by_place(job):
        message = (
            f"{_who(job, ranks, still)} was not seen to {Terms(job).move} for "
            f"{words.duration(still.duration_ns)}. {still.text}"
        )
        yield Finding("standstill", words.capitalized(message))
