"""The sentences that open a report. Each of their figures is in a table too."""

from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import words
from gilmon.analysis.findings.cores import victim_queued_behind_holders
from gilmon.analysis.findings.loops import has_frozen, loop_sentence, names_holder
from gilmon.analysis.findings.pauses import on_brief_locks
from gilmon.analysis.findings.standstills import standstill_sentence
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.job import Job
from gilmon.analysis.job.thread_roles import Member

NOTABLE_SHARE = 0.1
_PLACES_SHOWN = 5


def headline(job: Job) -> str:
    sentences = [standstill_sentence(job), _on_the_gil(job)][:: -1 if job.is_contended else 1]
    opening = " ".join(filter(None, (loop_sentence(job), *sentences)))
    return f"{job.window}: {opening}" if job.window else opening


def _on_the_gil(job: Job) -> str:
    if job.has_no_gil and not (job.victims and job.ranks[0].main.facts.records_pauses):
        return "This interpreter ran with the GIL disabled, and its pauses were not recorded."
    if not job.is_contended and job.missing.could_hide_contention:
        return _cannot_tell(job)
    if not job.victims and (worker := unfollowed_worker(job)):
        return _only_in(worker)
    if not job.victims:
        took = "was seen to take" if job.is_sampled else "took"
        return f"No thread {took} the GIL in this recording."
    victim = job.victims[0]
    name = words.member(victim)
    if job.is_distributed:
        name += f" of {words.ranks([victim.rank])}"
    if not job.is_contended:
        return _all_clear(job, name)

    when = " after start-up" * any(rank.start_up for rank in job.ranks)
    about = "about " if job.is_sampled else ""
    sentence = words.capitalized(
        f"{Terms(job).preface}{name} lost "
        f"{about}{words.percent(victim.share)} of its time{when} "
        f"to {Terms(job).obstacle}."
    )
    if not job.culprits or names_holder(job, job.culprits[0].site):
        return sentence
    top = job.culprits[0]
    alone = victim.lost.best >= 0.98 * job.lost_ns
    holder = words.holder(top)
    if job.is_distributed and len(top.ranks) == 1:
        holder += f" of {words.ranks(top.ranks)}"
    return (
        f"{sentence} {words.percent(job.share_of_wait(top.cost_ns))} of "
        f"{'that' if alone else 'all the waiting'} was {words.activity(holder, top)}, "
        f"up to {words.duration(top.max_hold_ns)} at a time."
        f"{_with_the_rest(job, top)}{_chain(top)}{_paced(job)}{_doubt(job)}"
    )


def is_one_of_many(job: Job, top: Culprit) -> bool:
    """Tells whether the other lines of its fix are needed to explain why it comes first."""
    is_costliest = top.cost_ns == max(culprit.cost_ns for culprit in job.culprits)
    return not (is_costliest and guess.is_most(top.cost_ns, top.fix_ns))


def _with_the_rest(job: Job, top: Culprit) -> str:
    if not is_one_of_many(job, top):
        return ""
    lines = words.counted(len(top.fixed_together), "line")
    share = words.percent(job.share_of_wait(top.fix_ns))
    return f" In all, {share} was {words.fixed(top)}, on {lines}."


def _cannot_tell(job: Job) -> str:
    missing = job.missing
    if missing.missed_share and not missing.is_unbounded:
        return (
            f"Sampling saw little waiting for the GIL, but that does not clear it: for "
            f"{words.percent(missing.missed_share)} of the time it could not keep up or tell who "
            "waited."
        )
    part = "a part of it"
    if not missing.is_unbounded:
        part = f"{words.duration(missing.gap_ns)} of it ({words.percent(missing.gap_share)})"
    return (
        f"This recording cannot tell whether {Terms(job).subject} the problem: {part} is missing."
    )


def _all_clear(job: Job, name: str) -> str:
    if brief_locks := on_brief_locks(job):
        return f"The GIL is disabled, but that is no cure for sharing. {brief_locks}"
    if starved := job.most_starved:
        return words.capitalized(
            f"{name} hardly waits for the GIL, but keeps {words.thread(starved.thread)} waiting "
            f"for it for {words.percent(starved.share)} of that thread's time"
            f"{words.mostly_at(starved.site)}. If {name} needs that thread's results, the GIL is "
            "the problem."
        )
    if queued := victim_queued_behind_holders(job):
        return words.capitalized(
            f"{name} hardly waits for the GIL, but that does not clear it: {words.member(queued)} "
            f"waited for a CPU for {words.percent(queued.queued_share)} of its time, perhaps "
            "behind the thread that held the GIL."
        )
    if worker := unfollowed_worker(job):
        return _only_in(worker)
    when = " after start-up" * any(finding.kind == "start_up" for finding in job.findings)
    if has_frozen(job) and not job.has_no_gil:
        return "Waiting for the GIL is not the cause."
    caveat = " That holds only for the part that is in the trace." if job.is_incomplete else ""
    return (
        f"{Terms(job).acquittal} not the problem{when}: {_innocence(job, name)}.{caveat}"
        f"{_blocked(job)}{_paced(job)}{_elsewhere(job)}"
    )


