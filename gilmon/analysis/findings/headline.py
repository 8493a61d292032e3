"""The sentences that open a report. Each of their figures is in a table too."""

from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import words
from gilmon.analysis.findings.experiments import measured_gain
from gilmon.analysis.findings.loops import has_frozen, loop_sentence, names_holder
from gilmon.analysis.findings.pauses import on_brief_locks
from gilmon.analysis.findings.slow_steps import stall_sentence
from gilmon.analysis.findings.standstills import standstill_sentence
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.job.culprits import Culprit
from gilmon.analysis.job.job import Job
from gilmon.analysis.job.thread_roles import Member
from gilmon.analysis.timeline import kinds

NOTABLE_SHARE = 0.1
# Two shares of a victim's time are told apart if they differ by this much.
_TELLING_SHARE = 0.05
_PLACES_SHOWN = 5
_LIMITS = {
    "tick": "it would only wait longer for its next tick",
    "supplier": "the work of {} sets the pace",
    "calm": "the steps without a wait are blocked for longer instead",
    "device": "the GPU had work queued meanwhile",
    "ranks": "it would only wait longer for another rank",
    "cores": "the cores are full",
}


def headline(job: Job) -> str:
    sentences = [standstill_sentence(job), _on_the_gil(job)][:: -1 if job.is_contended else 1]
    if job.is_device_bound:
        sentences.insert(len(sentences) * job.is_contended, "The GPU is the limit.")
    opening = " ".join(
        filter(
            None,
            (measured_gain(job), _incident(job), loop_sentence(job), _larger_cost(job), *sentences),
        )
    )
    return f"{job.window}: {opening}" if job.window else opening


def _incident(job: Job) -> str:
    """One bad step comes first if the report was made for it, or if it is much of the run."""
    is_sought = job.is_dump or bool(job.window)
    for stall in job.stalls[:1]:
        if job.is_dump or job.share_of_time(stall.late_ns) >= NOTABLE_SHARE * (2 - is_sought):
            return stall_sentence(job, stall)
    slow = (finding for finding in job.findings if finding.kind == "slow_steps" and job.is_dump)
    return next((finding.message for finding in slow), "")


def _larger_cost(job: Job) -> str:
    """A small loss to the GIL must not lead if most of the step is a wait for a thread's work."""
    if not (job.is_contended and job.steps and job.victims[0].share < NOTABLE_SHARE):
        return ""
    place = next((place for place in job.places[:1] if place.woken_by and not place.worker), None)
    share = place.share * (1 - place.indirect_ns / max(place.blocked_ns, 1)) if place else 0
    if place is None or not guess.is_most(share, 1):
        return ""
    return (
        f"The largest cost is not the GIL: {words.thread(place.thread)} spent "
        f"{words.percent(share)} of its time at {words.line(place.stack)}, {words.awaited(place)}."
        f"{words.awaited_work(place)}"
    )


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
    if is_a_range(victim):
        about = f"between {words.percent(round(victim.least_share, 3))} and "
    sentence = words.capitalized(
        f"{Terms(job).preface}{name} lost "
        f"{about}{words.percent(victim.share)} of {_whose_time(victim)}{when} "
        f"to {Terms(job).obstacle}."
    )
    if reason := _why_it_cost_less(job, _TELLING_SHARE):
        held_up = words.percent(victim.held_up_share)
        sentence += f" It was held up for {held_up}, but the rest is free, since {reason}."
    if not job.culprits or names_holder(job, job.culprits[0].site):
        return sentence
    top = job.culprits[0]
    alone = not reason and victim.thread.held_up_ns >= 0.98 * job.held_up_ns
    holder = words.holder(top)
    if job.is_distributed and len(top.ranks) == 1:
        holder += f" of {words.ranks(top.ranks)}"
    return (
        f"{sentence} {words.percent(job.share_of_wait(top.cost_ns))} of "
        f"{'that' if alone else 'all the waiting'} was {words.activity(holder, top)}, "
        f"up to {words.duration(top.max_hold_ns)} at a time."
        f"{words.without_a_core(top)}{_with_the_rest(job, top)}{_chain(top)}{_paced(job)}"
        f"{_doubt(job)}"
    )


def _whose_time(victim: Member) -> str:
    return "the run" if victim.is_brief else "its time"


def is_a_range(victim: Member) -> bool:
    return victim.share_of(victim.lost.kept - victim.lost.cautious) >= _TELLING_SHARE


