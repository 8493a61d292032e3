"""The rest of gilmon, with the GIL off."""

import importlib.util
import json
import signal

import pytest
from support import attaching, reports
from support.free_threading import FOLDER, MARKS, caused_ms, writes_traces
from support.sandbox import ROOT

pytestmark = MARKS
STOPPING = FOLDER / "stopping.py"
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def is_the_laggard(pause):
    return pause["role"] == "laggard" and reports.is_culprit(pause)


def test_everything_at_once_leaves_the_gil_off(box):
    assert box.python(FOLDER / "everything_at_once.py", "calls").json is False
    report = box.report()
    assert report["verdict"] == "gil_disabled"
    assert "no exact calls" in reports.message(report, "degraded")
    assert len(report["steps"]) == 1


def test_a_self_test_that_fails_is_a_finding_and_acquits_nothing(box):
    box.python(STOPPING, "untestable")
    report = box.report()
    assert "did not see a stop of the world" in reports.message(report, "degraded")
    assert "pauses were not recorded" in report["headline"]
    assert len(report["steps"]) == 1
    # The trainer's own collection is timed without those hooks.
    assert {(pause["cause"], pause["caused_wait_ms"]) for pause in report["pauses"]} <= {("gc", 0)}


def test_hang_after_names_the_laggard(box):
    result = box.python(STOPPING, "hanging")
    assert result.err.count("Hang") == 1
    for text in (result.err, reports.message(box.report(), "hang")):
        assert "one stop of the world has kept a thread waiting" in text
        assert text.index("worker") < text.index("keeps the world from stopping")
        assert "usleep" in text
        assert "holds the GIL" not in text


def test_a_stop_that_never_ends_is_in_the_recording_of_a_killed_run(box):
    program = box.start(STOPPING, "killed")
    assert "Hang" in program.stderr.readline()
    attaching.eventually(lambda: "hang" in reports.kinds(box.report()))
    program.send_signal(signal.SIGKILL)
    program.wait()
    report = box.report()
    assert is_the_laggard(report["pauses"][0])
    assert report["pauses"][0]["max_ms"] >= 250


@writes_traces
def test_the_monitor_counts_and_dumps_a_long_pause(box):
    result = box.python(STOPPING, "monitored")
    assert result.json["waits"] >= 1
    assert result.json["max_wait_ms"] > 100
    (dump,) = (box / "gilmon-dumps").glob("stall-*")
    assert is_the_laggard(box.report(dump)["pauses"][0])
    assert "was paused" in result.notices[0]


@writes_traces
def test_an_armed_process_shows_a_stop_that_began_before_the_visit(box):
    program = box.start(STOPPING, "stuck")
    box.wait_for("ready")
    report = attaching.look(box, program.pid)
    assert is_the_laggard(report["pauses"][0])
    assert "keeps the world from stopping" in reports.message(report, "hang")
    screen = box.gilmon("top", program.pid, "--once").out
    assert "CPU" in screen
    assert "worker at lagging.py" in screen


@writes_traces
def test_fail_over_html_perfetto_and_diff(box):
    box.python(FOLDER / "pausing.py", "long_call")
    (box / "trace.json").rename(box / "calm.json")
    box.gilmon("report", "calm.json", "--victim", "victim", "--fail-over", 10)
    box.python(FOLDER / "pausing.py", "long_call_and_collection")
    options = "--victim", "victim", "--fail-over", 10, "--html", "page.html"
    result = box.gilmon("report", "trace.json", *options, status=1)
    assert "to pauses" in result.notices[0]
    page = (box / "page.html").read_text()
    assert "laggard" in page
    assert "GIL wait" not in page + result.out

    names = {event["name"] for event in box.events() if event.get("cat", "").startswith("gil_paus")}
    assert any(name.startswith("Paused by worker (laggard): pausing.py") for name in names)
    assert any(name.startswith("Laggard: pausing.py") for name in names)
    box.gilmon("merge", "trace.json", "-o", "trace.pftrace")
    same = [box.report(name, "--victim", "victim") for name in ("trace.json", "trace.pftrace")]
    assert same[0]["pauses"] == same[1]["pauses"]

    changes = box.gilmon("diff", "calm.json", "trace.json", "--victim", "victim", "--json")
    assert json.loads(changes.out)["holders"][0]["after"]["role"] == "laggard"


@writes_traces
def test_the_example_and_its_fix(box):
    reports_of = []
    for options in ([], ["--fixed"]):
        box.python(ROOT / "examples/free_threaded.py", *options)
        reports_of.append(box.report())
    before, after = (caused_ms(report, lambda p: p["role"] == "laggard") for report in reports_of)
    lines = map(reports.source, reports_of[0]["pauses"][0]["stack"])
    assert "json.dumps(history)" in "".join(lines)
    assert after < before / 4


@writes_traces
def test_doctor(box):
    assert "ok  GIL capture: the GIL is disabled" in box.gilmon("doctor").out


@needs_torch
@writes_traces
def test_a_torch_loop(box):
    assert box.python(FOLDER / "training.py", "alone").json is False
    report = box.report()
    assert is_the_laggard(report["pauses"][0])
    assert [step["gil_wait_ms"] > 100 for step in report["steps"]] == [False, True] * 4
    region = next(op for op in report["ops"] if op["name"] == "unlucky")
    assert region["gil_wait_ms"] > 0.85 * caused_ms(report, is_the_laggard)


@needs_torch
@writes_traces
def test_a_pause_in_a_worker_reaches_the_trainer(box):
    box.python(FOLDER / "training.py", "worker")
    top = box.report()["pauses"][0]
    assert is_the_laggard(top)
    assert top["worker"] == "DataLoader worker 0"
    assert top["indirect_wait_ms"] > 300


@needs_torch
@writes_traces
def test_the_rank_that_was_paused_comes_last(box):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    box.python(*launcher, "--nproc-per-node", 2, FOLDER / "training.py", "ranks")
    report = box.report("trace.rank0.json", "trace.rank1.json")
    assert (report["pauses"][0]["rank"], report["verdict"]) == (1, "gil_disabled")
    late = [(s["step"], s["rank"], s["cause"]) for s in report["stragglers"] if s["step"] % 2]
    assert late == [(step, 1, "pause") for step in (1, 3, 5, 7)]
