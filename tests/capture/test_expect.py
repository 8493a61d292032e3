import linecache
import re

import pytest
from support.sandbox import PROGRAMS

PROGRAM = PROGRAMS / "expecting.py"


@pytest.mark.per_version
@pytest.mark.parametrize(
    ("work", "function"),
    [
        ("native", "json.dumps"),
        ("asleep", "nanosleep"),
        ("in_a_new_thread", "nanosleep"),
        ("in_a_pool", "nanosleep"),
    ],
)
def test_a_long_hold_fails_with_its_line_and_function(box, work, function):
    said = box.python(PROGRAM, work).json
    line = int(re.search(r"expecting\.py:(\d+)", said)[1])
    assert "# CULPRIT" in linecache.getline(str(PROGRAM), line)
    assert function in said
    assert box.files() == []


@pytest.mark.sanitized
def test_a_thread_that_was_there_before_is_not_the_blocks(box):
    assert box.python(PROGRAM, "beside_a_holder").json is None


def test_python_code_and_calls_that_release_pass_on_a_busy_machine(box):
    for _ in range(4):
        box.start("-c", "while True: pass")
    assert box.python(PROGRAM, "innocent").json is None


def test_the_blocks_own_error_comes_through(box):
    result = box.run("import gilmon\nwith gilmon.expect(): 1 / 0", status=1)
    assert result.err.splitlines()[-1].startswith("ZeroDivisionError")


def test_the_probe_is_no_victim_of_a_trace_around_it(box):
    box.run("import gilmon, staging\nwith gilmon.trace(), gilmon.expect(): staging.busy(0.2)")
    assert [t["name"] for t in box.report()["threads"] if t["victim"]] == ["MainThread"]
