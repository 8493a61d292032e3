"""What the report says of steps, ops and holders once a recording's waits have been folded."""

import json

import pytest
from support import made_up, made_up_spool, reports

import gilmon
from gilmon.activities import Activity
from gilmon.blame import engine
from gilmon.spool import reader
from gilmon.spool.folder import SpoolFolder
from gilmon.spool.layout import ACQUIRE, RELEASE, RUNNING, WAIT, WAITER, Mark
from gilmon.traces.contents import read_contents

MS = 1_000_000
TRAINER, LOGGER = 1, 2
STEPS, OPS_SEEN = 150, 20


def convoy(folder):
    """In each step the trainer gives the GIL up twelve times, four of them while it gets a batch,
    and waits a switch interval for each. torch has seen the first few ops, and one region."""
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
    torch = {"baseTimeNanoseconds": made_up.START, "traceEvents": slices}
    (spool / "torch-00000.json").write_text(json.dumps(torch))
    return spool


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The report with every wait whole, and with nearly all of them folded."""
    spool = convoy(tmp_path_factory.mktemp("convoy"))
    whole = gilmon.load(spool).to_dict()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "SLICE_BUDGET", 600)
        patch.setattr(engine, "ALWAYS_WHOLE", 5)
        patch.setattr(reader, "BATCH_BYTES", 30_000)
        (process,) = read_contents(SpoolFolder(spool)).ranks[0].processes
        assert len(process.waits) < 100
        return whole, gilmon.load(spool).to_dict()


@pytest.mark.parametrize(
    "key",
    [
        "headline",
        "wait_percent",
        "handoff_ms",
        "threads",
        "steps",
        "step_summary",
        "estimates",
        "ops",
        "findings",
    ],
)
def test_it_is_what_it_would_be_with_every_wait_whole(both, key):
    whole, folded = both
    assert whole[key]
    assert folded[key] == whole[key]


def test_the_time_getting_batches_leaves_the_folded_waits_out(both):
    whole, folded = both
    assert reports.kinds(folded) == reports.kinds(whole) == ["convoy"]


def test_holders_keep_their_counts(both):
    for whole, folded in zip(*(report["holders"] for report in both), strict=True):
        for key in ("stack", "cause", "caused_wait_ms", "holds"):
            assert folded[key] == whole[key]
        assert folded["max_hold_ms"] == pytest.approx(whole["max_hold_ms"], abs=0.1)
