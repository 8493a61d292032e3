"""What one fix removes, and that no result hangs on a name or jumps at a threshold."""

import itertools

import pytest
from support import made_up

import gilmon
from gilmon.model import EventLoop
from gilmon.sites import Frame, NativeFrame, Site

PYTHON = "/usr/lib/python3.11"
THREAD = (Frame(f"{PYTHON}/threading.py", 982, "run"),)
POOL = (Frame(f"{PYTHON}/concurrent/futures/thread.py", 58, "run"), *THREAD)
WAIT = Frame(f"{PYTHON}/threading.py", 320, "wait")
THREADS = {"MainThread": 100, "logger": 101, "first": 102, "second": 103}
BEGINS = range(0, 1000, 100)


def own(*calls):
    """Takes pairs of a function and a line, innermost first."""
    return tuple(Frame("/project/train.py", line, function) for function, line in calls)


def native(stack):
    return Site(stack, (NativeFrame("crunch", "libcrunch.so"),), "native")


def report_of(folder, holds, waits, blocks=(), steps=range(100, 1001, 100)):
    firsts = [(name, n / 100, n / 100 + 0.001, None) for n, name in enumerate(THREADS)]
    process = made_up.process(THREADS, 1000, firsts + holds, waits, blocks=blocks, steps=steps)
    return gilmon.load(made_up.write(folder / "trace.json", process))


def stalled_by(folder, *work, rest=None):
    """In each step of 100 ms the trainer waits for each (thread, stack, milliseconds) in turn."""
    ends = list(itertools.accumulate((length for _, _, length in work), initial=1))
    holds = [
        (thread, t + ends[n], t + ends[n + 1], native(stack))
        for t in BEGINS
        for n, (thread, stack, _) in enumerate(work)
    ]
    waits = [("MainThread", t + 1, t + ends[-1]) for t in BEGINS]
    rests = [("logger", t + 90, t + 99, Site((WAIT, *rest)), None) for t in BEGINS if rest]
    return report_of(folder, holds, waits, rests)


def promise(report):
    estimates = report.to_dict()["estimates"]
    keys = "step_without_top_holder_at_best_ms", "step_without_top_holder_ms"
    return [round(estimates[key]) for key in keys]