def _why_it_cost_less(job: Job, least_share: float) -> str:
    """Returns nothing unless the first victim was held up for that much more than it lost."""
    victim = job.victims[0]
    if victim.held_up_share - victim.share < least_share:
        return ""
    if job.estimates and job.estimates.measured and job.limit != "device":
        return "the steps were measured to gain no more"
    pacer = max((rank.slack for rank in job.ranks), key=lambda slack: slack.absorbed_ns).thread
    return _LIMITS.get(job.limit, "").format(words.thread(pacer or "another thread"))


def is_one_of_many(job: Job, top: Culprit) -> bool:
    """Tells whether the other lines of its fix are needed to explain why it comes first."""
    is_costliest = top.cost_ns == max(culprit.cost_ns for culprit in job.culprits)
    return len(top.fixed_together) > 1 and not (
        is_costliest and guess.is_most(top.cost_ns, top.fix_ns)
    )


def _with_the_rest(job: Job, top: Culprit) -> str:
    if not is_one_of_many(job, top):
        return ""
    lines = words.counted(len(top.fixed_together), "line")
    share = words.percent(job.share_of_wait(top.fix_ns))
    if top.fixed_together[-1].site.is_collector:
        return f" With the garbage collections that it sets off, {words.fixed(top)} caused {share}."
    return f" In all, {share} was {words.fixed(top)}, on {lines}."


def _cannot_tell(job: Job) -> str:
    missing = job.missing
    if missing.ranks:
        lost = words.percent(job.lost_percent / 100)
        return (
            f"This recording cannot tell whether {Terms(job).subject} the problem: there is no "
            f"trace of {words.ranks(missing.ranks)}. The ranks that it has lost {lost} to "
            f"{Terms(job).pronoun}.{_blocked(job) if job.victims else ''}"
        )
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
    if worker := unfollowed_worker(job):
        return _only_in(worker)
    when = " after start-up" * any(finding.kind == "start_up" for finding in job.findings)
    if has_frozen(job) and not job.has_no_gil:
        return "Waiting for the GIL is not the cause."
    caveat = " That holds only for the part that is in the trace." if job.is_incomplete else ""
    return (
        f"{Terms(job).acquittal} not the problem{when}: {_innocence(job, name)}.{caveat}"
        f"{_rare_stall(job)}{_blocked(job)}{_paced(job)}{_elsewhere(job)}"
    )


def _rare_stall(job: Job) -> str:
    """It costs too little for an alarm, but the reader may have come to find just that."""
    victim = job.victims[0]
    longest_ns = max(victim.thread.longest_kept_ns, job.roles[0].total.max_wait_ns)
    worst = max(job.culprits, key=lambda culprit: culprit.max_hold_ns, default=None)
    if worst is None or min(worst.max_hold_ns, victim.thread.longest_kept_ns) < guess.LONG_STALL_NS:
        return ""
    cause = words.activity(words.holder(worst), worst)
    return f" Its longest stall took {words.duration(longest_ns)}. The longest hold was {cause}."


def unfollowed_worker(job: Job) -> Member | None:
    """From outside, no wait can be followed into a worker."""
    members = (m for role in job.roles for m in role.members if m.worker and not m.thread.is_victim)
    sampled = (m for m in members if m.process.facts.is_sampled or job.is_sampled)
    notable = (m for m in sampled if m.is_contended and m.share >= NOTABLE_SHARE)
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
    inferred = (
        " That is inferred from timing." if chain.is_inferred and not chain.is_suspected else ""
    )
    fate = "was paused" if top.site.pause else "waited for the GIL"
    if top.holder.kind == kinds.LONG_COLLECTION:
        fate = "was collecting"
    elif chain.is_suspected:
        fate = f"{fate} meanwhile"
    whose = " in that worker" if top.workers and top.holder.kind != kinds.LONG_COLLECTION else ""
    perhaps = ", perhaps" if chain.is_suspected else ""
    return (
        f" {words.percent(share)} of its cost was indirect: {words.thread(place.thread)} waited at "
        f"{words.line(place.stack)}{perhaps} for {awaited}, which {fate}{whose}.{inferred}"
    )


