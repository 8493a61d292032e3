"""Starting, stopping and forking leave the program as it was."""

import json
import signal

import pytest
from support import reports
from support.compiler import build_library
from support.sandbox import PROGRAMS, ROOT


@pytest.mark.per_version
def test_after_the_first_trace_the_interpreter_is_as_it_was(box):
    during, after = box.python(PROGRAMS / "portrait.py").json
    assert {"threading.Thread.name", "gc.callbacks", "threads"} <= set(during)
    assert after == []
    assert box.files() == ["trace.json"]


@pytest.fixture(scope="module")
def interposers(tmp_path_factory):
    folder, flags = (
        tmp_path_factory.mktemp("interposers"),
        ["-I", ROOT / "csrc", ROOT / "csrc/got.cpp"],
    )
    return (
        build_library(folder / "libpatcher.so", "interposer.cpp", *flags),
        build_library(folder / "libpreload.so", "interposer.cpp", *flags, "-DPRELOAD"),
    )


COUNTING = """
    other = ctypes.PyDLL(sys.argv[1])
    def other_sees_us():
        before = other.calls()
        time.sleep(0.001)
        return other.calls() > before
    def acquisitions(t):
        t.stop()
        return t.report().to_dict()["threads"][0]["acquisitions"]
"""


@pytest.mark.per_version
def test_beside_an_ld_preload_of_the_same_function(box, interposers):
    box.env["LD_PRELOAD"] = str(interposers[1])
    program = """
    t = gilmon.trace().start()
    say([other_sees_us(), acquisitions(t) > 0, other_sees_us()])
    """
    assert box.run(COUNTING + program, interposers[1]).json == [True] * 3


@pytest.mark.parametrize(
    "order",
    [
        "patch start stop unpatch",
        "start patch unpatch stop",
        "start patch stop start stop unpatch",
        "patch start unpatch stop",
    ],
)
def test_beside_another_patcher_of_the_same_slot(box, interposers, order):
    program = """
    patched = False
    for action in sys.argv[2].split() + ["start", "stop"]:
        if action == "start":
            t = gilmon.trace().start()
        elif action == "stop":
            time.sleep(0.001)
            assert acquisitions(t) > 0
        else:
            patched = action == "patch"
            getattr(other, action)()
        assert other_sees_us() or not patched
    """
    box.run(COUNTING + program, interposers[0], order)


def test_the_self_test_fails_loudly_if_the_hooks_are_cut_off(box, interposers):
    """Another tool has patched over ours, and then stops passing the calls on."""
    program = """
    t = gilmon.trace().start()
    other.patch()
    t.stop()
    other.stop_forwarding()
    os.remove("trace.json")
    try:
        gilmon.trace().start()
    except gilmon.GilmonError as error:
        say(str(error))
    """
    assert "self-test" in box.run(COUNTING + program, interposers[0]).json
    assert box.files() == []


@pytest.mark.emulated
def test_errno_survives_the_hooks(box, misbehaving):
    result = box.run(f"""
        import errno
        check, api = ctypes.PyDLL({str(misbehaving)!r}).errno_after_releasing, ctypes.pythonapi
        with gilmon.trace(), beside(lambda: holding.usleep(300), pause=0.002):
            say(all(check(api.PyEval_SaveThread, api.PyEval_RestoreThread) == errno.ENOTTY for _ in range(200_000)))
    """)
    assert result.json is True


@pytest.mark.emulated
def test_start_and_stop_again_and_again_while_threads_wait(box):
    box.run("""
        with beside(lambda: busy(0.001), "a"), beside(lambda: holding.usleep(500), "b"):
            sys.setswitchinterval(1e-4)
            for _ in range(10):
                with gilmon.trace():
                    time.sleep(0.02)
    """)
    assert {"a", "b"} <= {thread["name"] for thread in box.report()["threads"]}


