"""`listen`, `monitor` and `calls=True`."""

import importlib.util
import itertools
import json

import pytest
from support import reports


@pytest.mark.emulated
def test_a_listener_gets_each_event_in_order(box):
    result = box.run("""
        events, began = [], time.time_ns()
        gilmon.listen(lambda *event: events.append(event))
        stall(lambda: holding.usleep(20_000), 5)
        getpid = ctypes.CDLL(None).getpid
        for _ in range(1000):
            getpid()
        gilmon.listen(None)
        count = len(events)
        time.sleep(0.1)
        say([events, count, threading.get_native_id(), began, time.time_ns()])
    """)
    events, count, main, began, ended = result.json
    assert len(events) == count
    times = [time_ns for _, _, time_ns in events]
    assert times == sorted(times)
    assert began <= times[0] <= times[-1] <= ended
    assert sum(event[:2] == ["acquire", main] for event in events) >= 1000
    follows = {"wait": {"acquire"}, "acquire": {"release"}, "release": {"wait", "acquire"}}
    for tid in {tid for _, tid, _ in events}:
        own = [name for name, other, _ in events if other == tid]
        assert all(second in follows[first] for first, second in itertools.pairwise(own))
    assert sum(name == "wait" for name, _, _ in events) >= 5


def test_events_come_while_the_program_runs(box):
    result = box.run("""
        arrived = threading.Event()
        gilmon.listen(lambda *event: arrived.set())
        say(arrived.wait(30))
    """)
    assert result.json is True


def test_a_raising_listener_stays_and_is_mentioned_once(box):
    result = box.run("""
        calls = []
        gilmon.listen(lambda *event: calls.append(1) or 1 / 0)
        for _ in range(50):
            time.sleep(0.001)
        gilmon.listen(None)
        say(len(calls))
    """)
    assert result.json >= 100
    assert len(result.notices) == 1
    assert "ZeroDivisionError" in result.err


@pytest.mark.per_version
def test_a_slow_listener_holds_up_neither_the_program_nor_its_exit(box):
    box.run(
        """
        gilmon.listen(lambda *event: time.sleep(1000))
        for _ in range(200):
            time.sleep(0.001)
        """,
        timeout=60,
    )


def test_a_listener_may_remove_itself(box):
    result = box.run("""
        calls = []
        gilmon.listen(lambda *event: (calls.append(1), gilmon.listen(None)))
        for _ in range(50):
            time.sleep(0.01)
        say(len(calls))
    """)
    assert (result.json, result.err) == (1, "")


def test_the_listeners_own_use_of_the_gil_dies_down(box):
    result = box.run("""
        times = []
        gilmon.listen(lambda *event: times.append(event[2]))
        busy(2)
        middle = time.time_ns()
        busy(2)
        end = time.time_ns()
        gilmon.listen(None)
        say(sum(middle < when < end for when in times))
    """)
    assert result.json <= 12


@pytest.mark.timing
def test_a_monitors_figures_agree_with_a_trace_beside_it(box):
    result = box.run("""
        with gilmon.monitor(threshold=None) as monitor, gilmon.trace():
            with beside(lambda: holding.usleep(10_000), pause=0.003):
                for _ in range(50):
                    time.sleep(0.002)
            first, second = monitor.stats(), monitor.stats()
        say([first, second])
    """)
    first, second = result.json
    main = reports.thread(box.report(), "MainThread")
    assert first["waited_ms"] == pytest.approx(main["waited_ms"], rel=0.03)
    assert first["max_wait_ms"] == pytest.approx(main["max_wait_ms"], rel=0.03)
    assert first["all_held_ms"] > first["waited_ms"] * 0.8 > 50
    assert second["waited_ms"] == 0
    assert box.files() == ["trace.json"]


