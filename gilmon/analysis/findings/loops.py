"""What is said of event loops: how long they froze, at which line, and what to change."""

from collections.abc import Iterator

from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import advice, words
from gilmon.analysis.job.job import Finding, Job
from gilmon.analysis.summary import LagCause, Loop
from gilmon.model import FREEZE_NS
from gilmon.sites import Site

_MAX_FINDINGS = 3
# A cause gets a finding if it does this much of the loop's harm, and either makes long freezes
# that add up or takes this much of the loop's time.
_NOTABLE_HARM = 0.05
_NOTABLE_NS = 50_000_000
_NOTABLE_SHARE = 0.05
_SLEEPS = ("nanosleep", "clock_nanosleep", "pselect6", "select")
_IN_A_THREAD = (
    "Run it in a thread, with `await asyncio.to_thread(...)`. FastAPI does that for a handler "
    "that is a plain `def`."
)
# FastAPI's and Starlette's functions that turn what a handler returned into bytes.
_ENCODERS = ("serialize_response", "render")
_ON_A_LARGE_RESPONSE = (
    "It is encoding what a handler returned, which happens on the loop even for a plain `def`. "
    "Look for the handler with the largest responses, and return less at a time."
)
# Samples cannot tell one long call from a loop that does little but make short ones.
_NOT_IN_A_THREAD = (
    "That call keeps the GIL, so moving it to a thread helps only if each call is short."
)


def notable_causes(loop: Loop) -> list[LagCause]:
    def is_notable(cause: LagCause) -> bool:
        # On any machine a thread loses its core now and then.
        is_long = cause.max_hold_ns >= guess.LONG_STALL_NS and cause.lag_kind != "run_queue"
        adds_up = cause.cost_ns >= _NOTABLE_SHARE * loop.ran_ns
        is_known = cause.lag_kind == "run_queue" or cause.site.cause != "unknown"
        return is_known and cause.cost_ns >= _NOTABLE_NS and (is_long or adds_up)

    return [c for c in loop.causes if c.harm >= _NOTABLE_HARM * loop.harm and is_notable(c)]


def has_frozen(job: Job) -> bool:
    return any(notable_causes(loop) for _, loop in job.loops)


def name(job: Job, rank: int | None, loop: Loop) -> str:
    of_rank = f" of {words.ranks([rank])}" if job.is_distributed else ""
    return f"the event loop on {words.thread_in(loop.worker, loop.thread)}{of_rank}"


def _culprit(cause: LagCause) -> str:
    """Names it, as in "its own callback, in native code (json.dumps, app.py:9)"."""
    if cause.lag_kind == "run_queue":
        return "waiting for a CPU"
    if cause.site.is_collector:
        return "garbage collection"
    where = words.where(cause.site)
    doing = words.doing(cause.site) + words.aside(where)
    if cause.lag_kind == "callback":
        return f"its own callback, {doing}"
    how = "pausing it" if cause.site.pause else "holding the GIL"
    return f"{words.thread(cause.thread)} {how}, {doing}"


def loop_sentence(job: Job) -> str:
    """With steps, a loop is news only if it froze."""
    if not job.loops:
        return ""
    rank, loop = job.loops[0]
    causes = notable_causes(loop)
    subject = words.capitalized(name(job, rank, loop))
    if not causes and (job.steps or not loop.serves):
        return ""
    if not loop.freezes:
        froze_early = any(rank.start_up and rank.start_up.longest_freeze_ns for rank in job.ranks)
        when = " after start-up" * froze_early
        return f"{subject} never froze for {words.duration(FREEZE_NS)} or more{when}."
    times = "once, for" if loop.freezes == 1 else f"{loop.freezes:,} times, for up to"
    sentence = f"{subject} froze {times} {words.duration(loop.longest_ns)}."
    if not causes:
        return sentence
    share = words.percent(causes[0].cost_ns / loop.frozen_ns)
    return f"{sentence} The worst cause, with {share} of that time, was {_culprit(causes[0])}."


def names_holder(job: Job, holder: Site) -> bool:
    """Tells whether the `loop_sentence` has blamed this holder of the GIL already."""
    worst = notable_causes(job.loops[0][1])[:1] if job.loops else []
    return any(cause.lag_kind == "gil" and cause.site.frame == holder.frame for cause in worst)


def loop_findings(job: Job) -> Iterator[Finding]:
    """The workers of a server have the same causes, and the worst stands for all."""
    found: dict[object, tuple[int | None, Loop, LagCause]] = {}
    for rank, loop in job.loops:
        for cause in notable_causes(loop):
            found.setdefault((cause.lag_kind, cause.site.frame), (rank, loop, cause))
    for rank, loop, cause in list(found.values())[:_MAX_FINDINGS]:
        fact = (
            f"{words.capitalized(name(job, rank, loop))} stood still for up to "
            f"{words.duration(cause.max_hold_ns)}, and for {words.duration(cause.cost_ns)} in all"
        )
        yield Finding(
            "loop_blocked", f"{fact}, {_why(cause)}. {_advice(job, cause)}", cause.cost_ns
        )


def _why(cause: LagCause) -> str:
    site = cause.site
    if cause.lag_kind == "run_queue":
        return "while its thread waited for a CPU"
    if site.is_collector:
        return "during garbage collection"
    who = "its own callback" if cause.lag_kind == "callback" else words.thread(cause.thread)
    how = (
        ""
        if cause.lag_kind == "callback"
        else " in its way,"
        if site.pause
        else " holding the GIL,"
    )
    return f"while {who} was{how} {words.doing(site)} {words.at(site)}"


def _advice(job: Job, cause: LagCause) -> str:
    site = cause.site
    if cause.lag_kind == "run_queue":
        return "Leave it a core: run fewer threads or workers, or lower `torch.set_num_threads`."
    if site.is_import:
        return "Import that at start-up."
    if site.cause == "gc":
        return advice.on_a_collector(site, cause.max_hold_ns, job.ranks[0].main.facts)
    if cause.lag_kind != "callback":
        if site.cause == "python":
            return advice.on_busy_code(site)
        return advice.on_a_call_that_keeps_it(site)
    if (
        any(frame.function in _ENCODERS and frame.package for frame in site.stack)
        and not site.own_frame
    ):
        return _ON_A_LARGE_RESPONSE
    if not site.own_frame and site.package:
        return advice.on_busy_code(site)
    if site.cause == "python":
        return f"{_IN_A_THREAD} Or `await asyncio.sleep(0)` between parts of the work."
    if cause.keeps_gil:
        return f"{_NOT_IN_A_THREAD} {advice.on_a_call_that_keeps_it(site)}"
    if site.syscall in _SLEEPS and site.stack and "sleep(" in site.stack[0].source:
        return "Use `await asyncio.sleep(...)`."
    return _IN_A_THREAD
