"""Real DDP over gloo on loopback."""

import json
import shutil
import socket

import pytest
from support import reports
from support.sandbox import PROGRAMS

DDP = PROGRAMS / "ddp.py"
# In the "mixed" scenario: step number modulo 5, and who is late for what reason.
LATE = {1: (0, "gil"), 2: (1, "other"), 3: (1, "data"), 4: (0, "gc")}


def torchrun(box, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return box.python(*launcher, f"--master-port={port}", *arguments)


def assert_both_of_rank_0s_stalls_lead(report):
    """How long the collections take is up to the machine, so either may come first."""
    held = [holder for holder in report["holders"] if holder["cause"] != "gc"]
    collector = next(holder for holder in report["holders"] if holder["cause"] == "gc")
    assert (held[0]["rank"], reports.is_culprit(held[0]), collector["rank"]) == (0, True, 0)


def assert_stragglers_are_told_apart(report):
    found = {late["step"]: late for late in report["stragglers"]}
    staged = [step for step in range(15) if step % 5]
    assert [(found[step]["rank"], found[step]["cause"]) for step in staged] == [
        LATE[s % 5] for s in staged
    ]
    assert all(found[step]["late_ms"] > 30 for step in staged if step % 5 < 4)
    # Waiting in a collective is never GIL wait.
    assert sum(step["gil_wait_ms"] for step in report["steps"] if step["rank"] == 1) < 30
    assert_both_of_rank_0s_stalls_lead(report)


@pytest.fixture(scope="module")
def job(module_box):
    torchrun(module_box, DDP, "mixed")
    return module_box


def test_under_torchrun_each_rank_has_a_file_and_a_cause(job):
    assert sorted(path.name for path in (job / "out").iterdir()) == [
        "trace.rank0.json",
        "trace.rank1.json",
    ]
    report = job.report("out")
    assert_stragglers_are_told_apart(report)
    assert "straggler" in reports.kinds(report)
    assert job.report("out/trace.json") == report
    assert "since all wait for the last" in " ".join(
        job.gilmon("report", "out", "--all").out.split()
    )


@pytest.mark.parametrize("options", [["gil-only"], ["gil-only", "unmarked"]])
@pytest.mark.thorough
def test_under_spawn_and_without_torchs_profiler(box, options):
    box.python(DDP, "mixed", *options)
    assert_stragglers_are_told_apart(box.report("out"))


@pytest.mark.thorough
def test_a_rank_without_a_core(box):
    box.python(DDP, "starved", "gil-only")
    found = {
        late["step"]: (late["rank"], late["cause"]) for late in box.report("out")["stragglers"]
    }
    assert [found[step] for step in (2, 7, 12)] == [(1, "cpu")] * 3


@pytest.mark.parametrize("name", ["merged.json", "merged.pftrace"])
def test_one_timeline_gives_the_same_report(job, name):
    job.gilmon("merge", "out", "-o", name)
    assert job.report(name) == job.report("out")


def test_inputs_that_overlap_are_merged_once(job, box):
    box.gilmon("merge", job / "out", "-o", "merged.json")
    box.gilmon("merge", job / "out/trace.rank0.json", "merged.json", "-o", "again.json")
    assert box.report("again.json") == box.report("merged.json")


def test_another_hosts_clock_is_aligned(job, box):
    shutil.copytree(job / "out", box / "out")
    path, skew_ms = box / "out/trace.rank1.json", 3000
    trace = json.loads(path.read_text())
    trace["baseTimeNanoseconds"] += skew_ms * 10**6
    for event in trace["traceEvents"]:
        if event["name"] == "gilmon_process":
            event["args"]["facts"]["host"] = "elsewhere"
    path.write_text(json.dumps(trace))
    report = box.report("out")
    assert_stragglers_are_told_apart(report)
    assert report["clocks"][1]["shift_ms"] == pytest.approx(-skew_ms, abs=5)
    assert 0 < report["clocks"][1]["error_ms"] < 20
    assert "error left" in box.gilmon("merge", "out", "-o", "merged.json").err
    assert box.report("merged.json")["clocks"][1]["shift_ms"] == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("damage", ["missing", "broken"])
def test_a_missing_or_broken_rank_is_named_and_the_rest_reported(job, box, damage):
    shutil.copy(job / "out/trace.rank0.json", box.folder)
    (box / "config.json").write_text("{}")
    if damage == "broken":
        (box / "trace.rank1.json").write_bytes(bytes(100))
    report = box.report(".")
    assert "rank 1" in reports.message(report, "incomplete")
    assert_both_of_rank_0s_stalls_lead(report)


@pytest.mark.parametrize("options", [[], ["gil-only"], ["catch", "gil-only"]])
@pytest.mark.thorough(after=1)
def test_a_rank_that_leaves_and_exits(box, options):
    box.python(DDP, "leave", *options)
    text = reports.message(box.report("out"), "rank_stopped")
    assert text.startswith("Rank 1 stopped after step 4")
    assert "Rank 0 went on to step 5 and waited" in text
    assert "catch" in options or "ddp.py:" in text


@pytest.mark.parametrize("options", [[], ["gil-only"]])
@pytest.mark.thorough
def test_a_rank_that_leaves_through_ddps_join_stops_nobody(box, options):
    box.python(DDP, "leave", "join", *options)
    report = box.report("out")
    assert [sum(step["rank"] == rank for step in report["steps"]) for rank in (0, 1)] == [15, 5]
    assert "rank_stopped" not in reports.kinds(report)


@pytest.mark.thorough
def test_a_rank_that_leaves_while_the_others_hang_until_they_are_killed(box):
    box.start(DDP, "leave-and-hang")
    box.wait_for("left")
    box.kill_all()
    text = reports.message(box.report("out"), "rank_stopped")
    line = next(
        n for n, source in enumerate(DDP.read_text().splitlines(), 1) if "# WAITS" in source
    )
    assert text.startswith("Rank 1 stopped after step 4")
    assert f"waited in a collective at ddp.py:{line}" in text


@pytest.mark.thorough
def test_a_report_gathered_without_a_shared_disk(box):
    assert torchrun(box, DDP, "gather").json == box.report("host0", "host1")


@pytest.mark.thorough
def test_gathering_gives_up_on_a_rank_that_never_comes(box):
    assert "rank 1" in reports.message(
        torchrun(box, DDP, "gather", "absent", "gil-only").json, "incomplete"
    )


@pytest.mark.thorough
def test_ranks_spawned_by_an_unchanged_program(box):
    program = PROGRAMS / "ranks/spawning.py"
    box.gilmon("run", "--no-profiler", program)
    assert [(late["rank"], late["cause"]) for late in box.report()["stragglers"][1:]] == [
        (1, "other")
    ] * 5