@pytest.mark.per_version
def test_long_waits_are_dumped_at_a_limited_rate(box):
    result = box.run("""
        with gilmon.monitor(threshold=0.05):
            stall(lambda: holding.usleep(80_000), 10)  # CULPRIT
    """)
    (dump,) = (box / "gilmon-dumps").iterdir()
    assert dump.name in result.err
    report = box.report(dump, "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert "incomplete" not in reports.kinds(report)


def test_only_the_latest_dumps_are_kept(box):
    result = box.run("""
        with gilmon.monitor(threshold=0.05, min_interval=0, max_dumps=2):
            for _ in range(4):
                earlier = set(os.listdir("gilmon-dumps"))
                stall(lambda: holding.usleep(80_000))
                while set(os.listdir("gilmon-dumps")) <= earlier or any(n[0] == "." for n in os.listdir("gilmon-dumps")):
                    time.sleep(0.02)
    """)
    assert len(result.notices) >= 4
    assert len(list((box / "gilmon-dumps").iterdir())) == 2


def test_a_monitors_disk_is_bounded_and_a_dump_still_has_names_and_stacks(box):
    result = box.run("""
        import pathlib
        getpid, sizes = ctypes.CDLL(None).getpid, []
        with gilmon.monitor(threshold=None, max_bytes=1 << 20, keep_seconds=1) as monitor:
            for _ in range(6):
                for _ in range(200_000):
                    getpid()
                stall(lambda: holding.usleep(30_000), 2)  # CULPRIT
                time.sleep(0.06)
                sizes.append(sum(path.stat().st_size for path in pathlib.Path("gilmon-dumps").glob("*/*")))
            monitor.dump("last.json")
        say(max(sizes))
    """)
    assert result.json <= 1 << 20
    report = box.report("last.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert "usleep" in reports.native_names(report["holders"][0]) or report["holders"][0]["syscall"]
    assert report["processes"][0]["duration_ms"] <= 1200
    assert reports.thread(report, "MainThread")


@pytest.mark.emulated
def test_calls_are_exact(box):
    box.run("""
        def leaf():
            return len("abc")
        def generate():
            yield leaf()
        def fail():
            raise ValueError
        def work():
            for _ in range(100):
                leaf()
            list(generate())
            try:
                fail()
            except ValueError:
                pass
        with gilmon.trace(calls=True):
            work()
            stall(work)
    """)
    names = [event["name"] for event in box.events() if event.get("cat") == "gil_call"]
    assert names.count("leaf (program.py:3)") == 202
    assert names.count("fail (program.py:7)") == 2
    assert names.count("len") >= 202


@pytest.mark.timing
def test_calls_blame_what_is_too_brief_to_sample(box):
    box.run("""
        numbers = list(range(5000))
        def act():
            for _ in range(20):
                sum(numbers)  # CULPRIT
        with gilmon.trace(calls=True):
            stall(act, 300, 0.0003)
    """)
    report = box.report("trace.json", "--victim", "victim")
    assert reports.is_culprit(report["holders"][0])
    assert reports.native_names(report["holders"][0]).endswith("sum")


@pytest.mark.parametrize("order", ["hook first", "trace first"])
@pytest.mark.per_version
def test_calls_leave_a_profile_hook_working(box, order):
    result = box.run(f"""
        seen = []
        def hook(frame, event, argument):
            if event == "call" and frame.f_code.co_name == "marked":
                seen.append(1)
        def marked(): pass
        if {order == "hook first"}: sys.setprofile(hook)
        with gilmon.trace(calls=True):
            if {order == "trace first"}: sys.setprofile(hook)
            marked()
            inside = sys.getprofile() is hook
            stall(lambda: holding.usleep(30_000))  # CULPRIT
        marked()
        say([len(seen), inside, sys.getprofile() is hook])
    """)
    assert result.json == [2, True, True]
    assert reports.share(box.report("trace.json", "--victim", "victim")) >= 0.9


@pytest.mark.skipif(not importlib.util.find_spec("coverage"), reason="coverage is not installed")
@pytest.mark.per_version
def test_calls_leave_coverage_working(box):
    program = box.write("""
        def covered():
            return 1
        with gilmon.trace(calls=True):
            covered()
    """)
    box.python("-m", "coverage", "run", "--include", program, program)
    box.python("-m", "coverage", "json")
    assert json.loads((box / "coverage.json").read_text())["totals"]["percent_covered"] == 100
    assert any(event["name"].startswith("covered") for event in box.events())
