"""A later run never costs an earlier one what cannot be made again."""

import json
import os
import socket
import stat
import time

import pytest
from support import reports
from support.sandbox import PROGRAMS

from gilmon.paths import Rivalry, drafting, put_in_place

FAULTS = PROGRAMS / "faults.py"
CALM = "import gilmon, sys\nwith gilmon.trace(*sys.argv[1:]): pass"


def has_the_stall(report):
    return any(map(reports.is_culprit, report["holders"]))


@pytest.mark.parametrize(
    ("ending", "suffix"),
    [
        *(
            (ending, ".json")
            for ending in ("kill", "status", "pre-empted", "kill with a fork", "error with a fork")
        ),
        ("error", ".json.gz"),
        ("error", ".pftrace"),
    ],
)
def test_a_run_that_ended_badly_is_kept_beside_the_next(box, ending, suffix):
    box.python(FAULTS, "attempt", ending, f"trace{suffix}", status=None)
    earlier = f"trace.earlier1{suffix}"
    assert earlier in box.run(CALM, f"trace{suffix}").notices[0]
    assert has_the_stall(box.report(earlier))
    for path in (f"trace{suffix}", "."):
        report = box.report(path)
        assert not has_the_stall(report)
        assert earlier in reports.message(report, "skipped_file")


@pytest.mark.parametrize("ending", ["return", "ctrl-c"])
def test_any_other_is_replaced(box, ending):
    box.python(FAULTS, "attempt", ending, status=None)
    assert box.run(CALM).err == ""
    assert box.files() == ["trace.json"]


def test_each_attempt_of_a_job_that_keeps_failing_has_its_number(box):
    box.python(FAULTS, "attempt", "kill", status=None)
    for source in ("1 / 0", "raise SystemExit(2)", "pass"):
        box.gilmon("run", box.write(source), status=None)
    assert [name.partition(".spool")[0] for name in box.files()] == [
        *(f"trace.earlier{number}.json" for number in (1, 2, 3)),
        "trace.json",
    ]
    assert has_the_stall(box.report("trace.earlier1.json"))


def test_the_ranks_of_each_attempt_stay_together(box):
    for endings in (("error", "return"), ("kill", "kill"), ("return", "return")):
        for rank, ending in enumerate(endings):
            box.env |= {"RANK": str(rank), "WORLD_SIZE": "2"}
            box.python(FAULTS, "attempt", ending, status=None)
    assert [name.partition("-")[0] for name in box.files()] == [
        "trace.earlier1.rank0.json",
        "trace.earlier1.rank1.json",
        "trace.earlier2.rank0.json.spool",
        "trace.earlier2.rank1.json.spool",
        "trace.rank0.json",
        "trace.rank1.json",
    ]


def test_monitors_of_a_program_that_restarts_by_exec_do_not_pile_up(box):
    box.python(FAULTS, "restarts_by_exec", 5)
    assert len(list((box / "gilmon-dumps").iterdir())) == 2


def test_torchruns_failed_attempt_stays_one_job(box):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--max-restarts=1", "--monitor-interval=0.1"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    box.python("-m", "torch.distributed.run", *options, *address, FAULTS, "elastic")
    failed, last = box.report("out/trace.earlier1.json"), box.report("out")
    assert [[p["rank"] for p in job["processes"]] for job in (failed, last)] == [[0, 1]] * 2
    assert (has_the_stall(failed), has_the_stall(last)) == (True, False)


@pytest.mark.parametrize(
    ("change", "silent_seconds", "is_set_aside"),
    [
        ({"pid": os.getpid()}, 0, True),  # A restarted container's processes have the same pids.
        ({"host": "another"}, 0, False),
        ({"host": "another"}, 600, True),
        ({"pid_namespace": "another"}, 0, False),
    ],
)
def test_a_recording_from_another_container(box, change, silent_seconds, is_set_aside):
    box.python(FAULTS, "attempt", "kill", status=None)
    (folder,) = box.folder.glob("*.spool-*")
    manifest = json.loads((folder / "manifest").read_text())
    (folder / "manifest").write_text(json.dumps(manifest | change))
    os.utime(folder / "main.gil", (time.time() - silent_seconds,) * 2)
    box.run(CALM)
    earlier = "trace.earlier1.json" if is_set_aside else folder.name
    assert earlier in reports.message(box.report(), "skipped_file")
    assert has_the_stall(box.report(earlier))


