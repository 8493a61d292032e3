import sysconfig

import pytest
from support import reports

pytestmark = [
    pytest.mark.per_version,
    pytest.mark.skipif(
        not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded build"
    ),
]

PROGRAM = """
    gilmon.listen(print)
    with gilmon.trace(hang_after=5, calls=True) as t, gilmon.monitor() as monitor:
        gilmon.listen(None)
        stall(lambda: holding.usleep(30_000), 3)  # CULPRIT
        t.step()
        monitor.stats()
    say(sys._is_gil_enabled())
"""


def test_it_says_gil_disabled_and_leaves_the_gil_off(box):
    assert box.run(PROGRAM).json is False
    assert box.report()["verdict"] == "gil_disabled"
    assert "disabled" in box.gilmon("report", "trace.json").out
    assert "disabled" in box.gilmon("doctor").out


def test_with_the_gil_turned_on_it_records(box):
    box.env["PYTHON_GIL"] = "1"
    box.run(PROGRAM.replace(", calls=True", ""))
    assert reports.share(box.report("trace.json", "--victim", "victim")) >= 0.9
