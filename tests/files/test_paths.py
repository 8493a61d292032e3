"""The walk along a step's critical path, on a fake clock. Times are milliseconds."""

import json

import pytest
from support import made_up, made_up_spool
from support.made_up import site

import gilmon
from gilmon.blame import blocks as block_log
from gilmon.blame import engine
from gilmon.merging import write_recording
from gilmon.sites import Frame, Site
from gilmon.spool import layout
from gilmon.spool.folder import SpoolFolder
from gilmon.traces.contents import read_contents

THREADS = {"MainThread": 100, "first": 101, "second": 102, "logger": 103}
LOCK = site(3, "with lock:", "unknown")
QUEUE = Site((Frame("/usr/lib/python3.11/threading.py", 320, "wait"), *site(4).stack))
STEPS = 10


def report_of(
    tmp_path,
    blocks,
    stalls,
    *,
    suffix="json",
    victim=None,
    steps=True,
    cpu=(),
    listener=None,
    **facts,
):
    """Each of ten steps of 100 ms has these. A stall is a wait for a hold of the logger's."""

    def repeated(rows):
        return [(n, a + t, b + t, *rest) for t in range(0, 1000, 100) for n, a, b, *rest in rows]

    holds = [("logger", begin, end, site(7)) for begin, end in {stall[1:] for stall in stalls}]
    process = made_up.process(
        THREADS,
        1000,
        [(name, index / 100, index / 100 + 0.001, None) for index, name in enumerate(THREADS)]
        + repeated(sorted(holds, key=lambda hold: hold[1])),
        repeated(stalls),
        blocks=repeated(blocks),
        steps=range(100, 1001, 100) if steps else (),
        **facts,
    )
    for thread, milliseconds in zip(process.threads, cpu, strict=False):
        thread.cpu_ns = milliseconds * 10**6
    for thread in process.threads:
        thread.listens = thread.name == listener
    path = made_up.write(tmp_path / f"trace.{suffix}", process)
    return gilmon.load(path, victim=victim).to_dict()


def report_of_run(tmp_path, blocks, stalls, step_ends):
    """For steps that differ. In each stall "first" waits for the logger."""
    holds = [(name, index, index + 0.001, None) for index, name in enumerate(THREADS)]
    holds += [("logger", *stall, site(7)) for stall in stalls]
    waits = [("first", *stall) for stall in stalls]
    process = made_up.process(THREADS, step_ends[-1], holds, waits, blocks=blocks, steps=step_ends)
    return gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()


def indirect_per_step(report):
    return round(report["time"]["indirect_gil_ms"] / STEPS, 1)


@pytest.mark.parametrize("suffix", ["json", "pftrace"])
def test_only_the_waits_on_the_path_are_charged(tmp_path, suffix):
    blocks = [("MainThread", 10, 90, LOCK, "first"), ("first", 20, 60, LOCK, "second")]
    on_path = [("first", 12, 17), ("second", 30, 50), ("first", 70, 72)]
    off_path = [("first", 2, 8), ("second", 12, 17), ("second", 62, 69), ("first", 91, 99)]
    report = report_of(tmp_path, blocks, on_path + off_path, suffix=suffix, cpu=[200])
    (holder,), (place,) = report["holders"], report["blocked_on"]
    assert indirect_per_step(report) == 27
    assert (report["verdict"], report["wait_percent"]) == ("contended", 0)
    assert report["lost_percent"] == pytest.approx(27, abs=0.01)
    assert (holder["caused_wait_ms"], holder["via"]) == (0, ["second", "first"])
    assert holder["indirect_wait_ms"] == pytest.approx(270, abs=0.01)
    assert (place["woken_by"], round(place["blocked_ms"]), round(place["indirect_gil_ms"])) == (
        "first",
        800,
        270,
    )
    assert [round(step["indirect_gil_ms"]) for step in report["steps"]] == [27] * STEPS
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(73, abs=0.01)


@pytest.mark.parametrize(("how", "charged"), [(LOCK, 20), (QUEUE, 0)])
def test_a_wait_before_a_lock_counts_but_not_one_before_anothers_work(tmp_path, how, charged):
    blocks = [("MainThread", 10, 90, LOCK, "first"), ("first", 50, 80, how, "second")]
    assert indirect_per_step(report_of(tmp_path, blocks, [("first", 20, 40)])) == charged


