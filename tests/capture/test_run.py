"""`gilmon run` is invisible to the program."""

import shutil
import signal

import pytest
from support import reports
from support.sandbox import PROGRAMS


@pytest.mark.parametrize("program", [["sub/program.py"], ["-m", "sub.program"]])
@pytest.mark.per_version
def test_the_program_sees_what_it_would_without_gilmon(box, program):
    (box / "sub").mkdir()
    shutil.copy(PROGRAMS / "run/self_portrait.py", box / "sub/program.py")
    arguments = [*program, "-o", "x", "--json", "--", "-m", "y"]
    assert box.gilmon("run", *arguments).json == box.python(*arguments).json
    assert box.files() == ["sub", "trace.json"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("sys.exit('why')", 1),
        ("1 / 0", 1),
        ("sys.excepthook = lambda *_: [][0]; 1 / 0", 1),
        (
            "import atexit; atexit.register(lambda: print(sys.last_value, file=sys.stderr)); 1 / 0",
            1,
        ),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
@pytest.mark.per_version
def test_status_and_stderr_are_passed_on(box, ending, status):
    program = box.write(f"import sys; {ending}")
    traced = box.gilmon("run", "-o", "out/t.json", program, status=status)
    assert (
        traced.err.replace(f"{traced.notices[0]}\n", "") == box.python(program, status=status).err
    )
    assert box.report("out/t.json")["format"] == 1


def test_threads_that_outlive_the_script_are_traced_without_our_frames(box):
    program = PROGRAMS / "run/outliving_threads.py"
    box.gilmon("run", program)
    report = box.report()
    by_main = next(holder for holder in report["holders"] if holder["thread"] == "MainThread")
    assert [frame["function"] for frame in by_main["stack"]] == ["<module>"]
    assert reports.thread(report, "victim")["waited_ms"] > 60


def test_the_programs_own_trace_has_its_own_output(box):
    program = PROGRAMS / "run/own_trace.py"
    box.gilmon("run", program)
    for name, holds in (("inner.json", 2), ("trace.json", 3)):
        holders = box.report(name, "--victim", "victim")["holders"]
        assert sum(holder["holds"] for holder in holders if holder["max_hold_ms"] > 25) == holds


@pytest.mark.per_version
def test_spawned_children_find_the_main_module(box):
    program = PROGRAMS / "run/spawned_child.py"
    assert box.gilmon("run", program).json == [9]
    assert len(box.report()["processes"]) == 2


@pytest.mark.parametrize(
    "arguments", [[], ["missing.py"], ["-m", "missing"], ["-o", "x.txt", "program.py"]]
)
def test_what_cannot_be_run_is_refused(box, arguments):
    box.write("print('ran')")
    box.refusal("run", *arguments)
    assert box.files() == []
