"""The experiments of all ranks as one, and what they change of the estimates."""

from msgspec.structs import replace

from gilmon.analysis import heuristics as guess
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.thread_roles import Member
from gilmon.analysis.roles import thread_role
from gilmon.analysis.rows import grouped
from gilmon.analysis.summary import RankSummary
from gilmon.analysis.what_if import Spared, Step
from gilmon.model import Experiment


def of_the_job(ranks: list[RankSummary]) -> list[Experiment]:
    """Returns them best first. The ranks time the same steps, less those in which their own
    threads were still catching up. So the one with the shortest plain step speaks for all."""
    tried = (rank.main.facts.experiments for rank in ranks)
    found = []
    for alike in grouped(
        (result for own in tried if own for result in own.results),
        lambda result: (result.kind, thread_role(result.thread)),
    ):
        failed = next((r for r in alike if r.skipped and not r.steps_needed), None)
        speeds = [result.others_speed for result in alike if result.others_speed is not None]
        grown_bytes = max(result.grown_bytes for result in alike)
        timed = min(alike, key=lambda result: (bool(result.skipped), result.before_ns))
        speed = min(speeds, default=None)
        found.append(failed or replace(timed, others_speed=speed, grown_bytes=grown_bytes))
    return sorted(found, key=lambda r: (bool(r.skipped), not r.has_gained, -r.gain_ns))


def measuring(experiments: list[Experiment], culprit: Culprit) -> Experiment | None:
    """Finds the experiment that took all of this culprit's work away."""
    held_back = (e for e in experiments if e.kind == "hold_back" and not e.skipped)
    role = "" if culprit.workers or culprit.site.is_collector else culprit.holder.thread
    return next((e for e in held_back if thread_role(e.thread) == thread_role(role)), None)


def gained_shares(experiment: Experiment) -> tuple[float, float]:
    """Returns the most and the least share of the step."""
    most, least = (
        min(
            max(experiment.gain_ns + sign * experiment.error_ns, 0) / max(experiment.before_ns, 1),
            1,
        )
        for sign in (1, -1)
    )
    return most, least


def narrowed(estimate: Step, step_ns: float, experiment: Experiment) -> Step:
    best, cautious = (step_ns * (1 - share) for share in gained_shares(experiment))
    return estimate._replace(best=best, cautious=cautious)


def replace_estimates(
    experiments: list[Experiment], victim: Member, culprits: list[Culprit]
) -> None:
    """Gives the trainer and the holders the losses that were measured, where those are known."""
    tried = [(measuring(experiments, culprit), culprit) for culprit in culprits]
    most_ns = sum(c.lost_ns for e, c in tried if e is None and c is c.fixed_together[0])
    # Whatever a shorter interval has gained was lost to the GIL.
    shorter = (e for e in experiments if e.kind == "switch_interval" and e.has_gained)
    least_ns = max((gained_shares(e)[1] * victim.span_ns for e in shorter), default=0.0)
    for pairs in grouped((pair for pair in tried if pair[0]), lambda pair: id(pair[0])):
        experiment = pairs[0][0]
        most, least = gained_shares(experiment) if experiment else (0, 0)
        most_ns += most * victim.span_ns
        least_ns = max(least_ns, least * victim.span_ns)
        fixes = [culprit for _, culprit in pairs if culprit is culprit.fixed_together[0]]
        for _, culprit in pairs:
            cost_ns = culprit.fix_ns if culprit in fixes else culprit.cost_ns
            culprit.lost_ns = most * victim.span_ns * cost_ns / max(sum(c.fix_ns for c in fixes), 1)
    if any(experiment for experiment, _ in tried):
        culprits.sort(key=lambda culprit: -culprit.lost_ns)
        # Two holders may each hide what the other costs, so only one alone is measured in full.
        is_alone = len({id(e) for e, c in tried if c.cost_ns > 0.05 * victim.thread.held_up_ns}) < 2
        best_ns = max(most_ns if is_alone else victim.lost.best, least_ns)
        victim.lost = Spared(best_ns, least_ns, best_ns)
        victim.is_contended = guess.is_contention(victim.share, 0 if least_ns else 1)