@pytest.mark.parametrize("error", ["ValueError", "KeyboardInterrupt"])
@pytest.mark.emulated
def test_an_exception_propagates_and_the_trace_is_written(box, error):
    raising = (
        "os.kill(os.getpid(), signal.SIGINT); time.sleep(9)"
        if error != "ValueError"
        else "int('x')"
    )
    result = box.run(
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with gilmon.trace():
            stall(lambda: holding.usleep(30_000))
            {raising}
        """,
        status=1 if error == "ValueError" else -signal.SIGINT,
    )
    assert error in result.err
    assert box.report()["verdict"] == "contended"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("trace('/proc/nowhere/trace.json')", "cannot write"),
        ("trace('program.py/trace.json')", "not a folder"),
        ("trace('trace.txt')", "must end in"),
        ("trace(profiler='yes')", "profiler must be"),
        ("trace(hang_after=-1)", "positive"),
        ("trace().report()", "until the trace has stopped"),
        ("monitor(max_bytes=5)", "at least"),
        ("listen(3)", "callable"),
    ],
)
def test_bad_arguments_fail_at_the_start(box, call, words):
    result = box.run(f"""
        try:
            with gilmon.{call}:
                say("ran")
        except gilmon.GilmonError as error:
            say(str(error))
    """)
    assert words in result.json
    assert box.files() == []


def test_folders_are_made_and_a_change_of_directory_does_not_matter(box):
    box.run("""
        with gilmon.trace("a/b/trace.json.gz"):
            os.chdir("/")
    """)
    assert box.report("a/b/trace.json.gz")["verdict"] == "not_contended"


def test_a_second_trace_raises_and_the_first_goes_on(box):
    result = box.run("""
        with gilmon.trace():
            try:
                gilmon.trace("second.json").start()
            except gilmon.GilmonError as error:
                say(str(error))
            stall(lambda: holding.usleep(30_000))
    """)
    assert "already running" in result.json
    assert box.report()["verdict"] == "contended"


@pytest.mark.emulated
def test_a_trace_left_running_is_written_at_exit_among_daemon_threads(box):
    result = box.run("""
        gilmon.trace().start()
        gilmon.monitor(threshold=None)
        gilmon.listen(lambda *_: time.sleep(0.01))
        sys.setswitchinterval(1e-4)
        for action in (lambda: busy(60), lambda: [time.sleep(0) for _ in range(10**8)]):
            threading.Thread(target=action, daemon=True).start()
        time.sleep(0.1)
    """)
    assert result.err == ""
    assert box.files() == ["trace.json"]


@pytest.mark.per_version
def test_a_fork_does_not_warn_of_our_threads_but_still_warns_of_the_programs(box):
    result = box.run("""
        import warnings
        def warns():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if os.fork() == 0:
                    os._exit(0)
            os.wait()
            return bool(caught)
        with gilmon.trace(), gilmon.monitor():
            alone = warns()
            with beside(int, pause=0.01):
                say([alone, warns() == (sys.version_info >= (3, 12))])
    """)
    assert result.json == [False, True]


def test_closing_every_descriptor_never_sends_our_data_to_the_programs_files(box, misbehaving):
    box.run(f"""
        assert ctypes.CDLL({str(misbehaving)!r}).forbid_process_vm_readv() == 0  # So we have a pipe too.
        with gilmon.trace():
            stall(lambda: holding.usleep(20_000))
            for descriptor in range(3, 64):
                holding.close(descriptor)
            files = [holding.creat(f"own{{index}}".encode(), 0o600) for index in range(8)]
            stall(lambda: holding.usleep(100_000), 2)  # CULPRIT
    """)
    assert all((box / f"own{index}").read_bytes() == b"" for index in range(8))
    report = box.report("trace.json", "--victim", "victim")
    assert reports.is_culprit(report["holders"][0])
    assert "incomplete" not in reports.kinds(report)


def test_importing_gilmon_loads_nothing_heavy(box):
    result = box.run(
        "say([name for name in ('numpy', 'torch', 'rich', 'msgspec') if name in sys.modules])"
    )
    assert result.json == []


@pytest.mark.per_version
def test_the_doctor_finds_capture_working(box):
    lines = box.gilmon("doctor").out.splitlines()
    assert lines[1].split()[:3] == ["ok", "GIL", "capture:"]
    assert lines[2].split()[:3] == ["ok", "Python", "stacks:"]


@pytest.mark.per_version
def test_a_subinterpreter_is_refused_and_one_beside_us_is_mentioned(box):
    inside = "import gilmon\ntry: gilmon.trace('sub.json').start()\nexcept gilmon.GilmonError as e: print(e, flush=True)"
    result = box.run(f"""
        try:
            import _interpreters as interpreters
        except ImportError:
            import _xxsubinterpreters as interpreters
        with gilmon.trace():
            other = interpreters.create()
            interpreters.run_string(other, f"import sys; sys.path[:] = {{sys.path!r}}\\n" + {json.dumps(inside)})
            stall(lambda: holding.usleep(30_000))
        interpreters.destroy(other)
    """)
    assert "interpreter" in result.out
    report = box.report()
    assert report["verdict"] == "contended"
    assert "Subinterpreters" in reports.message(report, "degraded")
    assert box.files() == ["trace.json"]
