"""Starting, stopping and forking leave the program as it was."""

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
        ["-I", ROOT / "csrc", ROOT / "csrc/hooks/got.cpp"],
    )
    return (
        build_library(folder / "libpatcher.so", "interposer.cpp", *flags),
        build_library(folder / "libpreload.so", "interposer.cpp", *flags, "-DPRELOAD"),
    )


@pytest.mark.per_version
def test_beside_an_ld_preload_of_the_same_function(box, interposers):
    box.env["LD_PRELOAD"] = str(interposers[1])
    program = PROGRAMS / "lifecycle/beside_a_preload.py"
    assert box.python(program, interposers[1]).json == [True] * 3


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
    program = PROGRAMS / "lifecycle/beside_a_patcher.py"
    box.python(program, interposers[0], order)


def test_the_self_test_fails_loudly_if_the_hooks_are_cut_off(box, interposers):
    """Another tool has patched over ours, and then stops passing the calls on."""
    program = PROGRAMS / "lifecycle/hooks_cut_off.py"
    assert "self-test" in box.python(program, interposers[0]).json
    assert box.files() == []


@pytest.mark.emulated
def test_errno_survives_the_hooks(box, misbehaving):
    result = box.python(PROGRAMS / "lifecycle/errno_after_release.py", misbehaving)
    assert result.json is True


@pytest.mark.emulated
@pytest.mark.lengthy
def test_start_and_stop_again_and_again_while_threads_wait(box):
    box.python(PROGRAMS / "lifecycle/restarts.py")
    assert {"a", "b"} <= {thread["name"] for thread in box.report()["threads"]}


@pytest.mark.parametrize("error", ["ValueError", "KeyboardInterrupt"])
@pytest.mark.emulated
def test_an_exception_propagates_and_the_trace_is_written(box, error):
    result = box.python(
        PROGRAMS / "lifecycle/raising.py",
        error,
        status=1 if error == "ValueError" else -signal.SIGINT,
    )
    assert error in result.err
    assert box.report()["verdict"] == "contended"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("trace('/proc/nowhere/trace.json')", "cannot write"),
        ("trace('/dev/null/trace.json')", "not a folder"),
        ("trace('trace.txt')", "must end in"),
        ("trace(profiler='yes')", "profiler must be"),
        ("trace(hang_after=-1)", "positive"),
        ("trace().report()", "until the trace has stopped"),
        ("monitor(max_bytes=5)", "at least"),
        ("listen(3)", "callable"),
    ],
)
def test_bad_arguments_fail_at_the_start(box, call, words):
    result = box.python(PROGRAMS / "lifecycle/bad_arguments.py", call)
    assert words in result.json
    assert box.files() == []


def test_folders_are_made_and_a_change_of_directory_does_not_matter(box):
    box.python(PROGRAMS / "lifecycle/changed_directory.py")
    assert box.report("a/b/trace.json.gz")["verdict"] == "not_contended"


def test_a_second_trace_raises_and_the_first_goes_on(box):
    result = box.python(PROGRAMS / "lifecycle/second_trace.py")
    assert "already running" in result.json
    assert box.report()["verdict"] == "contended"


@pytest.mark.emulated
def test_a_trace_left_running_is_written_at_exit_among_daemon_threads(box):
    result = box.python(PROGRAMS / "lifecycle/left_running.py")
    assert result.err == ""
    assert box.files() == ["trace.json"]


@pytest.mark.per_version
def test_a_fork_does_not_warn_of_our_threads_but_still_warns_of_the_programs(box):
    result = box.python(PROGRAMS / "lifecycle/fork_warning.py")
    assert result.json == [False, True]


def test_closing_every_descriptor_never_sends_our_data_to_the_programs_files(box, misbehaving):
    box.python(PROGRAMS / "lifecycle/closed_descriptors.py", misbehaving)
    assert all((box / f"own{index}").read_bytes() == b"" for index in range(8))
    report = box.report("trace.json", "--victim", "victim")
    assert reports.is_culprit(report["holders"][0])
    assert "incomplete" not in reports.kinds(report)


def test_importing_gilmon_loads_nothing_heavy(box):
    result = box.run(
        "import gilmon, sys; print(list({'numpy', 'torch', 'rich', 'msgspec'} & set(sys.modules)))"
    )
    assert result.out == "[]\n"


@pytest.mark.per_version
def test_the_doctor_finds_capture_working(box):
    lines = box.gilmon("doctor").out.splitlines()
    assert lines[1].split()[:3] == ["ok", "GIL", "capture:"]
    assert lines[2].split()[:3] == ["ok", "Python", "stacks:"]


@pytest.mark.per_version
def test_a_subinterpreter_is_refused_and_one_beside_us_is_mentioned(box):
    result = box.python(PROGRAMS / "lifecycle/subinterpreter.py")
    assert "interpreter" in result.out
    report = box.report()
    assert report["verdict"] == "contended"
    assert "Subinterpreters" in reports.message(report, "degraded")
    assert box.files() == ["trace.json"]
