"""Pauses on a fake clock, and what an ordinary build foretells for a free-threaded one."""

import pytest
from support import made_up, reports
from support import made_up_spool as spool

import gilmon
import gilmon.cli
from gilmon.activities import Activity
from gilmon.blame import pauses as pause_log
from gilmon.sites import Site
from gilmon.spool import layout, reader
from gilmon.spool.layout import PauseKind

MS = 1_000_000
MAIN, LOGGER, COLLECTOR, SORTER = 100, 101, 102, 103
THREADS = {MAIN: "MainThread", LOGGER: "logger", COLLECTOR: "collector", SORTER: "sorter"}
STOPPED, LAGGARDS, LOCK = PauseKind.STOPPED, PauseKind.AWAITS_LAGGARDS, PauseKind.AWAITS_LOCK


def pause(began, time, *arguments, **lengths):
    """In milliseconds."""
    scaled = {k: v if k in ("seen_at", "yields") else round(v * MS) for k, v in lengths.items()}
    return spool.pause(round(began * MS), round(time * MS), *arguments, **scaled)


def seen(tid, line, began, ended):
    times = range(round(began * MS) + 8, round(ended * MS), MS // 2)
    return spool.samples([(time, layout.RUNNING, tid, line) for time in times])


def report_of(folder, *chunks, until=200, victim="Main"):
    data = spool.beginning(THREADS, has_gil=False) + b"".join(chunks) + spool.stop(until * MS)
    return gilmon.load(spool.folder(folder, data), victim=victim).to_dict()


def rows(report):
    return [
        (
            p["thread"],
            p["role"],
            p["stack"] and p["stack"][0]["line"],
            round(p["caused_wait_ms"], 2),
        )
        for p in report["pauses"]
    ]


def a_stop_and_a_lock():
    return [
        pause(5, 6, COLLECTOR, LAGGARDS, LOGGER, seen_at=3),
        pause(10, 11, MAIN, STOPPED, COLLECTOR, seen_at=1),
        seen(LOGGER, 2, 5, 40),
        pause(5, 40, COLLECTOR, LAGGARDS, LOGGER),
        seen(COLLECTOR, 3, 40, 49),
        pause(10, 50, MAIN, STOPPED, COLLECTOR, lag=1),
        pause(100, 101, MAIN, LOCK, SORTER, seen_at=5),
        seen(SORTER, 4, 100, 120),
        pause(100, 120, MAIN, LOCK, SORTER, spun=5),
    ]


@pytest.mark.parametrize("batch_bytes", [1, reader.BATCH_BYTES])
def test_the_laggard_until_the_world_has_stopped_and_then_the_requester(
    tmp_path, monkeypatch, batch_bytes
):
    monkeypatch.setattr(reader, "BATCH_BYTES", batch_bytes)
    report = report_of(tmp_path, *a_stop_and_a_lock())
    assert rows(report) == [
        ("logger", "laggard", 2, 30),
        ("sorter", "owner", 4, 20),
        ("collector", "requester", 3, 9),
    ]
    assert (report["handoff_ms"], report["lost_percent"]) == (1, 30)
    assert [p["max_ms"] for p in report["pauses"]] == [30, 20, 9]
    main = reports.thread(report, "MainThread")
    assert (main["waits"], main["max_wait_ms"]) == (2, 40)


def test_of_several_laggards_the_last_to_stop(tmp_path):
    report = report_of(
        tmp_path,
        pause(10, 11, MAIN, LAGGARDS, SORTER, seen_at=1),
        pause(10, 15, MAIN, LAGGARDS, LOGGER, seen_at=1),
        seen(SORTER, 4, 10, 15) + seen(LOGGER, 2, 10, 50),
        pause(10, 50, MAIN, LAGGARDS),
    )
    assert rows(report) == [("logger", "laggard", 2, 40)]


def test_two_locks_at_once_each_have_their_own_owner(tmp_path):
    chunks = [
        pause(10, 11, MAIN, LOCK, LOGGER, seen_at=1),
        pause(10, 11, COLLECTOR, LOCK, SORTER, seen_at=3),
        seen(LOGGER, 2, 10, 50) + seen(SORTER, 4, 10, 90),
        pause(10, 50, MAIN, LOCK, LOGGER),
        pause(10, 90, COLLECTOR, LOCK, SORTER),
    ]
    assert rows(report_of(tmp_path, *chunks)) == [("logger", "owner", 2, 40)]
    assert rows(report_of(tmp_path, *chunks, victim="collector")) == [("sorter", "owner", 4, 80)]


def test_a_lock_that_changes_hands(tmp_path):
    report = report_of(
        tmp_path,
        pause(10, 11, MAIN, LOCK, LOGGER, seen_at=1),
        pause(10, 45, MAIN, LOCK, SORTER, seen_at=1),
        seen(LOGGER, 2, 10, 45) + seen(SORTER, 4, 45, 50),
        pause(10, 50, MAIN, LOCK, SORTER),
    )
    assert rows(report) == [("logger", "owner", 2, 35), ("sorter", "owner", 4, 5)]


def test_a_waker_that_was_waiting_itself_is_blamed_only_from_its_own_wake(tmp_path):
    report = report_of(
        tmp_path, pause(5, 45, SORTER, LOCK, LOGGER), pause(10, 50, MAIN, LOCK, SORTER)
    )
    assert rows(report) == [("logger", "owner", [], 35), ("sorter", "owner", [], 5)]


def test_a_stop_during_the_wait_for_an_unseen_owner_is_blamed_only_for_its_own_time(tmp_path):
    report = report_of(
        tmp_path,
        pause(10, 11, MAIN, LOCK, seen_at=1),
        pause(10, 100, MAIN, STOPPED, COLLECTOR, seen_at=1),
        pause(10, 110, MAIN, LOCK, seen_at=1),
        pause(10, 150, MAIN, LOCK, LOGGER),
    )
    assert rows(report) == [("logger", "owner", [], 130), ("collector", "requester", [], 10)]


def test_what_turns_out_to_be_a_signal_is_no_pause(tmp_path):
    sightings = pause(10, 11, MAIN, LOCK, seen_at=1), pause(10, 12, MAIN, PauseKind.NONE, seen_at=1)
    assert report_of(tmp_path, *sightings)["lost_percent"] == 0


def test_a_sighting_that_comes_after_the_end_is_not_another_pause(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 1)
    late = pause(10, 50.01, MAIN, LOCK, LOGGER, seen_at=1)
    assert report_of(tmp_path, pause(10, 50, MAIN, LOCK, LOGGER), late)["lost_percent"] == 20


def test_a_pause_with_no_end_lasts_while_it_is_seen(tmp_path):
    sightings = [
        pause(100, time, MAIN, STOPPED, LOGGER, seen_at=1) for time in range(101, 1000, 100)
    ]
    assert report_of(tmp_path, *sightings, until=1000)["lost_percent"] == 90
    assert report_of(tmp_path, *sightings, until=100_000)["lost_percent"] < 2


def test_brief_pauses_that_were_joined_count_only_their_own_time(tmp_path):
    joined = [
        pause(t, t + 2, MAIN, LOCK, spent=0.5, spun=0.5, yields=400) for t in range(0, 200, 2)
    ]
    report = report_of(tmp_path, *joined)
    assert (report["lost_percent"], report["pauses"]) == (25, [])
    assert "let go too soon to be seen" in report["headline"]
    assert "Give each thread its own" in reports.message(report, "pause")


def test_a_yield_that_cost_a_thread_its_core_is_not_put_down_to_the_lock(tmp_path):
    report = report_of(
        tmp_path, *(pause(t, t + 4, MAIN, LOCK, spun=4, yields=1) for t in range(0, 200, 8))
    )
    assert report["lost_percent"] < 1
    assert reports.kinds(report) == []


def test_folding_changes_no_total(tmp_path, monkeypatch):
    chunks = []
    for n in range(2000):
        chunks.append(pause(n, n + (0.9 if n % 500 == 7 else 0.25), MAIN, LOCK, LOGGER + n % 3))
        chunks += [spool.marks([(n * MS + 960_000, layout.Mark.STEP, MAIN, 0)])] * (n % 100 == 99)
    whole = report_of(tmp_path, *chunks, until=2000)
    monkeypatch.setattr(pause_log, "PAUSE_BUDGET", 400)
    monkeypatch.setattr(reader, "BATCH_BYTES", 10_000)
    folded = report_of(tmp_path, *chunks, until=2000)
    assert (rows(folded), folded["threads"]) == (rows(whole), whole["threads"])
    for key in ("gil_wait_ms", "duration_ms"):
        assert [s[key] for s in folded["steps"]] == pytest.approx([s[key] for s in whole["steps"]])
    gilmon.cli.main(["merge", str(tmp_path / "trace.json.spool-1"), "-o", str(tmp_path / "t.json")])
    assert (tmp_path / "t.json").read_text().count('"gil_pause"') < 400


def test_pauses_before_the_gil_came_back_are_not_put_down_to_it(tmp_path):
    back = spool.note("gilimport", ticks=spool.FIRST_TICKS + 190 * MS, module="late", stack=[])
    report = report_of(tmp_path, *a_stop_and_a_lock(), back)
    assert report["verdict"] == "gil_disabled"
    assert "to the GIL" not in report["headline"]
    assert "`late`" in reports.message(report, "gil_enabled")


def foretold(folder, process):
    return gilmon.load(made_up.write(folder / "t.json", process)).to_dict()["estimates"]


def test_without_collections_a_long_call_would_cost_nothing(tmp_path):
    estimates = foretold(tmp_path, made_up.stalled_loop(cpus=[0, 1]))
    assert estimates["step_free_threaded_ms"] == pytest.approx(10, abs=0.1)


def test_a_full_collection_would_cost_as_much(tmp_path):
    collecting = Site(made_up.site(7).stack, cause="gc", generation=2)
    estimates = foretold(tmp_path, made_up.stalled_loop(place=collecting, cpus=[0, 1]))
    assert estimates["step_free_threaded_ms"] == pytest.approx(40, abs=0.1)


def test_collections_would_wait_for_a_long_call(tmp_path):
    process = made_up.stalled_loop(cpus=[0, 1])
    ends = process.steps.end
    process.activities = process.activities.of(0, ends - 2 * MS, ends - MS, Activity.GC_2)
    # One collection in 10 ms, so the first comes about a third of the way into a call of 30 ms.
    assert foretold(tmp_path, process)["step_free_threaded_ms"] == pytest.approx(30.5, abs=0.5)


def test_on_one_core_the_threads_would_still_take_turns(tmp_path):
    process = made_up.stalled_loop(cpus=[0])
    process.threads[0].cpu_ns, process.threads[1].cpu_ns = 100 * MS, 300 * MS
    assert foretold(tmp_path, process)["step_free_threaded_ms"] == pytest.approx(17.5, abs=0.5)