def _paced(job: Job) -> str:
    """A reader who sees the other threads' waits in the tables should learn why they are free."""
    uncounted_ns = sum(rank.slack.uncounted_ns for rank in job.ranks)
    pacer = max((rank.slack for rank in job.ranks), key=lambda slack: slack.uncounted_ns).thread
    is_notable = job.share_of_lives(uncounted_ns) >= NOTABLE_SHARE
    if pacer and words.thread(pacer) in _why_it_cost_less(job, _TELLING_SHARE):
        return ""
    if not (is_notable and pacer) or uncounted_ns < job.held_up_ns:
        return ""
    return (
        f" The threads that it needs {Terms(job).were_stalled} longer, but that cost nothing: the "
        f"work of {words.thread(pacer)} sets the pace."
    )


def _doubt(job: Job) -> str:
    """Says why the loss is a range, and what would settle it."""
    if not is_a_range(job.victims[0]) or (job.estimates and job.estimates.measured):
        return ""
    slack = max((rank.slack for rank in job.ranks), key=lambda slack: slack.perhaps_absorbed_ns)
    doubtful_ns = sum(r.slack.perhaps_absorbed_ns - r.slack.absorbed_ns for r in job.ranks)
    suspected_ns = sum(rank.slack.suspected_ns for rank in job.ranks)
    name = words.thread(slack.possible_thread)
    question = "another thread or rank, or the cores, would limit a quicker step"
    victim = job.victims[0]
    if guess.is_most(victim.thread.perhaps_hidden_ns, victim.lost.best - victim.lost.cautious):
        is_partly = _why_it_cost_less(job, _TELLING_SHARE)
        question = (
            f"the GPU had work queued {'during the other waits too' if is_partly else 'meanwhile'}"
        )
    elif guess.is_most(suspected_ns, job.held_up_ns * _doubted_share(job)):
        question = "it needed the work of the threads that waited"
    elif guess.is_most(doubtful_ns, job.held_up_ns * _doubted_share(job)):
        question = f"{name} sets the pace"
        question += ": it waits for input, and may be slow or idle" * slack.possible_thread_listens
    remedy = "record once without the holder's work, and compare with `gilmon diff`"
    if job.steps and not job.ranks[0].main.facts.experiments:
        remedy = "record with `experiments=True` or `gilmon run --experiments`"
    return f" The recording cannot tell whether {question}. To settle that, {remedy}."


def _doubted_share(job: Job) -> float:
    lost = job.victims[0].lost
    return 1 - lost.cautious / max(lost.best, 1)


def _blocked(job: Job) -> str:
    """Without steps every idle thread is a victim, and where it is blocked says nothing."""
    # A launcher has no rank, and only waits for those that have one.
    own = (p for p in job.places[:_PLACES_SHOWN] if p.rank is not None or not job.size)
    place = next((place for place in own if not place.worker), None)
    if place is None or place.share < NOTABLE_SHARE or (job.steps is None and len(job.victims) > 1):
        return ""
    if job.victims[0].thread.serves:  # A loop that is asleep has nothing to do.
        return ""
    name = words.thread(place.thread) + (
        f" of {words.ranks([place.rank])}" if job.is_distributed else ""
    )
    return " " + words.capitalized(
        f"{name} spent {words.percent(place.share)} of its time at {words.line(place.stack)}, "
        f"{words.awaited(place)}.{words.awaited_work(place)}"
    )


def _innocence(job: Job, name: str) -> str:
    victim = job.victims[0]
    terms = Terms(job)
    if not victim.thread.held_up_ns and not victim.lost.best:
        if len(job.victims) > 1 and job.steps is None and not job.held_up_ns:
            return f"no thread {terms.ever}"
        return f"{name} {terms.never}"
    share = words.percent(victim.share)
    if reason := _why_it_cost_less(job, guess.CONTENDED_SHARE):
        held_up = words.percent(victim.held_up_share)
        return f"{name} was held up for {held_up} of its time but lost {share}, since {reason}"
    collecting_ns = victim.thread.delay_ns - victim.thread.behind_ns
    also = " and to garbage collection" * guess.is_most(collecting_ns, victim.thread.held_up_ns)
    loss = f"{name} lost {share} of {_whose_time(victim)} to {terms.pronoun}{also}"
    if victim.share - victim.hand_off_share >= guess.CONTENDED_SHARE:
        return f"{loss}, and its steps vary by more than that"
    if victim.share >= guess.CONTENDED_SHARE:
        return f"{loss}, but {terms.hand_off_clause.format(words.percent(victim.hand_off_share))}"
    # An indirect wait may have no length.
    if not 0 < (longest_ns := job.roles[0].total.max_wait_ns) < guess.LONG_STALL_NS:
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
