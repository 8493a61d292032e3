import sysconfig

import pytest
from support import reports
from support.sandbox import PROGRAMS

pytestmark = [
    pytest.mark.per_version,
    pytest.mark.skipif(
        not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded build"
    ),
]

PROGRAM = PROGRAMS / "free_threaded/everything_at_once.py"


def test_it_says_gil_disabled_and_leaves_the_gil_off(box):
    assert box.python(PROGRAM, "calls").json is False
    assert box.report()["verdict"] == "gil_disabled"
    assert "disabled" in box.gilmon("report", "trace.json").out
    assert "disabled" in box.gilmon("doctor").out


def test_with_the_gil_turned_on_it_records(box):
    box.env["PYTHON_GIL"] = "1"
    box.python(PROGRAM)
    assert reports.share(box.report("trace.json", "--victim", "victim")) >= 0.9
