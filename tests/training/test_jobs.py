"""One rank stalls once, in jobs that are started in every way."""

import linecache
import time

import pytest
import torch.distributed as dist
from support import made_up, reports
from support.sandbox import PROGRAMS, TIMEOUT

import gilmon
from gilmon.record.incidents import Board, Incident, poll_seconds

JOBS = PROGRAMS / "jobs.py"


def torchrun(ranks=2):
    return "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks, JOBS


def place_of(marker):
    lines = linecache.getlines(str(JOBS))
    return f"jobs.py:{next(n for n, line in enumerate(lines, 1) if f'# {marker}' in line)}"


def assert_names_the_stall(report, rank=1, waiting="rank 0", marker="HOLDS"):
    stalls = [f["message"] for f in report["findings"] if "in step 20:" in f["message"]]
    assert len(stalls) == 1, report["findings"]
    assert stalls[0].startswith(f"Rank {rank} kept {waiting} waiting")
    assert place_of(marker) in stalls[0]


@pytest.mark.thorough(after=2)
@pytest.mark.parametrize("job", ["pipeline", "fsdp", "ddp"])
def test_gilmon_run_goes_around_torchrun(box, job):
    box.gilmon("run", *torchrun(), job)
    assert box.files() == ["trace.rank0.json", "trace.rank1.json"]
    assert_names_the_stall(box.report())
    window = box.gilmon("report", "trace.json", "--steps", "20:21", "--json").out
    assert "Rank 1 kept rank 0 waiting" in window.partition('"headline"')[2][:100]
    assert "waiting for another rank" in box.gilmon("report", "trace.json", "--all").out


def test_a_script_starts_its_own_ranks_and_its_other_subprocess_is_left_alone(box):
    box.write("import sys; print(sys.orig_argv[1:], 'gilmon' in sys.modules)", "other.py")
    assert box.gilmon("run", JOBS, "own_ranks").out == "['other.py', 'x'] False\n"
    assert box.report()["verdict"] == "contended"
    assert_names_the_stall(box.report())


def test_lightning_needs_no_launcher(box):
    box.gilmon("run", JOBS, "lightning")
    assert_names_the_stall(box.report())


@pytest.mark.thorough
def test_gilmon_run_goes_around_accelerate(box):
    options = "--multi_gpu", "--num_processes", 2, "--main_process_port", 29617
    box.gilmon("run", "accelerate", "launch", *options, JOBS, "accelerate")
    assert_names_the_stall(box.report())


def test_ranks_of_mpirun_are_told_apart_although_slurm_gives_them_one_number(box):
    box.env |= {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "2"}
    for rank in "01":
        box.env["OMPI_COMM_WORLD_RANK"] = rank
        box.gilmon("run", box.write("pass"))
    assert box.files() == ["trace.rank0.json", "trace.rank1.json"]


def test_a_launchers_local_rank_reaches_the_program(box):
    program = box.write("import sys; print(sys.argv[1:])")
    result = box.gilmon("--local_rank=3", "run", program, "x")
    assert result.out == "['--local_rank=3', 'x']\n"


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize(("shape", "waiting"), [("pairs", "rank 2"), ("grid", "ranks 0-2")])
def test_a_rank_is_late_for_those_that_its_delay_reached(box, shape, waiting):
    box.gilmon("run", "--no-profiler", *torchrun(4), "groups", shape)
    assert_names_the_stall(box.report(), 3, waiting)


@pytest.mark.thorough(after=2)
@pytest.mark.parametrize(
    ("how", "marker"), [("spin", "SPINS"), ("gil", "HOLDS"), ("sleep", "SLEEPS")]
)
def test_all_ranks_dump_one_slow_step(box, how, marker):
    box.gilmon("run", "--monitor", "--slow-step", 20, *torchrun(), "ddp", how)
    newest = sorted(path.name for path in (box / "gilmon-dumps").iterdir())[-2:]
    assert newest[0].replace("rank0", "rank1") == newest[1]
    report = box.report("gilmon-dumps")
    assert_names_the_stall(report, marker=marker)
    assert report["headline"].startswith("Rank 1 kept rank 0 waiting")
    assert (report["verdict"] == "contended") == (how == "gil")


def by_hand(box, how, *options):
    command = "-m", "gilmon", "run", "--monitor", *options, JOBS, "by_hand"
    return [box.start(*command, rank, how) for rank in (0, 1)]


def test_a_rank_that_never_gets_the_gil_is_in_the_incident(box):
    by_hand(box, "stuck", "--slow-step=100")
    deadline = time.monotonic() + TIMEOUT
    while not list(box.folder.glob("gilmon-dumps/stall-*.rank0.json.gz")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    report = box.report("gilmon-dumps")
    assert {thread["rank"] for thread in report["threads"]} == {0, 1}
    assert any(place_of("STUCK") in finding["message"] for finding in report["findings"])


def test_a_dead_store_costs_no_other_ranks_dump(box):
    box.finish(by_hand(box, "alone")[1])
    assert "# HOLDS" in reports.source(box.report("gilmon-dumps")["holders"][0]["stack"][0])


def test_a_thousand_ranks_make_one_incident_and_little_load():
    store, calls = dist.HashStore(), []

    class Counted:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(store, name)

    boards = [Board(since=0) for _ in range(1024)]
    for board in boards:
        assert board.read(Counted()) == []
    for rank, board in enumerate(boards):
        board.post(Counted(), Incident(1, 2, 0.5, f"rank {rank}", "stamp"))
    assert {tuple(found.what for found in b.read(Counted())) for b in boards} == {("rank 0",)}
    calls.clear()
    for board in boards:
        board.read(Counted())
    assert calls == ["check"] * 1024
    assert len(calls) / poll_seconds(1024) < 700
    # A restarted job finds that entry in the store.
    assert Board(since=3).read(store) == []


def test_a_worse_stall_is_not_hidden_by_a_milder_one(box):
    box.python(PROGRAMS / "live/worse_stall.py")
    assert box.report("gilmon-dumps")["holders"][0]["max_hold_ms"] > 900
    assert len(list((box / "gilmon-dumps").iterdir())) == 2


@pytest.mark.per_version
@pytest.mark.lengthy
def test_a_compiled_optimizer_marks_steps_and_keeps_its_graphs(box):
    assert box.gilmon("run", JOBS, "compiled").out == box.python(JOBS, "compiled").out
    assert len(box.report()["steps"]) == 12


def test_a_trace_ends_at_the_spools_limit_and_keeps_what_it_has(box):
    box.env["GILMON_MAX_SPOOL_MIB"] = "1"
    result = box.run(
        "import gilmon, os\nwith gilmon.trace():\n    for _ in range(600_000): os.access('.', 0)"
    )
    assert "limit of 1 MiB" in result.notices[0]
    report = box.report()
    assert 1000 < reports.thread(report, "MainThread")["acquisitions"] < 600_000
    assert any("limit of 1 MiB" in finding["message"] for finding in report["findings"])


def test_dumps_that_ranks_have_named_apart_are_one_incident(tmp_path):
    for stamp, rank in (("100-000", 0), ("100-000", 1), ("110-900", 0), ("111-100", 1)):
        process = made_up.stalled_loop(rank=rank, world_size=2, recording=f"{stamp}{rank}")
        made_up.write(tmp_path / f"stall-20270102-120{stamp}.rank{rank}.json", process)
    report = gilmon.load(tmp_path).to_dict()
    assert {thread["rank"] for thread in report["threads"]} == {0, 1}
    assert "1 other incident" in reports.message(report, "skipped_file")
