"""GILMON_STRESS_SECONDS and GILMON_STRESS_SEED make a longer or another run of it."""

import os

import pytest
from support.free_threading import config_of_python
from support.sandbox import PROGRAMS, TIMEOUT


@pytest.mark.per_version
@pytest.mark.lengthy
def test_no_crash_hang_or_growth(box, misbehaving):
    seconds = float(os.environ.get("GILMON_STRESS_SECONDS", "12"))
    seed = os.environ.get("GILMON_STRESS_SEED", "1")
    result = box.python(
        PROGRAMS / "stress.py", misbehaving, seconds, seed, timeout=seconds + TIMEOUT
    )
    print(result.json)
    early, late = result.json["early"], result.json["late"]
    assert "Traceback" not in result.err
    assert "not written" not in result.err
    assert late["descriptors"] == early["descriptors"]
    assert late["heap_mib"] - early["heap_mib"] < 4
    assert late["objects"] < 1.1 * early["objects"]
    # Looser, since each of glibc's per-thread arenas keeps a few MiB that are free.
    assert late["mib"] - early["mib"] < 40
    has_gil = config_of_python("Py_GIL_DISABLED") != "1"
    assert box.report("last.json")["verdict"] == ("contended" if has_gil else "gil_disabled")
