"""Child processes appear in their parent's trace."""

import pytest
from support import reports

CHILD = """
    import multiprocessing
    def child(ending):
        stall(lambda: holding.usleep(30_000), 3)  # CULPRIT
        if ending == "_exit":
            os._exit(0)
        open("stalled", "w").close()
        if ending != "return":
            time.sleep(60)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("ending", ["return", "_exit", "terminate", "outlive"])
def test_however_it_starts_and_ends(box, method, ending):
    box.run(
        CHILD
        + f"""
    if __name__ == "__main__":
        process = multiprocessing.get_context({method!r}).Process(target=child, args=({ending!r},), name="kid", daemon=True)
        with gilmon.trace():
            process.start()
            while process.is_alive() and not os.path.exists("stalled"):
                time.sleep(0.01)
            if {ending!r} == "terminate":
                time.sleep(0.25)
                process.terminate()
            if {ending!r} != "outlive":
                process.join()
    """
    )
    report = box.report("trace.json", "--workers", "--victim", "victim")
    assert [process["name"] for process in report["processes"]] == ["program.py", "kid"]
    assert report["holders"][0]["pid"] == report["processes"][1]["pid"]
    assert report["holders"][0]["holds"] == 3
    assert reports.share(report) >= 0.9
    assert "incomplete" not in reports.kinds(report)
    assert set(box.files()) <= {"trace.json", "stalled"}


@pytest.mark.per_version
def test_their_waits_count_only_when_asked_for(box):
    box.run(
        CHILD
        + """
    with gilmon.trace():
        if os.fork() == 0:
            if os.fork() == 0:
                child("_exit")
            os.wait()
            sys.exit()  # Through the parent's `with`, and its atexit handlers.
        os.wait()
    """
    )
    assert len(box.report()["processes"]) == 3
    assert box.report()["verdict"] == "not_contended"
    assert box.report("trace.json", "--workers")["verdict"] == "contended"


def test_children_can_be_left_out_and_subprocesses_always_are(box):
    box.run("""
        import subprocess
        for name, children in (("without.json", False), ("subprocess.json", True)):
            with gilmon.trace(name, children=children):
                if children:
                    subprocess.run(["true"], preexec_fn=os.getpid, check=True)
                elif os.fork() == 0:
                    os._exit(len(os.listdir("/proc/self/task")) - 1)
                else:
                    assert os.wait()[1] == 0
    """)
    assert len(box.report("without.json")["processes"]) == 1
    assert len(box.report("subprocess.json")["processes"]) == 1


def test_children_from_before_the_trace_are_mentioned(box):
    box.run("""
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True).start()
        with gilmon.trace():
            pass
    """)
    assert "1 child process" in reports.message(box.report(), "unrecorded_workers")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.per_version
def test_a_child_that_traces_takes_over_and_overwrites_nothing(box, method):
    result = box.run(f"""
        import multiprocessing
        def child():
            with gilmon.trace():
                stall(lambda: holding.usleep(30_000))
        if __name__ == "__main__":
            with gilmon.trace():
                process = multiprocessing.get_context({method!r}).Process(target=child)
                process.start()
                process.join()
            say(process.pid)
    """)
    assert len(box.report()["processes"]) == 1
    assert box.report(f"trace.pid{result.json}.json")["verdict"] == "contended"


def test_a_child_has_no_threads_of_ours_until_all_fork_handlers_have_run(box):
    """memray's handler is what frees the lock that its malloc takes on any other thread."""
    result = box.run("""
        counts = []
        def count_threads():
            counts.append(len(os.listdir("/proc/self/task")))
        with gilmon.trace():
            for _ in range(3):
                os.register_at_fork(after_in_child=count_threads)
                if os.fork() == 0:
                    os._exit(max(counts))
                print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert result.out.split() == ["1"] * 3
    assert len(box.report()["processes"]) == 4


@pytest.mark.per_version
def test_forking_under_contention(box):
    box.run("""
        with gilmon.trace(), beside(lambda: holding.usleep(300), "a"), beside(lambda: busy(0.001), "b"):
            sys.setswitchinterval(1e-4)
            for _ in range(30):
                if os.fork() == 0:
                    stall(lambda: holding.usleep(1000))
                    os._exit(0)
                assert os.wait()[1] == 0
    """)
    assert len(box.report()["processes"]) == 31