LAYOUTS = {
    "one line": lambda _: (*own(("summarise", 10), ("log", 30)), *THREAD),
    "twelve lines": lambda n: (*own(("summarise", 10 + n), ("log", 30)), *THREAD),
    "twelve functions": lambda n: (*own((f"f{n}", n + 40), ("summarise", n), ("log", 30)), *THREAD),
    "in the loop itself": lambda n: (*own(("log", 10 + n)), *THREAD),
    "a pool's task": lambda n: (*own((f"f{n}", n + 40), ("summarise", n)), *POOL),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gain_and_the_ranking_do_not_depend_on_the_layout(tmp_path, layout):
    work = [("logger", LAYOUTS[layout](n), 4) for n in range(12)]
    other = "first", (*own(("save", 70)), *THREAD), 10
    report = stalled_by(tmp_path, *work, other, rest=(*own(("log", 29)), *THREAD))
    assert promise(report) == [52, 52]
    assert report.to_dict()["holders"][0]["thread"] == "logger"


def test_the_report_names_the_call(tmp_path):
    report = stalled_by(tmp_path, *(("logger", LAYOUTS["twelve lines"](n), 4) for n in range(12)))
    text = " ".join(report.in_full().split())
    assert "In all, 100% was the call of `summarise()` at train.py:30, on 12 lines." in text
    assert "with the call of `summarise()` at train.py:30 fixed" in text


@pytest.mark.parametrize("outer", [(), (("run", 60),)], ids=["first function", "further in"])
def test_two_jobs_of_one_thread_are_two_fixes(tmp_path, outer):
    summarise = [(*own(("summarise", 10 + n), ("log", 30), *outer), *THREAD) for n in range(3)]
    upload = (*own(("upload", 20), ("log", 31), *outer), *THREAD)
    work = [("logger", stack, 10) for stack in summarise] + [("logger", upload, 20)]
    rest = (*own(("log", 29), *outer), *THREAD)
    assert promise(stalled_by(tmp_path, *work, rest=rest)) == [70, 70]


def test_where_no_loop_is_seen_the_fix_is_a_range(tmp_path):
    stacks = [(*own(job, ("loop", 30), ("run", 60)), *THREAD) for job in (("save", 1), ("post", 9))]
    report = stalled_by(tmp_path, ("logger", stacks[0], 30), ("logger", stacks[1], 20))
    assert promise(report) == [50, 70]


def test_a_fix_has_the_lines_that_only_another_rank_was_seen_at(tmp_path):
    for rank in range(2):
        lines = [(t + 4 * n, n + 6 * rank) for t in BEGINS for n in range(6)]
        holds = [("logger", t, t + 4, native(LAYOUTS["twelve lines"](n))) for t, n in lines]
        waits = [("MainThread", t, t + 24) for t in BEGINS]
        facts = {"rank": rank, "world_size": 2, "recording": str(rank)}
        process = made_up.process(THREADS, 1000, holds, waits, steps=range(100, 1001, 100), **facts)
        made_up.write(tmp_path / f"trace.rank{rank}.json", process)
    assert promise(gilmon.load(tmp_path)) == [76, 76]


def test_a_wait_with_no_cause_does_not_go_with_a_fix(tmp_path):
    holds = [("logger", t + 1, t + 31, made_up.site(7)) for t in BEGINS]
    waits = [("MainThread", t + a, t + b) for t in BEGINS for a, b in ((1, 31), (50, 90))]
    assert promise(report_of(tmp_path, holds, waits)) == [70, 70]


def behind_first(folder, *blocks):
    """The trainer waits for "first", which waits 40 ms of each step for the logger."""
    holds = [("logger", t + 5, t + 45, made_up.site(7)) for t in BEGINS]
    waits = [("first", t + 5, t + 45) for t in BEGINS]
    queue = [("MainThread", t + 2, t + 50, Site((WAIT, *own(("f", 3)))), "first") for t in BEGINS]
    return report_of(folder, holds, waits, [*queue, *blocks])


def test_the_loss_falls_evenly_as_a_slower_thread_meets_more_of_the_steps(tmp_path):
    lost, event = [], Site((WAIT, *own(("f", 4))))
    for count in range(11):
        steps = [BEGINS[round(n * 9 / max(count - 1, 1))] for n in range(count)]
        wakes = [("MainThread", t + 51, t + 99, event, "second") for t in steps]
        report = behind_first(tmp_path, *wakes)
        lost.append(report.to_dict()["lost_percent"])
        if count in (4, 5):
            best, cautious = promise(report)
            assert (best, cautious > 90) == (60, True)
    assert [round(lost[0]), round(lost[-1])] == [40, 0]
    assert all(-0.01 <= more - less <= 12 for more, less in itertools.pairwise(lost))


@pytest.mark.parametrize("wakes", [[60], [55, 60, 65, 70, 75]], ids=["brief", "in bursts"])
def test_wakes_in_two_steps_acquit_nothing(tmp_path, wakes):
    event = Site((WAIT, *own(("f", 4))))
    blocks = [
        ("MainThread", t + n, t + n + 0.4, event, "second") for t in (100, 800) for n in wakes
    ]
    report = behind_first(tmp_path, *blocks)
    assert round(report.to_dict()["lost_percent"]) == 40
    assert promise(report) == [60, pytest.approx(60, abs=2)]


@pytest.mark.parametrize("source", ["jobs.get()", "take()", "gate.acquire()", "locks.get(k)()", ""])
def test_no_name_says_what_kind_of_block_it_was(tmp_path, source):
    place = Site((Frame("/project/train.py", 4, "f", source),))
    report = behind_first(
        tmp_path, *(("MainThread", t + 51, t + 99, place, "second") for t in BEGINS)
    )
    assert (round(report.to_dict()["lost_percent"]), promise(report)) == (40, [60, 100])
    headline = report.to_dict()["headline"]
    assert "lost between 0% and 40%" in headline
    assert "cannot tell whether second sets the pace. To settle that" in headline


@pytest.mark.parametrize("imports_ms", [200, 3000])
def test_a_brief_loop_at_the_end_hides_nothing_however_long_the_imports(tmp_path, imports_ms):
    begins = range(imports_ms, imports_ms + 1000, 100)
    holds = [("logger", t, t + 80, made_up.site(7)) for t in begins]
    holds += [("MainThread", t, t + 5, None) for t in (0, imports_ms + 1005)]
    waits = [("first", t, t + 80) for t in begins]
    facts = {"is_whole_program": True, "imports_ns": imports_ms * 10**6}
    process = made_up.process(THREADS, imports_ms + 1020, holds, waits, **facts)
    process.threads[0].loop = EventLoop(process.end - 15 * 10**6, process.end - 10**6, 3)
    report = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()
    assert report["headline"].startswith("first lost 78% of its time after start-up")


def test_a_feeder_follows_its_worker_however_the_batches_fall_into_steps(tmp_path):
    feed = Site((WAIT, Frame(f"{PYTHON}/multiprocessing/queues.py", 231, "_feed"), *THREAD))
    batches = Site((WAIT, *own(("f", 3))))
    blocks = [("MainThread", t + 50, t + 99, batches, "first") for t in BEGINS]
    blocks += [("first", t + 1, t + 20, feed, "second") for t in BEGINS[1::2]]
    holds = [("logger", t + 55, t + 95, made_up.site(7)) for t in BEGINS]
    waits = [("first", t + 55, t + 95) for t in BEGINS]
    assert report_of(tmp_path, holds, waits, blocks).to_dict()["lost_percent"] < 10


@pytest.mark.parametrize(
    ("own_ms", "sets_off_at", "leader"), [(10, 7, "native"), (1, 7, "gc"), (10, 8, "gc")]
)
def test_collections_go_with_a_costly_line_that_sets_them_off(
    tmp_path, own_ms, sets_off_at, leader
):
    work = native(own(("connect", 7)) + POOL)
    collection = Site(own(("connect", sets_off_at)) + POOL, cause="gc", generation=2)
    holds = [
        hold
        for t in BEGINS
        for hold in (
            ("logger", t + 1, t + 41, collection),
            ("logger", t + 41, t + 41 + own_ms, work),
        )
    ]
    waits = [("MainThread", t + 1, t + 41 + own_ms) for t in BEGINS]
    report = report_of(tmp_path, holds, waits)
    assert report.to_dict()["holders"][0]["cause"] == leader
    gain = 40 + own_ms * (leader == "native")
    assert promise(report) == pytest.approx([100 - gain] * 2, abs=0.1)


def test_a_pin_memory_thread_that_walks_a_large_batch_is_told_to_get_fewer_objects(tmp_path):
    file = f"{PYTHON}/site-packages/torch/utils/data/_utils/pin_memory.py"
    stack = (Frame(file, 73, "pin_memory"), Frame(file, 51, "_pin_memory_loop"), *THREAD)
    name = "Thread-1 (_pin_memory_loop)"
    holds = [(name, t + 1, t + 6, Site(stack, cause="python")) for t in range(0, 1000, 10)]
    waits = [("MainThread", start, end) for _, start, end, _ in holds]
    threads, first = {"MainThread": 100, name: 101}, [("MainThread", 0, 0.1, None)]
    process = made_up.process(threads, 1000, first + holds, waits, steps=range(100, 1001, 100))
    report = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()
    assert "`collate_fn`" in report["findings"][0]["message"]