@pytest.mark.parametrize(("rest", "charged"), [(0, 0), (5, 5), (40, 20)])
def test_a_forwarder_costs_no_more_than_its_supplier_could_make_up(tmp_path, rest, charged):
    blocks = [("MainThread", 1, 99, QUEUE, "first"), ("first", 2, 50, QUEUE, "second")]
    blocks += [("second", 51, 51 + rest, LOCK, None)] if rest else []
    report = report_of(tmp_path, blocks, [("first", 60, 80)])
    assert indirect_per_step(report) == pytest.approx(charged, abs=0.2)


def test_a_slow_source_counts_even_if_the_trainer_is_never_blocked_back_to_it(tmp_path):
    blocks = [("MainThread", 50, 99, QUEUE, "first"), ("first", 1, 20, QUEUE, "second")]
    report = report_of(tmp_path, blocks, [("first", 55, 95)])
    assert indirect_per_step(report) == 0
    assert report["verdict"] == "not_contended"
    assert "but that cost nothing: the work of second sets the pace" in report["headline"]


@pytest.mark.parametrize(("rest", "charged"), [(1, 0), (10, 10), (30, 30), (60, 40)])
def test_a_wait_before_a_slower_result_costs_only_what_that_could_make_up(tmp_path, rest, charged):
    blocks = [("MainThread", 2, 50, QUEUE, "first"), ("MainThread", 51, 99, QUEUE, "second")]
    blocks += [("second", 10, 10 + rest, LOCK, None)]
    report = report_of(tmp_path, blocks, [("first", 5, 45)])
    assert indirect_per_step(report) == pytest.approx(charged, abs=0.2)
    estimate = report["estimates"]["step_without_top_holder_ms"]
    assert estimate == pytest.approx(100 - charged, abs=0.2)


def test_a_long_stall_at_the_end_is_not_excused_with_the_waits_before_it(tmp_path):
    begins = range(0, 1000, 100)
    stalls = [(t + 55, t + 75) for t in begins[:-1]] + [(1000, 1300)]
    blocks = [("MainThread", t + 50, t + 99, QUEUE, "first") for t in begins[:-1]]
    blocks += [("first", t + 1, t + 20, QUEUE, "second") for t in begins]
    blocks += [("MainThread", 950, 1399, QUEUE, "first")]
    report = report_of_run(tmp_path, blocks, stalls, [*begins[1:], 1400])
    assert report["time"]["indirect_gil_ms"] == pytest.approx(300, abs=0.1)


def test_an_event_that_pauses_the_loop_now_and_then_may_or_may_not_set_its_pace(tmp_path):
    begins = range(0, 1000, 100)
    stalls = [(t + 5, t + 45) for t in begins]
    blocks = [("MainThread", t + 2, t + 50, QUEUE, "first") for t in begins]
    blocks += [("MainThread", t + 51, t + 99, QUEUE, "second") for t in begins[::3]]
    report = report_of_run(tmp_path, blocks, stalls, [*begins[1:], 1000])
    assert report["lost_percent"] == pytest.approx(40, abs=0.2)
    assert report["estimates"]["step_without_top_holder_at_best_ms"] == pytest.approx(60, abs=0.2)
    assert report["estimates"]["step_without_top_holder_ms"] > 90


def test_the_trainers_own_wait_counts_but_gains_nothing_behind_a_slower_thread(tmp_path):
    report = report_of(tmp_path, [("MainThread", 51, 99, QUEUE, "first")], [("MainThread", 5, 45)])
    assert report["wait_percent"] == pytest.approx(40, abs=0.1)
    assert (report["verdict"], round(report["lost_percent"])) == ("not_contended", 0)
    assert "held up for 40% of its time but lost 0%, since the work of first" in report["headline"]
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(100, abs=0.2)


def test_a_reader_whose_writer_is_not_recorded_may_be_slow_or_idle(tmp_path):
    blocks, stalls = [("MainThread", 51, 99, QUEUE, "first")], [("MainThread", 5, 45)]
    report = report_of(tmp_path, blocks, stalls, listener="first")
    assert [round(report[key]) for key in ("lost_at_least_percent", "lost_percent")] == [0, 40]
    assert "whether first sets the pace: it waits for input" in report["headline"]


