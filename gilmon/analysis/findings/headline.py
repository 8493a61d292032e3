"""The sentences that open a report."""

from gilmon.analysis.findings import words
from gilmon.analysis.job.results import Job, share_of_lives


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
        return f"The GIL is not the problem: {_innocence(job, name)}{caveat}{_elsewhere(job)}"

    sentence = words.capitalized(
        f"{name} lost {words.percent(victim.share)} of its time to the GIL."
    )
    if not job.culprits:
        return sentence
    top = job.culprits[0]
    alone = victim.thread.waited_ns >= 0.98 * job.waited_ns
    holder = words.thread(top.holder.thread)
    if job.is_distributed and len(top.ranks) == 1:
        holder += f" of {words.ranks(top.ranks)}"
    return (
        f"{sentence} {words.percent(job.share_of_wait(top.caused_ns))} of "
        f"{'that' if alone else 'all the waiting'} was {holder} {words.activity(top.holder.site)}, "
        f"up to {words.duration(top.max_hold_ns)} at a time."
    )


def _innocence(job: Job, name: str) -> str:
    thread = job.victims[0].thread
    if not thread.kept_waiting_ns:
        return f"no thread kept {name} waiting."
    share = words.percent(thread.kept_waiting_ns / max(thread.life_ns, 1))
    return (
        f"other threads kept {name} waiting for {share} of its time, and never for more than "
        f"{words.duration(thread.longest_kept_ns)} at once."
    )


def _elsewhere(job: Job) -> str:
    queued_ns = sum(victim.thread.run_queue_ns for victim in job.victims)
    shares = {"waiting for a CPU": share_of_lives(job.victims, queued_ns)}
    if job.steps:
        shares["getting batches"] = job.steps.data_share
        shares["garbage collection"] = job.steps.gc_share
        shares["collectives"] = job.steps.collective_share
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    parts = [f"{words.percent(min(share, 1))} to {what}" for what, share in ranked if share >= 0.1]
    return f" Of the time, {' and '.join(parts).replace(' to ', ' went to ', 1)}." if parts else ""
