"""A made-up spool with steps, ops, kernels and collections, and waits enough to be folded."""

import json

from gilmon.activities import Activity
from gilmon.spool.layout import ACQUIRE, RELEASE, RUNNING, WAIT, WAITER, Mark
from support import made_up, made_up_spool

MS = 1_000_000
TRAINER, LOGGER = 1, 2
STEPS, OPS_SEEN = 150, 20


def convoy(folder):
    """In each step the trainer gives the GIL up twelve times, four of them while it gets a batch,
    and waits a switch interval for each. torch has seen the first few ops, one region and ten
    kernels. Some of the waits are for a collection."""
    now, chunks, ops = MS, [made_up_spool.beginning({TRAINER: "MainThread", LOGGER: "logger"})], []
    chunks.append(made_up_spool.events([(now, ACQUIRE, TRAINER)]))
    step_ends = []
    for step in range(STEPS):
        events, samples, marks = [], [], [(now + 800, Mark.SPAN_BEGIN, TRAINER, Activity.DATA)]
        for turn in range(12):
            if turn == 4:
                marks.append((now + 800, Mark.SPAN_END, TRAINER, Activity.DATA))
            now += 3 * MS
            ops += [(now + 8000, 80_000)] * (len(ops) < OPS_SEEN)
            waits, length = now + 100_000, 5 * MS + 8 * (turn + 12 * step)
            events += [
                (now, RELEASE, TRAINER),
                (now + 800, ACQUIRE, LOGGER),
                (waits, WAIT, TRAINER),
            ]
            events += [(waits + length, RELEASE, LOGGER), (waits + length + 800, ACQUIRE, TRAINER)]
            samples.append((waits, WAITER, TRAINER, 1))
            line = 2 + step % 2
            samples += [(waits + t, RUNNING, LOGGER, line) for t in range(800, length, 300_000)]
            if turn == 11 and step % 10 == 9:
                marks.append((waits - 800, Mark.SPAN_BEGIN, LOGGER, Activity.GC_0))
                marks.append((waits + length + 8, Mark.SPAN_END, LOGGER, Activity.GC_0))
            now = waits + length + 1600
        marks.append((now, Mark.STEP, TRAINER, 0))
        step_ends.append(now)
        chunks += made_up_spool.events(events), made_up_spool.samples(samples)
        chunks += made_up_spool.marks(marks), made_up_spool.heartbeat(now)
    spool = made_up_spool.folder(folder, b"".join([*chunks, made_up_spool.stop(now + MS)]))
    op = {"ph": "X", "cat": "cpu_op", "name": "aten::add", "pid": TRAINER, "tid": TRAINER}
    slices = [op | {"ts": start / 1000, "dur": length / 1000} for start, length in ops]
    region = op | {"cat": "user_annotation", "name": "no op in here"}
    slices.append(
        region | {"ts": step_ends[9] / 1000, "dur": (step_ends[12] - step_ends[9]) / 1000}
    )
    for number, end in enumerate(step_ends[20:30], 1):
        launch = op | {"cat": "cuda_runtime", "ts": end / 1000 + 9, "args": {"correlation": number}}
        kernel = launch | {"cat": "kernel", "pid": 0, "ts": end / 1000 + 20, "dur": 20_000}
        slices += launch, kernel
    torch = {"baseTimeNanoseconds": made_up.START, "traceEvents": slices}
    (spool / "torch-00000.json").write_text(json.dumps(torch))
    return spool