def test_a_suppliers_waits_from_before_the_block_count_up_to_its_length(tmp_path):
    blocks, stalls = [("MainThread", 70, 99, QUEUE, "first")], [("first", 10, 50)]
    report = report_of(tmp_path, blocks, stalls)
    assert report["lost_percent"] == pytest.approx(29, abs=3)
    assert report["holders"][0]["via"] == ["first"]


def test_a_lock_does_not_tie_the_trainer_to_its_owners_pace(tmp_path):
    blocks = [("MainThread", 2, 50, QUEUE, "first"), ("MainThread", 51, 99, LOCK, "second")]
    assert indirect_per_step(report_of(tmp_path, blocks, [("first", 5, 45)])) == 40


def test_a_suppliers_own_wait_counts_however_busy_it_is(tmp_path):
    holds = [("first", 1, 2, None), ("logger", 950, 990, site(7))]
    blocks, waits = [("MainThread", 0, 999, QUEUE, "first")], [("first", 950, 990)]
    process = made_up.process(THREADS, 1000, holds, waits, blocks=blocks, steps=[1000])
    report = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()
    assert report["time"]["indirect_gil_ms"] == pytest.approx(40, abs=0.01)


def test_a_victims_wait_is_not_counted_again_for_those_that_wait_for_it(tmp_path):
    blocks, stalls = [("MainThread", 10, 90, LOCK, "first")], [("first", 20, 50)]
    everyone = report_of(tmp_path, blocks, stalls, steps=False)
    assert (indirect_per_step(everyone), round(everyone["holders"][0]["caused_wait_ms"])) == (
        0,
        300,
    )
    chosen = report_of(tmp_path, blocks, stalls, steps=False, victim="Main")
    assert (indirect_per_step(chosen), chosen["holders"][0]["caused_wait_ms"]) == (30, 0)


def test_a_wait_that_holds_up_two_victims_counts_once(tmp_path):
    blocks = [("MainThread", 10, 90, LOCK, "first"), ("second", 15, 91, LOCK, "first")]
    report = report_of(tmp_path, blocks, [("first", 20, 50)], victim="n")
    assert report["holders"][0]["indirect_wait_ms"] == pytest.approx(300, abs=0.01)


def test_the_innocent_headline_says_where_the_time_went(tmp_path):
    report = report_of(tmp_path, [("MainThread", 10, 84, LOCK, "first")], [("second", 20, 50)])
    assert report["headline"] == (
        "The GIL is not the problem: MainThread never waited for it. MainThread spent 74% of "
        "its time at train.py:3, waiting for a lock that first held."
    )


def test_an_estimate_leaves_the_cores_time_for_the_work(tmp_path):
    blocks, stalls = [("MainThread", 1, 99, LOCK, "first")], [("first", 10, 90)]
    report = report_of(tmp_path, blocks, stalls, cpu=(0, 200, 900, 800), cpus=[0, 1])
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(55, abs=0.1)


def test_an_estimate_is_a_range_if_the_trainer_may_come_to_wait_for_another(tmp_path):
    blocks = [("MainThread", 2, 99, QUEUE, "first"), ("second", 61, 101, QUEUE, "MainThread")]
    estimates = report_of(tmp_path, blocks, [("first", 10, 90)])["estimates"]
    assert estimates["step_without_top_holder_at_best_ms"] == pytest.approx(20, abs=0.2)
    assert estimates["step_without_top_holder_ms"] == pytest.approx(60, abs=0.2)


def test_fail_over_goes_by_both_kinds_of_wait(box):
    report_of(box.folder, [("MainThread", 10, 90, LOCK, "first")], [("first", 20, 50)])
    box.gilmon("report", "trace.json", "--fail-over", 29, status=1)
    box.gilmon("report", "trace.json", "--fail-over", 31)


