"""For the tests of free-threaded builds."""

import subprocess
import sys

import pytest

from support.sandbox import PROGRAMS, PYTHON

FOLDER = PROGRAMS / "free_threaded"


def config_of_python(name):
    command = [PYTHON, "-c", f"import sysconfig; print(sysconfig.get_config_var({name!r}) or '')"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


MARKS = [
    pytest.mark.per_version,
    pytest.mark.skipif(
        config_of_python("Py_GIL_DISABLED") != "1", reason="needs a free-threaded build"
    ),
]
# 3.13t only records, and then the interpreter that runs pytest reads the recording.
writes_traces = pytest.mark.skipif(sys.executable != PYTHON, reason="needs gilmon's dependencies")


def caused_ms(report, is_wanted):
    return sum(
        p["caused_wait_ms"] + p["indirect_wait_ms"] for p in report["pauses"] if is_wanted(p)
    )
