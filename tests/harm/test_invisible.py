"""The program behaves as it does untraced."""

import importlib.util
import json

import pytest
from support import reports
from support.sandbox import PROGRAMS

AWKWARD = PROGRAMS / "awkward.py"


@pytest.mark.parametrize("action", ["step", "rename", "fork"])
@pytest.mark.per_version
def test_what_a_signal_handler_raises_inside_our_hooks_arrives(box, action):
    result = box.python(AWKWARD, "interrupted_anywhere", action)
    assert (result.json, result.err) == ([300, 300], "")


@pytest.mark.per_version
def test_an_exception_at_any_moment_of_a_first_fork_arrives(box):
    result = box.python(AWKWARD, "interrupted_throughout_a_first_fork", "alone")
    assert (result.json["lost"], result.err) == ([], "")
    assert result.json["moments"] > 20


@pytest.mark.per_version
def test_it_arrives_too_when_the_fork_warns_of_the_programs_own_thread(box):
    result = box.python(AWKWARD, "interrupted_throughout_a_first_fork", "with_a_thread")
    assert result.json["lost"] == []
    assert result.json["moments"] > 20


def test_an_exception_while_the_trace_is_written_arrives_and_the_file_is_there(box):
    assert box.python(AWKWARD, "interrupted_while_writing").json == ["trace.json"]


@pytest.mark.parametrize("calls_later", range(5))
@pytest.mark.per_version
def test_an_exception_as_the_writer_starts_waits_for_it_too(box, calls_later):
    result = box.python(AWKWARD, "interrupted_as_the_writer_starts", str(calls_later))
    assert result.json == [["trace.json"], ""]


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_under_green_threads(box, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    patch = {
        "gevent": "import gevent.monkey; gevent.monkey.patch_all()",
        "eventlet": "import eventlet; eventlet.monkey_patch()",
    }[library]
    result = box.python("-W", "ignore", "-c", f"{patch}; import awkward; awkward.green()")
    ran, heard, threads = result.json
    assert (ran, heard, result.notices) == (3, True, [])
    assert [name for name in threads if not name.startswith("gilmon-")] == ["MainThread"]
    assert reports.thread(box.report("dump.json"), "MainThread")


@pytest.mark.per_version
def test_threads_with_odd_names_start(box):
    assert box.python(AWKWARD, "odd_threads").json == 7
    report = box.report()
    assert {"0", "None", "a", "Role.B"} <= {thread["name"] for thread in report["threads"]}
    assert "names of threads" in reports.message(report, "degraded")


def test_a_patch_whose_target_is_missing_is_a_finding(box):
    box.python(AWKWARD, "missing_target")
    report = box.report()
    assert report["verdict"] == "contended"
    assert "child processes" in reports.message(report, "degraded")


def test_a_fault_of_ours_is_a_finding_and_is_said_once(box):
    result = box.python(AWKWARD, "faulty_hook")
    assert (result.json, len(result.notices)) == ("trained", 1)
    assert "a fault of ours" in reports.message(box.report(), "degraded")


def test_a_spawned_child_that_cannot_import_gilmon_runs(box):
    result = box.python(AWKWARD, "child_without_gilmon")
    assert (result.json, (box / "ran").is_dir()) == (0, True)
    assert "unrecorded" in result.notices[0]


@pytest.mark.per_version
def test_the_programs_objects_do_not_outlive_their_frame(box):
    assert box.python(AWKWARD, "kept_alive").json is False


@pytest.mark.per_version
def test_our_wrappers_pass_for_what_they_wrap(box):
    before, during, name = box.python(AWKWARD, "wrappers").json
    assert (during, name) == (before, "kill")


@pytest.mark.parametrize("command", ["gilmon run", "python -m gilmon run"])
@pytest.mark.per_version
def test_the_programs_modules_are_its_own_and_not_ours(box, command):
    names = ["platform", "json", "random", "argparse", "numpy", "signal", "dataclasses", "shlex"]
    for name in names:
        (box / f"{name}.py").write_text("IS_LOCAL = True")
    (box / "train.py").write_text(f"print([__import__(name).IS_LOCAL for name in {names}])")
    assert box.shell(f"{command} train.py").out == f"{[True] * len(names)}\n"
    events = json.loads((box / "trace.json").read_text())["traceEvents"]
    assert reports.gil_slices(events)


def test_writing_the_trace_loads_nothing_into_the_program(box):
    result = box.python(PROGRAMS / "invisible/loaded_modules.py")
    assert (result.json, box.files()) == ([], ["trace.pftrace"])


@pytest.mark.per_version
def test_a_timeout_sent_by_another_thread_arrives(box):
    assert box.python(AWKWARD, "timed_out_by_another_thread").json == 200


def test_a_stderr_that_takes_no_text_and_variables_for_another_python(box):
    program = PROGRAMS / "invisible/odd_stderr.py"
    box.gilmon("run", program)
    assert [name.startswith("trace.") and name.endswith(".json") for name in box.files()] == [
        True
    ] * 2
