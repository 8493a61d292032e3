"""The data outlives kills, hangs and full disks, and so does the program."""

import signal
import stat
import time

import pytest
from support import reports

STALLED = """
    with gilmon.trace():
        stall(lambda: holding.usleep(30_000), 3)  # CULPRIT
        time.sleep(0.25)
        {}
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
        ("ctypes.string_at(1, 8)", -signal.SIGSEGV),
        ("os._exit(7)", 7),
    ],
)
def test_a_killed_run_is_reported_and_merged(box, ending, status):
    box.run(STALLED.format(ending), status=status)
    report = box.report("trace.json", "--victim", "victim")
    assert report["holders"][0]["holds"] == 3
    assert reports.share(report) >= 0.9
    assert "incomplete" in reports.kinds(report)
    box.gilmon("merge", "trace.json", "-o", "saved.json")
    assert box.report("saved.json", "--victim", "victim") == report


def test_the_spool_is_private(box):
    box.run(STALLED.format("os._exit(0)"))
    (folder,) = box.folder.glob("trace.json.spool-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((folder / "main.gil").stat().st_mode) == 0o600


@pytest.mark.emulated
def test_a_hold_that_never_ended_is_there_up_to_the_kill(box):
    program = box.write("""
        def hold():
            holding.close(holding.creat(b"holding", 0o600))
            holding.pause()  # CULPRIT
        with gilmon.trace():
            stall(hold)
    """)
    process = box.start(program)
    box.wait_for("holding")
    time.sleep(1)
    process.kill()
    process.wait()
    report = box.report("trace.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert report["holders"][0]["max_hold_ms"] >= 750


def test_an_earlier_trace_is_replaced_only_by_a_complete_one(box):
    box.run("with gilmon.trace(): pass")
    earlier = (box / "trace.json").read_bytes()
    box.run(STALLED.format("os._exit(0)"))
    assert (box / "trace.json").read_bytes() == earlier
    report = box.report()
    assert report["verdict"] == "contended"
    assert "newer than trace.json" in reports.message(report, "incomplete")
    box.run("with gilmon.trace(): pass")
    assert box.files() == ["trace.json"]
    assert box.report()["verdict"] == "not_contended"


def test_a_full_disk_stops_the_recording_and_not_the_program(box):
    box.run("with gilmon.trace(): pass")
    earlier = (box / "trace.json").read_bytes()
    result = box.run("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        getpid = ctypes.CDLL(None).getpid
        with gilmon.trace():
            for _ in range(5):
                time.sleep(0.06)
                for _ in range(20_000):
                    getpid()
        say("trained")
    """)
    assert result.json == "trained"
    assert len(result.err.splitlines()) == 1
    assert "the program goes on" in result.err
    assert (box / "trace.json").read_bytes() == earlier
    assert "incomplete" in reports.kinds(box.report())


def test_a_failed_merge_keeps_the_recording(box):
    result = box.run("""
        with gilmon.trace():
            stall(lambda: holding.usleep(30_000))
            os.makedirs("trace.json/in the way")
    """)
    (folder,) = box.folder.glob("trace.json.spool-*")
    assert str(folder) in result.err
    assert box.report(folder)["verdict"] == "contended"


@pytest.mark.per_version
def test_a_hold_that_hangs_is_diagnosed_once_without_the_gil(box):
    result = box.run("""
        def stuck_here():
            holding.usleep(1_500_000)
        with gilmon.trace(hang_after=0.3):
            stall(stuck_here)
    """)
    assert len(result.notices) == 1
    for text in (result.err, reports.message(box.report(), "hang")):
        opening, holder = text.split("\n  ", 1)
        assert "worker" in opening.partition("holds the GIL")[0]
        assert "victim" in opening.partition("Waiting for it")[2]
        assert (
            holder.index("nanosleep")
            < holder.index("stuck_here")
            < holder.index("waits for the GIL")
        )


def test_a_spinning_holder_is_diagnosed_with_its_native_stack(box, misbehaving):
    result = box.run(f"""
        with gilmon.trace(hang_after=0.3):
            stall(lambda: ctypes.PyDLL({str(misbehaving)!r}).spin(1_000_000))
    """)
    assert "engine::crunch" in result.err


def test_a_hang_that_is_not_the_gil_says_where_each_thread_stands(box):
    result = box.run("""
        def deadlocked():
            threading.Event().wait(1.2)
        with gilmon.trace(hang_after=0.4) as t:
            time.sleep(0.8)  # Before the first step, no step is no hang.
            thread = threading.Thread(target=deadlocked, name="loader")
            thread.start()
            t.step()
            thread.join()
    """)
    assert len(result.notices) == 1
    assert "Nobody is waiting for the GIL" in result.err
    assert "deadlocked" in result.err.partition("loader")[2]
    assert "program.py:10" in result.err


def test_a_program_that_deletes_its_output_folder_is_told(box):
    result = box.run("""
        import shutil
        with gilmon.trace("out/trace.json"):
            shutil.rmtree("out")
    """)
    assert "was deleted during the run" in result.notices[0]
