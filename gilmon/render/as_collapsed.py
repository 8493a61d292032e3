"""The blame as collapsed stacks, which speedscope and flame graph tools read."""

from collections import defaultdict

from gilmon.analysis.job.job import Job
from gilmon.messages import printable


def stacks(job: Job) -> str:
    """Each line has a stack, outermost first, and the microseconds for which it held victims up."""
    totals: dict[str, float] = defaultdict(float)
    for culprit in job.culprits:
        # A holder keeps only its costliest parts, which therefore stand for all of its cost.
        scale = culprit.cost_ns / max(sum(part.cost_ns for part in culprit.parts), 1)
        for part in culprit.parts:
            site = part.site
            names = [culprit.holder.thread]
            if site.is_collector and not site.is_import:
                names.append("garbage collection")
            names += (f"{frame.function} ({frame.place})" for frame in reversed(site.stack))
            names += (frame.function for frame in reversed(site.native))
            stack = ";".join(printable(name).replace(";", ",") for name in names)
            totals[stack] += part.cost_ns * scale / 1000
    return "".join(f"{stack} {round(us)}\n" for stack, us in totals.items() if round(us))
