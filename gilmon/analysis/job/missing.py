"""How much of a job its recording lacks. What is missing may have been anything."""

from dataclasses import dataclass

from gilmon.analysis.summary import CONTENDED_AT_ONCE_NS, CONTENDED_SHARE, RankSummary

# Sampling misses moments here and there, which on average are like those that it saw.
_NOTABLY_MISSED = 0.1


@dataclass(frozen=True)
class Missing:
    # Of the process that lacks most: its gaps, and their share of the time that would count.
    gap_ns: int
    gap_share: float
    # The share of the time in which sampling could not keep up, if that is notable.
    missed_share: float
    # Something else is missing, and nothing says how much.
    is_unbounded: bool

    @property
    def could_hide_contention(self) -> bool:
        is_long = self.gap_ns >= CONTENDED_AT_ONCE_NS or self.gap_share >= CONTENDED_SHARE
        return is_long or self.missed_share > 0 or self.is_unbounded

    @property
    def share(self) -> float:
        """The most of the time that can be missing."""
        return 1 if self.is_unbounded else max(self.gap_share, self.missed_share)


def find_missing(ranks: list[RankSummary]) -> Missing:
    processes = [process for rank in ranks for process in rank.processes]
    missed = max(rank.main.facts.missed_ns / rank.main.counted_ns for rank in ranks)
    # Lost blocks and marks leave no gap, and neither did lost events before gilmon 0.4.
    has_dropped = any(p.facts.dropped_events and not p.facts.has_gaps for p in processes)
    # Starting and ending a trace both take the GIL, so one with no thread has lost all its events.
    is_blank = any(
        not (main.threads or main.facts.is_attached or main.facts.gil_disabled)
        for main in (rank.main for rank in ranks)
    )
    is_partial = any(process.facts.is_partial for process in processes)
    return Missing(
        max(process.unrecorded_ns for process in processes),
        max(p.unrecorded_ns / (p.unrecorded_ns + p.counted_ns) for p in processes),
        min(missed, 1) if missed >= _NOTABLY_MISSED else 0,
        is_partial or has_dropped or is_blank,
    )
