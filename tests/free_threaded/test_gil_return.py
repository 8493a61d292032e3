"""An extension can turn a free-threaded interpreter's GIL back on."""

import pytest
from support import reports
from support.compiler import build_library
from support.free_threading import FOLDER, MARKS, config_of_python, writes_traces

pytestmark = MARKS
IMPORTING = FOLDER / "importing.py"


@pytest.fixture(autouse=True)
def extensions(box):
    headers = f"-I{config_of_python('INCLUDEPY')}"
    build_library(box / "needy.so", "extension.cpp", headers, "-DNAME=needy")
    build_library(box / "safe.so", "extension.cpp", headers, "-DNAME=safe", "-DSAFE")


def test_the_import_is_named_and_the_gil_is_recorded_from_then(box):
    result = box.python(IMPORTING, "needy")
    assert result.json is True
    assert "has been enabled to load module 'needy'" in result.err
    report = box.report("trace.json", "--victim", "victim")
    assert report["verdict"] == "contended"
    assert reports.share(report) >= 0.9
    line = 1 + next(n for n, text in enumerate(IMPORTING.open()) if "# IMPORT" in text)
    message = reports.message(report, "gil_enabled")
    assert f"Importing `needy` at importing.py:{line} turned" in message


def test_an_import_before_the_recording_is_named_too(box):
    box.python(IMPORTING, "needy", "early")
    report = box.report("trace.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert "`needy` turned" in reports.message(report, "gil_enabled")
    assert "before the recording began" in reports.message(report, "gil_enabled")


@writes_traces
def test_under_gilmon_run(box):
    program = "import needy\nfrom staging import *\nstall(lambda: holding.usleep(LONG_US), 3)"
    box.gilmon("run", box.write(f"{program}  # CULPRIT\n"))
    report = box.report("trace.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert "`needy` at program.py:1" in reports.message(report, "gil_enabled")


def test_a_safe_extension_pauses_the_others_only_while_it_loads(box):
    assert box.python(IMPORTING, "safe").json is False
    report = box.report()
    assert (report["verdict"], report["holders"]) == ("gil_disabled", [])
    assert "gil_enabled" not in reports.kinds(report)
    top = report["pauses"][0]
    assert (top["thread"], top["role"]) == ("MainThread", "requester")
    assert any("# IMPORT" in reports.source(frame) for frame in top["stack"])
    # They ran on for 500 ms after the 100 that it took.
    assert all(50 < reports.thread(report, n)["waited_ms"] < 400 for n in ("first", "second"))


@pytest.mark.parametrize(("setting", "verdict"), [("1", "contended"), ("0", "gil_disabled")])
def test_what_the_user_has_decided_is_no_finding(box, setting, verdict):
    box.env["PYTHON_GIL"] = setting
    box.python(IMPORTING, "needy")
    report = box.report("trace.json", "--victim", "victim")
    assert report["verdict"] == verdict
    assert "gil_enabled" not in reports.kinds(report)
