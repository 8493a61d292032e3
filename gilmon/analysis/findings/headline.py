"""The sentences that open a report."""

from gilmon.analysis.findings import words
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.results import Job, most_starved, share_of_lives

_NOTABLE_SHARE = 0.1


def headline(job: Job) -> str:
    if job.verdict == "gil_disabled":
        return "This interpreter ran with the GIL disabled, so no thread waited for it."
    if not job.victims:
        return "No thread took the GIL in this recording."
    victim = job.victims[0]
    name = words.thread(words.victim(victim.thread))
    if job.is_distributed:
        name += f" of {words.ranks([victim.rank])}"
    if not job.is_contended:
        caveat = " That holds only for the part that is in the trace." if job.is_incomplete else ""
        if starved := most_starved(job):
            return words.capitalized(
                f"{name} hardly waits for the GIL, but keeps {words.thread(starved.thread)} "
                f"waiting for it for {words.percent(starved.share)} of that thread's time, mostly "
                f"at {words.line(starved.site.stack)}. If {name} needs that thread's results, the "
                "GIL is the problem."
            )
        details = f"{caveat}{_blocked(job)}{_paced(job)}{_elsewhere(job)}"
        return f"The GIL is not the problem: {_innocence(job, name)}{details}"

    sentence = words.capitalized(
        f"{name} lost {words.percent(victim.share)} of its time to the GIL."
    )
    if not job.culprits:
        return sentence
    top = job.culprits[0]
    alone = victim.thread.lost_ns >= 0.98 * job.lost_ns
    holder = words.holder(top)
    if job.is_distributed and len(top.ranks) == 1:
        holder += f" of {words.ranks(top.ranks)}"
    return (
        f"{sentence} {words.percent(job.share_of_wait(top.cost_ns))} of "
        f"{'that' if alone else 'all the waiting'} was {holder} {words.activity(top.holder.site)}, "
        f"up to {words.duration(top.max_hold_ns)} at a time."
        f"{_detour(job, top)}{_paced(job)}{_doubt(job)}"
    )


def _detour(job: Job, top: Culprit) -> str:
    """How the top holder's indirect wait reached the victim, if that is much of its cost."""
    share = top.indirect_ns / top.cost_ns
    if share < _NOTABLE_SHARE or (found := job.detour_of(top)) is None:
        return ""
    detour, place = found
    awaited = ", which waited for ".join(words.chain(detour.chain)[::-1])
    inferred = " That is inferred from the timing of its callbacks." * detour.is_inferred
    return (
        f" {words.percent(share)} of its cost was indirect: {words.thread(place.thread)} waited at "
        f"{words.line(place.stack)} for {awaited}, which waited for the GIL.{inferred}"
    )


def _paced(job: Job) -> str:
    """A reader who sees the helpers' waits in the tables should learn why they do not count."""
    excused_ns = round(sum(rank.pace.excused_ns for rank in job.ranks))
    share = share_of_lives(job.victims, excused_ns)
    pacer = max((rank.pace for rank in job.ranks), key=lambda pace: pace.excused_ns).thread
    if share < _NOTABLE_SHARE or excused_ns < job.lost_ns or not pacer:
        return ""
    return (
        f" The threads that it needs waited for the GIL for a further {words.percent(share)} of "
        f"its time, but that cost nothing: the work of {words.thread(pacer)} sets the pace."
    )


def _doubt(job: Job) -> str:
    doubtful = {r.pace.possible_thread: r.pace.perhaps_absorbed_ns for r in job.ranks}
    doubtful_ns = sum(r.pace.perhaps_absorbed_ns - r.pace.absorbed_ns for r in job.ranks)
    if doubtful_ns < job.lost_ns / 2:
        return ""
    name = words.thread(max(doubtful, key=doubtful.__getitem__))
    return f" But {name} waits for input: if that sets the pace, a fix will gain little."


def _blocked(job: Job) -> str:
    """Without steps every idle thread is a victim, and where it is blocked says nothing."""
    if not job.places or (job.steps is None and len(job.victims) > 1):
        return ""
    place = job.places[0]
    if (share := share_of_lives(job.victims, round(place.blocked_ns))) < _NOTABLE_SHARE:
        return ""
    return " " + words.capitalized(
        f"{words.thread(place.thread)} spent {words.percent(share)} of its time at "
        f"{words.line(place.stack)}, {words.awaited(place)}."
    )


def _innocence(job: Job, name: str) -> str:
    thread = job.victims[0].thread
    if not (kept_ns := thread.kept_waiting_ns + thread.indirect_kept_ns):
        return f"no thread kept {name} waiting."
    share = words.percent(kept_ns / max(thread.life_ns, 1))
    return (
        f"other threads kept {name} waiting for {share} of its time, and never for more than "
        f"{words.duration(max(thread.longest_kept_ns, thread.longest_indirect_ns))} at once."
    )


def _elsewhere(job: Job) -> str:
    queued_ns = sum(victim.thread.run_queue_ns for victim in job.victims)
    shares = {"waiting for a CPU": share_of_lives(job.victims, queued_ns)}
    if job.steps:
        shares["getting batches"] = job.steps.data_share
        shares["garbage collection"] = job.steps.gc_share
        shares["collectives"] = job.steps.collective_share
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    parts = [
        f"{words.percent(min(share, 1))} to {what}"
        for what, share in ranked
        if share >= _NOTABLE_SHARE
    ]
    return f" Of the time, {' and '.join(parts).replace(' to ', ' went to ', 1)}." if parts else ""
