"""No recording is lost without a word."""

import importlib.util
import signal

import pytest
from support import reports
from support.sandbox import PROGRAMS

AWKWARD = PROGRAMS / "awkward.py"


def two_jobs(box, first, second):
    jobs = [box.start(AWKWARD, "job", *turns.split()) for turns in (first, second)]
    return [box.finish(job) for job in jobs]


def test_two_jobs_on_one_path_each_keep_their_trace(box):
    first, second = two_jobs(box, "start +a b stop +c d", "a start +b c stop +d")
    pid = second.json[0]
    assert first.json == [first.json[0]] * 3 + ["trace.json"]
    assert second.json == [pid] * 3 + [f"trace.pid{pid}.json"]
    assert f"trace.pid{pid}.json" in second.notices[0]


def test_a_report_is_never_that_of_the_job_that_came_next(box):
    first, second = two_jobs(box, "start stop +a b", "a start stop +b")
    assert first.json == [first.json[0], first.json[0], None, "trace.json"]
    assert second.json == [second.json[0]] * 3 + ["trace.json"]


def test_nor_that_of_a_job_that_still_runs(box):
    second = box.start(AWKWARD, "job", "start", "+a", "b", "stop")
    first = box.python(AWKWARD, "job", "a", "start", "stop").json
    (box / "b").touch()
    assert first == [first[0]] * 3 + ["trace.json"]
    assert box.finish(second).json[-1] != "trace.json"


def test_a_job_killed_beside_another_is_not_cleared_away(box):
    survivor = box.start(AWKWARD, "job", "start", "+a", "killed", "stop")
    box.wait_for("a")
    box.run("import gilmon, os, time\nwith gilmon.trace(): time.sleep(0.1), os._exit(0)")
    (box / "killed").touch()
    notice = box.finish(survivor).notices[0]
    assert str(box / "trace.earlier1.json") in notice
    assert "terminated" in reports.message(box.report("trace.earlier1.json"), "incomplete")


def test_the_programs_own_trace_to_the_path_of_gilmon_run(box):
    result = box.gilmon(
        "run", box.write("import gilmon, os\nwith gilmon.trace(): print(os.getpid())")
    )
    assert box.files() == ["trace.json", f"trace.pid{result.json}.json"]
    assert f"gilmon report trace.pid{result.json}.json" in result.notices[-1]


@pytest.mark.parametrize("leaving", ["exit", "_exit"])
@pytest.mark.parametrize("ending", ["return", "kill"])
def test_a_daemon_carries_the_recording_on(box, leaving, ending):
    box.gilmon("run", AWKWARD, "daemon", leaving, ending)  # Waits for all that share its output.
    report = box.report()
    assert reports.is_culprit(report["holders"][0])
    assert report["holders"][0]["holds"] == 3
    if ending == "return":
        assert box.files() == ["trace.json"]
    else:
        assert "was terminated before" in reports.message(report, "incomplete")


@pytest.mark.per_version
def test_a_daemon_gets_the_report_at_the_end_of_the_block(box):
    assert box.python(AWKWARD, "daemon_in_a_block", "exit").json == "contended"
    assert box.files() == ["trace.json"]


def test_a_fork_that_outlives_the_block_is_mentioned(box):
    assert "outlived" in box.python(AWKWARD, "daemon_in_a_block", "return").notices[0]
    assert "outlived" in reports.message(box.report(), "unrecorded_workers")


@pytest.mark.per_version
def test_a_cell_that_is_run_twice(box):
    result = box.python(PROGRAMS / "nothing_lost/cell_run_twice.py")
    assert result.out.split() == ["false", "true"]
    assert "never stopped" in result.notices[0]


def test_a_cell_whose_output_keeps_the_first_trace_alive(box):
    result = box.python(PROGRAMS / "nothing_lost/cell_keeps_its_trace.py")
    assert "`stop()`" in result.json[0]


@pytest.mark.parametrize("how", ["raise_signal", "kill"])
@pytest.mark.per_version
def test_a_program_that_tidies_up_and_then_dies_of_sigterm(box, how):
    result = box.gilmon("run", AWKWARD, "sends_itself_sigterm", how, status=-signal.SIGTERM)
    assert (result.out, box.files()) == ("", ["trace.json"])
    assert box.report()["verdict"] == "contended"


@pytest.mark.skipif(not importlib.util.find_spec("uvicorn"), reason="uvicorn is not installed")
def test_a_server_stopped_by_sigterm(box):
    server = box.start("-m", "gilmon", "run", AWKWARD, "server")
    box.wait_for("serving")
    server.terminate()
    box.finish(server, -signal.SIGTERM)
    assert box.files() == ["serving", "trace.json"]
    assert "incomplete" not in reports.kinds(box.report())


def test_one_that_never_handles_sigterm_dies_at_once_and_is_called_terminated(box):
    program = box.start(AWKWARD, "job", "start", "+started", "never")
    box.wait_for("started")
    assert "still runs" in reports.message(box.report(), "incomplete")
    program.terminate()
    box.finish(program, -signal.SIGTERM)
    text = reports.message(box.report(), "incomplete")
    assert "was terminated" in text
    assert "still runs" not in text


def test_where_the_writer_cannot_start_the_recording_stays(box):
    result = box.python(PROGRAMS / "nothing_lost/no_writer.py")
    (folder,) = box.folder.glob("trace.json.spool-*")
    assert str(folder) in result.notices[0]
    assert result.json == "contended"


def test_a_fork_that_runs_another_program_is_no_daemon(box):
    program = PROGRAMS / "nothing_lost/fork_and_exec.py"
    assert len(box.gilmon("run", program).notices) == 1
    assert box.files() == ["trace.json"]
