"""The section on event loops."""

from gilmon.analysis.findings import loops, words
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.findings.words import duration, percent
from gilmon.analysis.job.job import MINOR_SHARE, Job
from gilmon.analysis.summary import LagCause, LagKind
from gilmon.model import FREEZE_NS
from gilmon.render.cells import Cell, Section, where_cell

TITLE = "Why the event loop froze"
_LOOPS_DESCRIBED = 3


def _kind(job: Job, kind: LagKind) -> str:
    return {
        "callback": "in its own callbacks",
        "gil": Terms(job).stalled,
        "gc": "in garbage collection",
        "run_queue": "waiting for a CPU",
    }[kind]


def _cause(cause: LagCause) -> Cell:
    label = {"callback": "callback", "gil": "pause" if cause.site.pause else "GIL"}.get(
        cause.lag_kind
    )
    if label is None:
        return [("", cause.lag_kind.replace("_", " "))]
    return [("", label), ("faint", cause.site.syscall or cause.site.cause)]


def loops_section(job: Job, top: int) -> Section:
    section = Section(TITLE, [], [">Frozen", "Thread", "Where", "Cause", ">Longest"])
    frozen = [(rank, loop) for rank, loop in job.loops if loop.freezes][:_LOOPS_DESCRIBED]
    for rank, loop in frozen:
        parts = ", ".join(
            f"{duration(lag_ns)} {_kind(job, kind)}"
            for kind, lag_ns in loop.lag_ns.items()
            if lag_ns >= MINOR_SHARE * loop.frozen_ns
        )
        subject = words.capitalized(loops.name(job, rank, loop))
        longest = f", the longest {duration(loop.longest_ns)}" if loop.freezes > 1 else ""
        section.text.append(
            f"{subject} had {words.counted(loop.freezes, 'freeze')} of {duration(FREEZE_NS)} or "
            f"more{longest}. It was frozen for {duration(loop.frozen_ns)} of "
            f"{duration(loop.ran_ns)}: {parts}."
        )
        notable = loops.notable_causes(loop)
        for place, cause in enumerate(loop.causes):
            if cause in notable or (place < top and cause.harm >= MINOR_SHARE * loop.harm):
                share = percent(cause.cost_ns / loop.frozen_ns)
                section.rows.append(
                    [
                        [("strong", f"{duration(cause.cost_ns)} {share:>4}")],
                        words.thread_in(loop.worker, cause.thread).removeprefix("the "),
                        "" if cause.lag_kind == "run_queue" else where_cell(cause.site),
                        _cause(cause),
                        [
                            ("", duration(cause.max_hold_ns)),
                            ("faint", words.counted(cause.holds, "freeze")),
                        ],
                    ]
                )
    return section
