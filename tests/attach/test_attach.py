"""What `gilmon attach` sees, from outside and in an armed process."""

import json
import re
import signal
import time

import pytest
from support import reports
from support.attaching import (
    BOTH_WAYS,
    TARGET,
    attach,
    look,
    needs_ptrace,
    needs_root,
    record_to_the_end,
    target,
    works,
)
from support.sandbox import PYTHON

both_ways = pytest.mark.parametrize("how", BOTH_WAYS)


@pytest.mark.per_version
@both_ways
def test_the_blame_goes_to_the_hold_that_kept_someone_waiting(box, how):
    report, result = record_to_the_end(box, "decoy", *how)
    top = report["holders"][0]
    assert reports.share(report) >= 0.9
    assert (top["thread"], top["cause"], top["syscall"]) == ("worker", "blocked", "clock_nanosleep")
    assert "usleep" in reports.native_names(top)
    assert [frame["function"] for frame in top["stack"][:2]] == ["culprit", "work"]
    assert reports.thread(report, "victim")["waited_ms"] == pytest.approx(result.json, rel=0.2)
    assert "time.sleep(0.001)" in reports.source(report["wait_sites"][0]["stack"][0])
    assert report["sampled"] == (not how) == ("sampled" in reports.kinds(report))
    assert box.files() == ["go", "ready", "trace.json"]


@needs_ptrace
def test_idle_threads_hide_no_waiter(box):
    report, result = record_to_the_end(box, "crowd")
    assert reports.share(report) >= 0.9
    assert reports.thread(report, "victim")["waited_ms"] == pytest.approx(result.json, rel=0.2)


@needs_ptrace
def test_a_waiter_that_has_never_run_is_found(box):
    report, _ = record_to_the_end(box, "cold_waiter")
    assert reports.share(report) >= 0.9
    assert reports.thread(report, "sleeper")["waited_ms"] > 300


@pytest.mark.thorough(after=2)
@pytest.mark.per_version
@needs_ptrace
@pytest.mark.parametrize(
    ("scenario", "cause", "finding"),
    [("native", "native", "long_hold"), ("python", "python", "convoy"), ("collector", "gc", "gc")],
)
def test_causes_are_told_apart_from_outside(box, scenario, cause, finding):
    record_to_the_end(box, scenario)
    report = box.report("trace.json", "--victim", "victim")
    top = report["holders"][0]
    assert (top["cause"], top["thread"]) == (cause, "worker")
    assert top["generation"] == 2 if cause == "gc" else reports.is_culprit(top)
    assert finding in reports.kinds(report)


@needs_ptrace
def test_work_without_the_gil_is_not_blamed(box):
    report, _ = record_to_the_end(box, "innocent")
    assert reports.thread(report, "victim")["max_wait_ms"] < 100
    assert "long_hold" not in reports.kinds(report)


@pytest.mark.per_version
@needs_ptrace
def test_a_wait_does_not_outlive_its_thread(box):
    report, _ = record_to_the_end(box, "fleeting_waiter")
    assert max(thread["max_wait_ms"] for thread in report["threads"]) < 100


@needs_ptrace
@both_ways
def test_a_stopped_process_is_not_blamed(box, how):
    program = target(box, "steady", *how)
    program.send_signal(signal.SIGSTOP)
    report = look(box, program.pid)
    assert report["verdict"] == "not_contended"
    assert "was stopped" in reports.message(report, "incomplete")
    assert not {"hang", "standstill"} & {*reports.kinds(report)}


@pytest.mark.per_version
@needs_ptrace
def test_threads_have_their_names_and_those_stay_text(box):
    pid = target(box, "names").pid
    names = {thread["name"] for thread in look(box, pid)["threads"]} - {"MainThread"}
    assert names == {"plain", "with a dict", "after", "roomy", "\x1b[2J[bold]名前🧵"}
    shown = box.gilmon("top", pid, "--once").out
    assert "\x1b" not in shown
    assert "[bold]名前🧵" in shown


@pytest.mark.per_version
@pytest.mark.parametrize("how", [*BOTH_WAYS, ("monitor",)])
def test_a_gil_that_was_stuck_before_we_came(box, how):
    pid = target(box, "stuck", *how).pid
    said = box.gilmon("attach", pid, "--seconds", 1).err
    report = box.report()
    for text in (said, reports.message(report, "hang")):
        assert "Hang: one hold of the GIL has kept a thread waiting" in text
        assert "holds the GIL, blocked in clock_nanosleep" in text
        assert f"Waiting for it: MainThread (thread {pid})" in text
        assert "    sleep [libc" in text
        assert "    hold (" in text
    assert (report["sampled"], report["verdict"]) == (not how, "contended")
    assert reports.share(report) >= 0.9
    assert reports.thread(report, "MainThread")["waited_ms"] > 800


@pytest.mark.per_version
@both_ways
def test_a_deadlock_that_began_before_we_came(box, how):
    text = reports.message(look(box, target(box, "deadlock", *how).pid), "hang")
    assert "Deadlock: saver" in text
    assert "is blocked on a lock that loader" in text


@both_ways
def test_a_process_that_stands_still_is_shown_and_not_called_hung(box, how):
    report = look(box, target(box, "asleep", *how).pid)
    text = reports.message(report, "standstill")
    assert re.match(r"MainThread has stood still for .* at target.py:\d+\. ", report["headline"])
    assert "blocked in read" in text
    assert "    asleep (" in text
    assert "And 26 more, at the same places." in text
    assert "hang" not in reports.kinds(report)