def unfollowed_worker(job: Job) -> Member | None:
    """From outside, no wait can be followed into a worker."""
    members = (m for role in job.roles for m in role.members if m.worker and not m.thread.is_victim)
    sampled = (m for m in members if m.process.facts.is_sampled or job.is_sampled)
    notable = (m for m in sampled if m.lost.is_contention and m.share >= NOTABLE_SHARE)
    return max(notable, key=lambda member: member.lost.best, default=None)


def _only_in(worker: Member) -> str:
    return (
        f"The main process hardly waits for the GIL, but {words.member(worker)} does for "
        f"{words.percent(worker.share)} of its time. Sampling cannot tell whether that holds the "
        "job up; `gilmon report --workers` shows its cause."
    )


def _chain(top: Culprit) -> str:
    """Says how the top holder's indirect wait reached the victim, if that is much of it."""
    share = top.indirect_ns / top.cost_ns
    if share < NOTABLE_SHARE or (found := top.chain()) is None:
        return ""
    chain, place = found
    awaited = ", which waited for ".join(words.chain(chain.threads)[::-1])
    inferred = " That is inferred from the timing of its callbacks." if chain.is_inferred else ""
    fate = "was paused" if top.site.pause else "waited for the GIL"
    whose = " in that worker" if top.workers else ""
    return (
        f" {words.percent(share)} of its cost was indirect: {words.thread(place.thread)} waited at "
        f"{words.line(place.stack)} for {awaited}, which {fate}{whose}.{inferred}"
    )


def _paced(job: Job) -> str:
    """A reader who sees the other threads' waits in the tables should learn why they are free."""
    uncounted_ns = sum(rank.slack.uncounted_ns for rank in job.ranks)
    pacer = max((rank.slack for rank in job.ranks), key=lambda slack: slack.uncounted_ns).thread
    is_notable = job.share_of_lives(uncounted_ns) >= NOTABLE_SHARE
    if not (is_notable and pacer) or uncounted_ns < job.lost_ns:
        return ""
    return (
        f" The threads that it needs {Terms(job).were_stalled} longer, but that cost nothing: the "
        f"work of {words.thread(pacer)} sets the pace."
    )


def _doubt(job: Job) -> str:
    if job.is_short_of_cores:
        return " But the cores are full, so a fix will gain little."
    doubtful_ns = sum(r.slack.perhaps_absorbed_ns - r.slack.absorbed_ns for r in job.ranks)
    slack = max((rank.slack for rank in job.ranks), key=lambda slack: slack.perhaps_absorbed_ns)
    if not guess.is_most(doubtful_ns, job.lost_ns):
        return ""
    name = words.thread(slack.possible_thread)
    fact = (
        f"{name} waits for input" if slack.possible_thread_listens else f"it depends on {name} too"
    )
    return f" But {fact}: if that sets the pace, a fix will gain little."


def _blocked(job: Job) -> str:
    """Without steps every idle thread is a victim, and where it is blocked says nothing."""
    place = next((place for place in job.places[:_PLACES_SHOWN] if not place.worker), None)
    if place is None or place.share < NOTABLE_SHARE or (job.steps is None and len(job.victims) > 1):
        return ""
    if job.victims[0].thread.serves:  # A loop that is asleep has nothing to do.
        return ""
    name = words.thread(place.thread) + (
        f" of {words.ranks([place.rank])}" if job.is_distributed else ""
    )
    return " " + words.capitalized(
        f"{name} spent {words.percent(place.share)} of its time at {words.line(place.stack)}, "
        f"{words.awaited(place)}."
    )


def _innocence(job: Job, name: str) -> str:
    victim = job.victims[0]
    terms = Terms(job)
    if not victim.lost.best:
        if len(job.victims) > 1 and job.steps is None and not job.lost_ns:
            return f"no thread {terms.ever}"
        return f"{name} {terms.never}"
    loss = f"{name} lost {words.percent(victim.share)} of its time to {terms.pronoun}"
    if victim.share >= guess.CONTENDED_SHARE:
        return f"{loss}, but {terms.hand_off_clause.format(words.percent(victim.hand_off_share))}"
    # A long wait was then largely hand-off, and so was an indirect one that has no length.
    if not 0 < (longest_ns := job.roles[0].total.max_wait_ns) < guess.CONTENDED_AT_ONCE_NS:
        return loss
    return f"{loss}, and none of its waits was longer than {words.duration(longest_ns)}"


def step_shares(job: Job) -> list[tuple[str, float]]:
    """Lists what else took a notable share of the steps' time, largest first."""
    if job.steps is None:
        return []
    shares = {
        "waiting for a CPU": job.steps.mean.run_queue / max(job.steps.mean.total, 1),
        "getting batches": job.steps.data_share,
        "garbage collection": job.steps.gc_share,
        "collectives": job.steps.collective_share,
    }
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return [(what, share) for what, share in ranked if share >= NOTABLE_SHARE]


def _elsewhere(job: Job) -> str:
    if job.steps is None:
        member = job.roles[0].most_queued
        if member.queued_share < NOTABLE_SHARE:
            return ""
        share = words.percent(member.queued_share)
        return " " + words.capitalized(
            f"{words.member(member)} waited for a CPU for {share} of its time."
        )
    parts = [f"{words.percent(share)} to {what}" for what, share in step_shares(job)]
    listed = " and ".join(parts).replace(" to ", " went to ", 1)
    return f" Of the step time, {listed}." if parts else ""