def test_a_waker_that_the_file_does_not_have_is_nobody(tmp_path):
    report_of(tmp_path, [("MainThread", 10, 90, LOCK, "first")], [("first", 20, 50)])
    trace = json.loads((tmp_path / "trace.json").read_bytes())
    for event in trace["traceEvents"]:
        if event.get("cat") == "gil_blocked":
            event["args"] |= {"waker": 99, "label": 99, "lag_ns": 10**15}
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    (place,) = gilmon.load(tmp_path / "trace.json").to_dict()["blocked_on"]
    assert (place["woken_by"], place["stack"]) == (None, [])


TRAINER, MIDDLE, READER, HOLDER = 100, 101, 102, 103
US = 1000


def relay(tmp_path):
    """In each millisecond the trainer runs for 0.3 ms, and asks a thread that asks a reader. The
    reader waits 0.4 ms for the holder on the path, and 0.2 ms for the trainer off it."""
    names = {TRAINER: "MainThread", MIDDLE: "middle", READER: "reader", HOLDER: "holder"}
    parts = [made_up_spool.beginning(names)]
    acquire, release, wait = layout.ACQUIRE, layout.RELEASE, layout.WAIT
    for turn in range(3000):
        t = (1000 * turn + 8) * US
        events = [(0, acquire, TRAINER), (100, wait, READER), (300, release, TRAINER)]
        events += [(301, acquire, READER), (302, release, READER)]
        events += [(310, acquire, MIDDLE), (320, release, MIDDLE), (400, acquire, HOLDER)]
        events += [(450, wait, READER), (850, release, HOLDER), (851, acquire, READER)]
        events += [(900, release, READER), (910, acquire, MIDDLE), (980, release, MIDDLE)]
        blocks = [(321, 890, MIDDLE, READER, 2), (301, 970, TRAINER, MIDDLE, 1)]
        blocks += [(981, 1299, MIDDLE, TRAINER, 3), (901, 1050, READER, TRAINER, 4)]
        parts += [
            made_up_spool.events([(t + at * US, *rest) for at, *rest in events]),
            made_up_spool.samples([(t + 600 * US, layout.BLOCKED, HOLDER, 7)]),
            made_up_spool.blocks([(t + a * US, t + b * US, *rest) for a, b, *rest in blocks]),
            made_up_spool.marks([(t + 999 * US, layout.Mark.STEP, TRAINER, 0)] * (turn % 10 == 9)),
        ]
    return made_up_spool.folder(tmp_path, b"".join([*parts, made_up_spool.stop(3002 * 1000 * US)]))


@pytest.mark.parametrize("folded", ["nothing", "waits", "blocks", "both"])
def test_a_path_is_still_followed_where_the_trace_is_folded(tmp_path, monkeypatch, folded):
    if folded in ("blocks", "both"):
        monkeypatch.setattr(block_log, "BLOCK_BUDGET", 200)
    if folded in ("waits", "both"):
        monkeypatch.setattr(engine, "SLICE_BUDGET", 3000)
    contents = read_contents(SpoolFolder(relay(tmp_path)))
    (process,) = contents.ranks[0].processes
    assert bool(len(process.folded_blocks)) == (folded in ("blocks", "both"))
    assert bool(len(process.folded_waits)) == (folded in ("waits", "both"))
    write_recording(contents, tmp_path / "out.json")
    report = gilmon.load(tmp_path / "out.json", victim="Main").to_dict()
    top = report["holders"][0]
    assert (top["thread"], top["via"]) == ("holder", ["reader", "middle"])
    assert top["indirect_wait_ms"] == pytest.approx(1200, rel=1e-3 if folded == "nothing" else 0.15)
    assert sum(holder["indirect_wait_ms"] for holder in report["holders"][1:]) < 1
    assert report["blocked_on"][0]["blocked_ms"] == pytest.approx(3000 * 0.669, rel=1e-3)


@pytest.mark.parametrize(("stall", "leads"), [(5, True), (30, False)])
def test_a_wait_for_a_threads_work_leads_a_far_smaller_loss(tmp_path, stall, leads):
    blocks = [("MainThread", 5, 95, QUEUE, "first")]
    report = report_of(tmp_path, blocks, [("first", 20, 20 + stall)], cpu=[100])
    assert report["verdict"] == "contended"
    assert report["headline"].startswith("The largest cost is not the GIL: MainThread") == leads
