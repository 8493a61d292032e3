"""Every wait, acquire and release of every thread is recorded."""

import itertools
import sys

import pytest
from support import reports


@pytest.mark.emulated
def test_every_acquisition_is_counted(box):
    box.run("""
        def release(times):
            for _ in range(times):
                getpid()
        getpid = ctypes.CDLL(None).getpid
        with gilmon.trace(profiler=None):
            for name, times in (("few", 1000), ("many", 31_000)):
                thread = threading.Thread(target=lambda: (time.sleep(0.05), release(times)), name=name)
                thread.start()
                thread.join()
    """)
    report = box.report()
    few, many = (reports.thread(report, name)["acquisitions"] for name in ("few", "many"))
    assert many - few == pytest.approx(30_000, abs=2)
    assert report["dropped_events"] == 0


@pytest.mark.emulated
@pytest.mark.timing
def test_threads_that_ran_before_start_later_or_are_made_by_cpp(box, misbehaving):
    box.run(f"""
        callback = ctypes.CFUNCTYPE(None)(lambda: holding.usleep(5000))
        sys.setswitchinterval(0.001)
        with beside(lambda: busy(0.01), "earlier"), gilmon.trace(profiler=None):
            later = threading.Thread(target=lambda: setattr(threading.current_thread(), "name", "renamed"))
            later.start()
            later.join()
            ctypes.CDLL({str(misbehaving)!r}).call_from_native_thread(callback, 50)
    """)
    report = box.report()
    assert reports.thread(report, "earlier")["held_ms"] > 20
    assert reports.thread(report, "renamed")["acquisitions"] >= 1
    assert reports.thread(report, "made_by_cpp")["acquisitions"] >= 50
    assert "made_by_cpp" in [holder["thread"] for holder in report["holders"][:3]]


def test_thousands_of_short_threads_keep_their_names(box):
    box.run("""
        with gilmon.trace(profiler=None):
            for wave in range(30):
                threads = [threading.Thread(target=time.sleep, args=(0.002,), name=f"t{wave}-{i}") for i in range(100)]
                for thread in threads: thread.start()
                for thread in threads: thread.join()
    """)
    report = box.report()
    assert {t["name"] for t in report["threads"]} >= {
        f"t{w}-{i}" for w in range(30) for i in range(100)
    }
    assert report["dropped_events"] == 0


def test_a_reused_thread_id_is_another_thread(box):
    namespace = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc")
    if box.finish(box.start("true", command=namespace), None).status != 0:
        pytest.skip("cannot make a pid namespace, in which to choose the next id")
    program = box.write("""
        def run(name):
            thread = threading.Thread(target=holding.usleep, args=(5000,), name=name)
            thread.start()
            thread.join()
            time.sleep(0.02)
            return thread.native_id
        with gilmon.trace(profiler=None):
            first = run("first")
            with open("/proc/sys/kernel/ns_last_pid", "w") as file:
                file.write(str(first - 1))
            assert run("second") == first
        say(first)
    """)
    result = box.finish(box.start(sys.executable, program, command=namespace))
    same = [t for t in box.report()["threads"] if t["tid"] == result.json]
    assert [thread["name"] for thread in same] == ["first", "second"]
    assert all(thread["held_ms"] >= 5 for thread in same)


@pytest.mark.emulated
def test_holds_never_overlap_and_waits_add_up(box):
    box.run("""
        sys.setswitchinterval(1e-6)
        with gilmon.trace(profiler=None), beside(int, "a"), beside(int, "b"), beside(os.getcwd, "c"):
            busy(0.3)
    """)
    holds = sorted(reports.gil_slices(box.events(), "GIL held"), key=lambda event: event["ts"])
    assert len(holds) > 100
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(holds))
    report = box.report()
    blamed = sum(holder["caused_wait_ms"] for holder in report["holders"]) + report["handoff_ms"]
    assert blamed == pytest.approx(
        sum(thread["waited_ms"] for thread in report["threads"]), abs=0.01
    )


@pytest.mark.emulated
def test_one_long_wait_is_one_wait_not_one_for_each_switch_interval(box):
    box.run("""
        with gilmon.trace(profiler=None):
            stall(lambda: holding.usleep(200_000))
    """)
    victim = reports.thread(box.report(), "victim")
    assert victim["max_wait_ms"] > 150
    assert victim["waits"] < 10


@pytest.mark.timing
def test_the_clock_is_time_ns(box):
    result = box.run("""
        getpid, stamps = ctypes.CDLL(None).getpid, []
        with gilmon.trace(profiler=None):
            for _ in range(200):
                time.sleep(0.002)
                before = time.time_ns()
                getpid()
                stamps.append((before, time.time_ns()))
        say([json.load(open("trace.json"))["baseTimeNanoseconds"], stamps])
    """)
    base, stamps = result.json
    starts = [
        base + round(hold["ts"] * 1000) for hold in reports.gil_slices(box.events(), "GIL held")
    ]
    for before, after in stamps:
        assert any(before - 1000 <= start <= after + 1000 for start in starts)


def test_an_overflow_is_counted_and_shown(box, misbehaving):
    """The writer is starved of the CPU."""
    box.run(
        """
        with gilmon.trace(profiler=None):
            (writer,) = [int(tid) for tid in os.listdir("/proc/self/task")
                         if open(f"/proc/self/task/{tid}/comm").read() == "gilmon-writer\\n"]
            core = {min(os.sched_getaffinity(0))}
            os.sched_setaffinity(0, core), os.sched_setaffinity(writer, core)
            os.sched_setscheduler(writer, os.SCHED_IDLE, os.sched_param(0))
            save, restore = ctypes.pythonapi.PyEval_SaveThread, ctypes.pythonapi.PyEval_RestoreThread
            cycle = ctypes.PyDLL(sys.argv[1]).release_and_acquire
            cycle(save, restore, 20_000_000)
    """,
        misbehaving,
    )
    report = box.report()
    assert report["dropped_events"] > 0
    assert "dropped_events" in reports.kinds(report)
    seen = 2 * reports.thread(report, "MainThread")["acquisitions"]
    assert seen + report["dropped_events"] == pytest.approx(40_000_000, rel=0.001)


@pytest.mark.emulated
def test_past_the_budget_holds_are_folded_and_the_totals_stay_exact(box):
    box.run("""
        getpid = ctypes.CDLL(None).getpid
        with gilmon.trace(profiler=None):
            for _ in range(500_000):
                getpid()
            stall(lambda: holding.usleep(20_000), 5)  # CULPRIT
    """)
    holds = reports.gil_slices(box.events(), "GIL held")
    report = box.report()
    assert len(holds) < 25_000
    assert reports.thread(report, "MainThread")["acquisitions"] == pytest.approx(500_000, abs=500)
    assert report["holders"][0]["holds"] == 5
    assert sum(hold["dur"] > 20_000 and "program.py:" in hold["name"] for hold in holds) == 5


def test_memory_does_not_grow_while_recording(box):
    result = box.run("""
        getpid = ctypes.CDLL(None).getpid
        def resident_after(calls):
            for _ in range(calls):
                getpid()
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
        with gilmon.trace(profiler=None):
            early = resident_after(1_000_000)
            say(resident_after(9_000_000) - early)
            os._exit(0)
    """)
    assert result.json < 8 << 20
