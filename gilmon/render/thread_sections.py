"""The sections on who held the GIL, and on each thread's totals."""

from operator import attrgetter

from gilmon.analysis.findings import words
from gilmon.analysis.findings.headline import NOTABLE_SHARE, is_a_range, is_one_of_many
from gilmon.analysis.findings.holders import is_convoy, runs_to_the_interval
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.findings.words import duration, percent
from gilmon.analysis.heuristics import CONTENDED_SHARE
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.job import MINOR_SHARE, Job
from gilmon.analysis.job.thread_roles import Role
from gilmon.analysis.summary import Part
from gilmon.render.cells import Cell, Section, chosen, thread_cell, where_cell

_ROLES_SHOWN = 8


def holders_section(job: Job, top: int | None) -> Section:
    columns = [">Held up", "Thread", "Where", "Cause", ">Longest"]
    section = Section(Terms(job).holders_title, [], columns)

    def figure(caused_ns: float) -> str:
        return f"{duration(caused_ns)} {percent(job.share_of_wait(caused_ns)):>4}"

    if job.culprits and is_one_of_many(job, first := job.culprits[0]):
        cost = f"{duration(first.fix_ns)} ({percent(job.share_of_wait(first.fix_ns))})"
        section.text.append(f"The first row is part of {words.fixed(first)}, with {cost} in all.")
    shown = chosen(job, job.culprits, top, job.is_notable)
    for culprit in shown:
        role: Cell = [("strong", culprit.site.pause)] if culprit.site.pause else []
        section.rows.append(
            [
                [("strong", figure(culprit.cost_ns))],
                thread_cell(job, culprit),
                where_cell(culprit.site) + _parts(culprit) + _chain(culprit),
                role + ([("", "mixed")] if culprit.is_mixed else _cause(culprit.parts[0])),
                [
                    ("", duration(culprit.max_hold_ns)),
                    ("faint", words.counted(culprit.holds, "pause" if role else "hold")),
                ],
            ]
        )
    blamed_ns = sum(culprit.cost_ns for culprit in job.culprits)
    for label, caused_ns in (
        (
            words.counted(len(job.culprits) - len(shown), "other place"),
            blamed_ns - sum(c.cost_ns for c in shown),
        ),
        (f"{Terms(job).hand_off_row} the waiter was not yet awake", job.held_up_ns - blamed_ns),
    ):
        if caused_ns >= 1000:
            section.rows.append([[("faint", figure(caused_ns))], "", [("faint", label)], "", ""])
    return section


def _cause(part: Part) -> Cell:
    site = part.site
    detail = words.brief(part.site.syscall or "")
    if site.is_import:
        return [("", "import")]
    if site.cause == "gc":
        detail = (
            "finalizer"
            if site.is_finalizing
            else "freeing"
            if site.native
            else (f"generation {site.generation}" if site.pause is None else "")
        )
    elif site.is_faulting:
        detail = "page faults"
    elif is_convoy(part):
        detail = "whole intervals" if runs_to_the_interval(part) else "short holds"
    return [("", site.cause), *([("faint", detail)] if detail else [])]


def _parts(culprit: Culprit) -> Cell:
    lines = []
    for part in culprit.parts if culprit.is_mixed else []:
        cause = ", ".join(text for _, text in _cause(part))
        call = f": {call}" if (call := words.native_call(part.site)) else ""
        longest = duration(part.max_hold_ns)
        lines.append(("", f"- {duration(part.cost_ns)} {cause}, up to {longest}{call}"))
    return lines


def _chain(culprit: Culprit) -> Cell:
    found = culprit.chain()
    share = culprit.indirect_ns / culprit.cost_ns
    if found is None or share < NOTABLE_SHARE:
        return []
    chain, place = found
    names = [
        *words.chain(chain.threads),
        f"{words.thread(place.thread)} at {words.line(place.stack)}",
    ]
    inferred = " (perhaps)" if chain.is_suspected else " (inferred)" if chain.is_inferred else ""
    return [("", f"{percent(share)} through {' > '.join(names)}{inferred}")]


def threads_section(job: Job, top: int | None) -> Section:
    columns = [
        f">{name}" for name in (*Terms(job).columns, "Lost", "Longest", "Caused", "Run queue")
    ]
    busy, counted = map(attrgetter, Terms(job).fields)
    section = Section("Threads", [], ["Thread", *columns])

    def busy_ns(role: Role) -> int:
        return int(busy(role.total))

    def is_notable(role: Role) -> bool:
        total = role.total
        spent_ns = max(busy_ns(role), total.waited_ns) / len(
            {member.rank for member in role.members}
        )
        caused = job.share_of_wait(total.caused_ns) * job.is_contended
        return max(job.share_of_time(spent_ns), caused) >= MINOR_SHARE

    shown = chosen(job, job.roles, top and 4 * top, is_notable, _ROLES_SHOWN)
    for role in shown:
        total = role.total
        queued = role.most_queued
        run_queue: Cell = [("", duration(total.run_queue_ns))]
        if queued.queued_share >= NOTABLE_SHARE:
            run_queue.append(
                (
                    "faint",
                    percent(queued.queued_share) + (" for one" if len(role.members) > 1 else ""),
                )
            )
        section.rows.append(
            [
                _name(job, role),
                duration(busy_ns(role)),
                f"{counted(total):,}",
                duration(total.waited_ns),
                _lost(job, role),
                duration(total.max_wait_ns),
                duration(total.caused_ns) if total.caused_ns else "",
                run_queue,
            ]
        )
    if rest := [role for role in job.roles if role not in shown]:
        held = sum(map(busy_ns, rest))
        count = sum(len(r.members) for r in rest)
        more = [("faint", f"{count:,} more")]
        section.rows.append([more, [("faint", duration(held))], *[""] * (len(columns) - 1)])
    return section


def _name(job: Job, role: Role) -> Cell:
    name = words.thread_in(role.worker, role.total.name).removeprefix("the ")
    details = [words.counted(len(role.members), "thread")] if len(role.members) > 1 else []
    details += (
        [words.ranks((member.rank for member in role.members), 3)] if job.is_distributed else []
    )
    label = ("strong", f"{name} (victim)") if role.total.is_victim else ("", name)
    return [label, *([("faint", ", ".join(details))] if details else [])]


def _lost(job: Job, role: Role) -> Cell:
    """Shows the share of its time that a victim lost, or of several the largest."""
    worst = role.worst
    starved = job.most_starved
    if not role.total.is_victim:
        is_starved = starved and role in job.roles_of("", starved.thread)
        return [("faint", f"{percent(starved.share)} to victims")] if starved and is_starved else []
    lines = [("", percent(worst.share))]
    if is_a_range(worst):
        lines.append(("faint", f"at least {percent(round(worst.least_share, 3))}"))
    if worst.held_up_share - worst.share >= CONTENDED_SHARE:
        lines.append(("faint", f"{percent(worst.held_up_share)} held up"))
    if len(role.members) > 1:
        lines.append(("faint", words.ranks([worst.rank]) if job.is_distributed else "for one"))
    if not job.is_contended and worst.share >= CONTENDED_SHARE:
        lines.append(
            (
                "faint",
                f"{percent(worst.hand_off_share)} {Terms(job).hand_off}",
            )
        )
    return lines
