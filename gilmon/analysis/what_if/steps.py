"""The steps of all ranks side by side, and what they show of a quicker run."""

from functools import cached_property

import numpy as np

from gilmon.analysis import heuristics as guess
from gilmon.analysis.summary import Pace, RankSummary
from gilmon.analysis.what_if.deadlines import pace_of_steps
from gilmon.analysis.what_if.device import Caused, caused_in
from gilmon.intervals import by_step
from gilmon.model import Floats, Mask


class JobSteps:
    """Its matrices have a row for each rank that steps, and a column for each step. What
    torch.profiler added to a step is in none of them."""

    def __init__(self, ranks: list[RankSummary]) -> None:
        self.indexes = [index for index, rank in enumerate(ranks) if rank.steps.number]
        self.ranks = [ranks[index] for index in self.indexes]
        self.numbers = np.unique([number for rank in self.ranks for number in rank.steps.number])
        self._teams = [[v for v in rank.main.victims if v.steps] for rank in self.ranks]
        self._matrices: dict[str, Floats] = {}

    def matrix(self, column: str) -> Floats:
        if column not in self._matrices:
            rows = [(rank.steps.number, getattr(rank.steps, column)) for rank in self.ranks]
            self._matrices[column] = by_step(self.numbers, rows)
        return self._matrices[column]

    @cached_property
    def held_up(self) -> Floats:
        return self.matrix("gil_wait") + self.matrix("indirect") + self.matrix("delay")

    @cached_property
    def caused(self) -> list[Caused]:
        return [caused_in(rank.steps) for rank in self.ranks]

    @cached_property
    def kernels_ns(self) -> float:
        """No mean step is shorter than this."""
        work_ns = max(rank.steps.kernels_ns for rank in self.ranks)
        return min(work_ns, self.mean_ns) * (work_ns <= guess.MOST_KERNEL_STEPS * self.mean_ns)

    @cached_property
    def shows_its_device(self) -> bool:
        """A tick may hide a GPU job's stalls too, so the GPU is named only if it was seen busy."""
        return any(
            rank.steps.kernels_ns or rank.time.device > guess.CALM_STEP_SHARE * rank.time.total
            for rank in self.ranks
        )

    @cached_property
    def runs_ahead(self) -> bool:
        """Tells whether most steps end without the trainer having waited for its GPU at all."""
        steps = [rank.steps for rank in self.ranks if rank.main.facts.uses_device]
        waiting = (max(own.drained, sum(map(bool, own.device))) / len(own.number) for own in steps)
        return not guess.is_most(min(waiting, default=1), 1)

    @cached_property
    def kept_share(self) -> float:
        victims = [victim for team in self._teams for victim in team]
        return sum(v.kept_ns for v in victims) / max(sum(v.held_up_ns for v in victims), 1)

    @cached_property
    def _lengths(self) -> Floats:
        return np.maximum(self.matrix("duration") - self.matrix("profiling"), 0)

    @cached_property
    def durations(self) -> Floats:
        durations: Floats = np.nanmean(self._lengths, axis=0)
        return durations

    @cached_property
    def mean_ns(self) -> float:
        return float(self.durations.mean())

    @cached_property
    def noise_share(self) -> float:
        """The middle half of the steps differ by this share of one, apart from their holdups."""
        low, high = np.percentile(self.durations - np.nanmax(self.held_up, axis=0), (25, 75))
        return float((high - low) / max(self.mean_ns, 1))

    @cached_property
    def _collecting(self) -> Floats:
        return np.minimum(self.matrix("gc"), self.matrix("delay"))

    @cached_property
    def _running(self) -> Floats:
        return np.maximum(self.matrix("running") - self._collecting - self.matrix("profiling"), 0)

    @cached_property
    def running_ns(self) -> list[float]:
        """Returns the time on a CPU that each rank's trainer needs in a mean step."""
        running_ns: list[float] = np.nan_to_num(self._running).mean(axis=1).tolist()
        return running_ns

    @cached_property
    def queued_ns(self) -> float:
        """A trainer waits this long for a core in a mean step, other than behind a holder."""
        behind = self.matrix("delay") - self._collecting
        return float(np.nan_to_num(self.matrix("run_queue") - behind).clip(0).mean())

    @cached_property
    def slowing(self) -> float:
        """A wait costs this multiple of its length, since caches go cold in it."""
        is_calm = self.held_up <= guess.CALM_STEP_SHARE * self._lengths
        is_stalled = self.held_up >= guess.STALLED_STEP_SHARE * self._lengths
        if not (compared := min(is_calm.sum(), is_stalled.sum())):
            return 1
        excess = (self._running[is_stalled] - self._running[is_calm].mean()).sum()
        extra = np.clip(excess / max(self.held_up[is_stalled].sum(), 1), 0, guess.MOST_SLOWING)
        return float(1 + extra * guess.ramp(compared, 1, guess.STEPS_TO_COMPARE))

    @cached_property
    def parties(self) -> list[list[int]]:
        """Returns the rows of the ranks that wait for one another, directly or not."""
        if not all(rank.groups for rank in self.ranks):
            return [list(range(len(self.ranks)))]
        parties: list[set[int]] = []
        for group in {frozenset(group) for rank in self.ranks for group, _ in rank.groups}:
            joined = set(group).union(*(party for party in parties if party & group))
            parties = [joined, *(party for party in parties if not party & group)]
        rows = ([n for n, rank in enumerate(self.ranks) if rank.rank in party] for party in parties)
        return list(filter(None, rows))

    def _of_syncs(self, column: str) -> Floats:
        by_torch, by_marks = (
            by_step(self.numbers, [(syncs.step, getattr(syncs, column)) for syncs in way])
            for way in zip(*(rank.syncs for rank in self.ranks), strict=True)
        )
        torch_knows_more = np.isfinite(by_torch).sum(axis=0) >= np.isfinite(by_marks).sum(axis=0)
        return np.where(torch_knows_more, by_torch, by_marks)

    @cached_property
    def carried_share(self) -> Floats:
        """This share of a step's holdups came after its collectives, and delays the next step's."""
        share: Floats = np.nan_to_num(self._of_syncs("afterwards") / np.maximum(self.held_up, 1))
        return share.clip(0, 1 if len(self.ranks) > 1 else 0)

    @cached_property
    def slack(self) -> Floats:
        """Returns how long each rank waited for the last one, or NaN where that is not known."""
        inside = self._of_syncs("inside")
        slack = inside.copy()
        for rows in self.parties:
            slack[rows] -= np.fmin.reduce(inside[rows], axis=0)
        slack[:, np.isfinite(inside).sum(axis=0) < min(len(inside), 2)] = np.nan
        return slack

    @cached_property
    def _paces(self) -> list[Pace]:
        """A rank with no pace has one of no length. A wait for another rank is none for a tick,
        but on a GPU it cannot be told from the wait for the device."""
        is_on_cpu = [[not rank.main.facts.uses_device] for rank in self.ranks]
        own_lengths = self._lengths - np.nan_to_num(self.slack) * is_on_cpu
        return [
            next((victim.pace for victim in team if victim.pace), None) or pace_of_steps(*rows)
            for team, *rows in zip(
                self._teams, own_lengths, self.held_up, self.matrix("indirect"), strict=True
            )
        ]

    @cached_property
    def absorbed_by_ticks(self) -> Floats:
        return np.array([pace.absorbed_ns for pace in self._paces], np.float64)

    @cached_property
    def overruns(self) -> Floats:
        """A rank that takes one step to a tick gains in each step only what goes beyond that."""
        beyond = self._lengths - [[pace.period_ns] for pace in self._paces]
        jitter = np.array([[guess.tick_jitter_ns(pace.period_ns)] for pace in self._paces])
        is_paced = (np.abs(beyond) < jitter).mean(axis=1, keepdims=True) >= guess.ON_TIME_SHARE
        # A step that is shorter than a tick is not held to one.
        return np.where(is_paced & (beyond > -jitter), beyond.clip(0), np.inf)

    @cached_property
    def _is_calm(self) -> Mask:
        """A job that runs ahead makes up for a stall in the next steps, which then go with it. It
        has done so once it has to wait for its GPU again."""
        is_calm = np.nanmax(self.held_up, axis=0) <= guess.CALM_STEP_SHARE * self.durations
        has_caught_up = is_calm.copy()
        for rank, waited in zip(self.ranks, self.matrix("device"), strict=True):
            if waited.any() and not guess.is_most(rank.steps.drained, len(rank.steps.number)):
                has_caught_up &= waited > guess.CALM_STEP_SHARE * self.mean_ns
        return is_calm & np.append(False, has_caught_up[:-1])  # type: ignore[no-any-return]

    def _against_calm_steps(self, figures: Floats) -> tuple[Floats, Floats]:
        """Returns by how much each row's mean is above that of the calm steps, and the error."""
        is_calm = self._is_calm
        calm, others = int(is_calm.sum()), int((~is_calm).sum())
        if calm < guess.STEPS_TO_COMPARE:
            return np.zeros(len(figures)), np.zeros(len(figures))
        figures = np.nan_to_num(figures)
        error = figures[:, is_calm].std(axis=1, ddof=1) * np.sqrt(others / calm / len(is_calm))
        return figures.mean(axis=1) - figures[:, is_calm].mean(
            axis=1
        ), guess.STANDARD_ERRORS * error

    @cached_property
    def absorbed_as_calm_steps_show(self) -> Floats:
        """Stalled steps that are blocked for less time than calm ones have made up for their waits.
        If they are shorter than the calm ones, though, they are steps of another kind."""
        parts = "running", "gil_wait", "indirect", "run_queue"
        blocked = (self.matrix("duration") - sum(map(self.matrix, parts))).clip(0)
        more_blocked, error = self._against_calm_steps(blocked)
        longer, doubt = self._against_calm_steps(self._lengths)
        are_alike = longer + doubt >= -guess.CALM_STEP_SHARE * self.mean_ns
        return np.where(are_alike, (-more_blocked - error).clip(0) * len(self.numbers), 0)

    @cached_property
    def gain_that_calm_steps_show(self) -> float:
        """The mean step is at least this much longer than the calm ones."""
        longer, error = self._against_calm_steps(self.durations[None])
        return 0 if self.runs_ahead else max(float(longer[0] - error[0]), 0)
