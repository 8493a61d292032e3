"""What the experiments measured, in words."""

from collections.abc import Iterator

from gilmon.analysis.findings import words
from gilmon.analysis.job.job import Job
from gilmon.model import Experiment

_CHANGES = {
    "hold_back": "with {} held back",
    "switch_interval": "with a shorter switch interval",
    "gc_freeze": "with the heap frozen",
    "gc_in_step": "with the heap frozen and garbage collected at fixed steps",
}


def _change(experiment: Experiment) -> str:
    return _CHANGES[experiment.kind].format(words.thread(experiment.thread))


def _milliseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:,.{1 if nanoseconds >= 1e6 else 2}f} ms"


def outcome(experiment: Experiment) -> str:
    if experiment.skipped:
        return f"No result {_change(experiment)}: {experiment.skipped[:200]}."
    before, after, error = map(
        _milliseconds, (experiment.before_ns, experiment.after_ns, experiment.error_ns)
    )
    return (
        f"Measured{'' if experiment.has_gained else ' no gain'}: {_change(experiment)}, the step "
        f"of {before} took {after}, give or take {error}."
    )


def measured_gain(job: Job) -> str:
    """Returns the sentence that opens the report, if a trial gained anything."""
    return next((outcome(e) for e in job.experiments if e.has_gained), "")


def in_words(experiment: Experiment) -> str:
    return " ".join([outcome(experiment), *_remarks(experiment)])


def _remarks(experiment: Experiment) -> Iterator[str]:
    if experiment.steps_needed:
        more = "a result" if experiment.skipped else "a tight result"
        yield f"For {more} the run needs about {experiment.steps_needed:,} steps."
    if not experiment.has_gained:
        return
    if experiment.kind == "hold_back":
        yield "Moving its work to another process would gain that."
    if (speed := experiment.others_speed) is not None:
        yield words.capitalized(
            f"{words.thread(experiment.thread)} then got {100 * speed:.0f}% of its usual CPU time."
        )
    if experiment.kind == "gc_in_step":
        yield f"The process's peak memory grew by {experiment.grown_bytes / 2**20:,.0f} MiB."
    if experiment.apply:
        yield "To apply it, put this just before the loop:"


def why_there_are_none(job: Job) -> Iterator[str]:
    if (tried := job.ranks[0].main.facts.experiments) is None or job.experiments:
        return
    if tried.steps_needed:
        yield (
            f"The run ended before any trial began. Experiments need at least "
            f"{tried.steps_needed} steps, marked by an optimizer or by `step()`."
        )
    else:
        yield "No other thread and no garbage collection took enough time to be worth a trial."