def test_killed_monitors_do_not_pile_up_and_the_longest_stays(box):
    box.python(FAULTS, "killed_monitor", 1.5, status=None)
    (longest,) = (box / "gilmon-dumps").iterdir()
    box.env |= {"RANK": "1", "WORLD_SIZE": "2"}
    box.python(FAULTS, "killed_monitor", 0, status=None)
    (other_ranks,) = set((box / "gilmon-dumps").iterdir()) - {longest}
    del box.env["RANK"]
    for _ in range(6):
        box.python(FAULTS, "killed_monitor", 0, status=None)
    left = set((box / "gilmon-dumps").iterdir())
    assert len(left) == 5
    assert {longest, other_ranks} <= left


@pytest.mark.parametrize("ending", ["return", "error"])
def test_a_private_trace_stays_private(box, ending):
    box.python(FAULTS, "attempt", ending, status=None)
    box.gilmon("report", "trace.json", "--html", "page.html")
    for name in ("trace.json", "page.html"):
        (box / name).chmod(0o600)
    box.python(FAULTS, "attempt", "kill", status=None)
    box.run(CALM)
    box.gilmon("report", "trace.json", "--html", "page.html")
    assert {stat.S_IMODE((box / name).stat().st_mode) & 0o077 for name in box.files()} == {0}


@pytest.mark.parametrize(("age_seconds", "written"), [(0, "other.json"), (600, "trace.json")])
def test_a_claim_on_the_path_is_never_waited_for(tmp_path, age_seconds, written):
    claim = tmp_path / ".trace.json.claim"
    claim.touch()
    os.utime(claim, (time.time() - age_seconds,) * 2)
    with drafting(tmp_path / "trace.json") as draft:
        draft.write_text("{}")
        rivalry = Rivalry(time.time_ns(), tmp_path / "other.json")
        assert put_in_place(draft, tmp_path / "trace.json", rivalry).name == written


def start_job(box, *launcher):
    program = box.write(
        "import os, time\nopen('up', 'w')\nwhile os.path.exists('up'): time.sleep(0.01)"
    )
    job = box.start("-m", "gilmon", "run", *launcher, program)
    box.wait_for("up")
    return job


def test_attaching_leaves_the_jobs_path_to_the_job(box):
    job = start_job(box)
    said = box.gilmon("attach", job.pid, "--seconds", 0.2).err
    (box / "up").unlink()
    box.finish(job)
    assert box.files() == [f"trace.attached{job.pid}.json", "trace.json"]
    assert f"gilmon report trace.attached{job.pid}.json" in said
    assert [box.report(name)["sampled"] for name in box.files()] == [True, False]


def test_no_attach_replaces_another(box):
    job = start_job(box, "--armed")
    command = "-m", "gilmon", "attach", job.pid, "--seconds", 0.5
    for visitor in [box.start(*command) for _ in range(2)]:
        box.finish(visitor)
    box.python(*command)
    traces = [name for name in box.files() if name != "up"]
    assert len({(box / name).read_bytes() for name in traces}) == 3
    assert max(traces, key=lambda name: (box / name).stat().st_mtime_ns) == "trace.json"


@pytest.mark.parametrize("launcher", [[], ["--armed"]])
@pytest.mark.sanitized
def test_an_attach_that_cannot_write_leaves_its_recording(box, launcher):
    job = start_job(box, *launcher)
    visitor = box.start("-m", "gilmon", "attach", job.pid, "-o", "look.json")
    assert "recording" in visitor.stderr.readline()
    (box / "look.json/in the way").mkdir(parents=True)
    time.sleep(0.2)
    visitor.terminate()
    said = box.finish(visitor, 2).err
    (folder,) = box.folder.glob("look.json.spool-*")
    assert str(folder) in said
    report = box.report(folder)
    assert (report["sampled"], report["processes"][0]["pid"]) == (not launcher, job.pid)
