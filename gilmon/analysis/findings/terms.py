"""The words for a job's waits, which are for the GIL or, where there is none, pauses."""

from gilmon.analysis.job.job import MINOR_SHARE, Job
from gilmon.analysis.timeline.kinds import KINDS


class Terms:
    def __init__(self, job: Job) -> None:
        # An import can turn the GIL on half way, and then a job has both kinds of wait.
        has_both = job.is_contended and MINOR_SHARE < job.paused_share < 1 - MINOR_SHARE

        def pick(gil: str, pauses: str, both: str | None = None) -> str:
            return both if has_both and both is not None else pauses if job.has_no_gil else gil

        notable = (c for c in job.culprits if job.is_contended and job.is_notable(c))
        obstacles = [KINDS[kind].obstacle for kind in sorted({c.holder.kind for c in notable})]
        self.obstacle = " and ".join(obstacles) or pick("the GIL", "pauses")
        self.waiting = pick("GIL wait", "pauses", "GIL wait and pauses")
        self.waits = pick("GIL waits", "pauses")
        self.heading = pick("GIL wait", "Paused", "Waiting")
        self.holders_title = pick("Who held the GIL", "Who was in the way", "Who was in the way")
        self.culprit = pick("holder", "cause")
        self.subject = pick("the GIL is", "pauses are")
        self.acquittal = pick("The GIL is", "The GIL is disabled, and pauses are")
        self.preface = pick("", "The GIL is disabled, but ", "")
        self.pronoun = pick("it", "them")
        self.ever = pick(
            "was seen to wait for it" if job.is_sampled else "waited for it", "was paused"
        )
        never = "was never seen to wait" if job.is_sampled else "never waited"
        self.never = pick(f"{never} for it", "was never paused")
        self.stalled = pick("waiting for the GIL", "paused")
        self.were_stalled = pick("waited for the GIL", "were paused for")
        self.waits_how = pick("for the GIL", "in pauses")
        self.move = pick("take or release the GIL", "run")
        self.innocent = pick(", which is not the GIL", "")
        self.also_stopped = pick(", also one that holds the GIL", "")
        # These are for the part of a wait that has no cause.
        self.hand_off = pick("hand-off", "unseen")
        self.hand_off_row = pick("hand-off: free, but", "nobody seen: over too soon, or")
        self.hand_off_clause = pick(
            "{} was hand-off, when the GIL was free and the thread not yet awake",
            "for {} no thread was seen in its way",
        )
        # These head a table of threads, and name the fields of their summaries that fill it.
        self.columns = pick("Held Acquisitions Waited", "CPU Pauses Paused").split()
        self.fields = pick("held_ns acquisitions", "cpu_ns waits").split()
        self.count_of_waits = pick("Reacquires", "Pauses")