@needs_ptrace
def test_a_contended_worker_is_not_passed_over(box):
    program = target(box, "family", "fork")
    recorder = attach(box, program.pid)
    (box / "go").touch()
    box.finish(recorder)
    assert "victim in target.py (process" in box.report()["headline"]
    assert reports.share(box.report("trace.json", "--workers")) >= 0.9


@both_ways
@pytest.mark.parametrize("scenario", ["execs", "execs_python"])
def test_an_exec_leaves_what_was_seen(box, how, scenario):
    program = target(box, scenario, *how)
    recorder = attach(box, program.pid)
    (box / "go").touch()
    box.finish(recorder)
    report = box.report()
    assert program.poll() is None
    assert reports.share(report) >= 0.9
    assert "ran another program" in reports.message(report, "incomplete")


@both_ways
def test_a_kill_leaves_what_was_seen(box, how):
    program = target(box, "steady", *how)
    recorder = attach(box, program.pid)
    time.sleep(1)
    program.kill()
    box.finish(recorder)
    assert reports.share(box.report()) >= 0.9


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_recording_and_not_the_program(box, number):
    program = target(box, "steady", "arm")
    recorder = attach(box, program.pid, "-o", "out/t.json.gz")
    time.sleep(0.7)
    recorder.send_signal(number)
    box.finish(recorder)
    report = box.report("out")
    assert reports.share(report) >= 0.9
    assert "incomplete" not in reports.kinds(report)
    (box / "stop").touch()
    assert box.finish(program).err == ""


@needs_ptrace
def test_a_sampled_trace_is_an_ordinary_one(box):
    pid = target(box, "steady").pid
    box.gilmon("attach", pid, "--seconds", 1, "-o", "a.json")
    box.gilmon("attach", pid, "--seconds", 1, "-o", "b.pftrace")
    box.gilmon("merge", "a.json", "-o", "again.pftrace")
    for name in ("b.pftrace", "again.pftrace"):
        assert box.report(name)["sampled"]
    changes = json.loads(box.gilmon("diff", "a.json", "b.pftrace", "--json").out)["holders"]
    assert reports.gil_slices(box.events("a.json"), "GIL wait")
    assert "sampled" in box.gilmon("diff", "a.json", "b.pftrace").out
    assert any(c["before"] and c["after"] and reports.is_culprit(c["after"]) for c in changes)


@needs_ptrace
def test_a_source_file_that_was_edited_since_the_start_is_not_quoted(box):
    script = box.write(TARGET.read_text())
    program = box.start(script, "steady")
    box.wait_for("ready")
    assert "# CULPRIT" in box.gilmon("top", program.pid, "--once").out
    script.write_text("# INNOCENT\n" * 1000)
    assert "INNOCENT" not in box.gilmon("top", program.pid, "--once").out


@needs_ptrace
@pytest.mark.skipif(not works("strace", "-o", "/dev/null", "true"), reason="needs strace")
def test_from_outside_it_only_reads(box):
    pid = target(box, "steady").pid
    watched = "ptrace,process_vm_writev,kill,tgkill,tkill,pidfd_send_signal,openat"
    strace = ("strace", "-f", "-qq", "-o", "calls", "-e", f"trace={watched}", PYTHON)
    box.finish(box.start("-m", "gilmon", "attach", pid, "--seconds", 0.5, command=strace))
    calls = (box / "calls").read_text().splitlines()
    on_target = [call for call in calls if f"/proc/{pid}/" in call or f"({pid}," in call]
    assert any(f"/proc/{pid}/mem" in call for call in on_target)
    assert [call for call in on_target if "openat(" not in call or "O_RDONLY" not in call] == []
    assert [call for call in calls if "ptrace(" in call or "process_vm_writev(" in call] == []


@pytest.mark.per_version
@needs_ptrace
def test_memory_that_makes_no_sense_is_survived(box):
    report = look(box, target(box, "corrupt").pid)
    assert reports.share(report) >= 0.7


@needs_root
@both_ways
@pytest.mark.skipif(not works("unshare", "-fpm", "true"), reason="needs namespaces")
def test_a_process_in_a_container(box, how):
    outer = box.start(TARGET, "steady", *how, command=("unshare", "-fp", "--mount-proc", PYTHON))
    box.wait_for("ready")
    report = look(box, outer.pid)
    assert (report["sampled"], report["holders"][0]["thread"]) == (not how, "worker")
    assert reports.share(report) >= 0.9
    assert reports.thread(report, "MainThread")["waited_ms"] > 400


@needs_ptrace
def test_without_the_count_of_waiters_they_are_still_found(box):
    """As for a process that has another libc."""
    pid = target(box, "steady").pid
    box.python(
        "-c",
        "import re, gilmon.cli, gilmon.attach.outside as o; o._LIBC = re.compile('none');"
        f"gilmon.cli.main(['attach', '{pid}', '--seconds', '1'])",
    )
    report = box.report()
    assert reports.share(report) >= 0.9
    assert reports.thread(report, "MainThread")["waited_ms"] > 600


@needs_ptrace
def test_nothing_is_made_up_for_time_in_which_we_were_stopped(box):
    recorder = attach(box, target(box, "steady").pid)
    for number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGINT):
        time.sleep(1)
        recorder.send_signal(number)
    box.finish(recorder)
    report = box.report()
    assert reports.thread(report, "MainThread")["max_wait_ms"] < 450
    assert "could not keep up" in reports.message(report, "incomplete")


@pytest.mark.per_version
@needs_ptrace
def test_the_doctor_checks_both_ways(box):
    lines = [line.split(":")[0].strip() for line in box.gilmon("doctor").out.splitlines()]
    assert lines[-2:] == ["ok  attach, from outside", "ok  attach, armed"]
