"""Time and memory at ten times the size: events, ranks, and the profiler's budget."""

import copy
import os
import resource
import threading
import time
from pathlib import Path

import gilmon
from benchmarks import workloads
from benchmarks.harness import Rows, apart, python, spread


def _peak_mib(whose: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(whose).ru_maxrss / 1024


def record_events(millions: int, threads: int) -> list[float]:
    with gilmon.trace(f"events-{millions}-{threads}.json") as t:
        for _ in range(round(millions * 1e6 / 800_000)):
            workloads.writes(threads)
        recording, began = _peak_mib(), time.perf_counter()
    seconds, dropped = time.perf_counter() - began, t.report().to_dict()["dropped_events"]
    writer = _peak_mib(resource.RUSAGE_CHILDREN)
    return [recording, seconds, writer, t.path.stat().st_size / 1e6, dropped]


def leave_busy_block(seconds: int) -> list[float]:
    """Four threads make small reads. Returns the memory that the program gained from before the
    trace until after it, the time to leave the block, the writer's peak and the file's size."""
    zeros, done, before = os.open("/dev/zero", os.O_RDONLY), threading.Event(), _peak_mib()

    def read() -> None:
        while not done.is_set():
            os.read(zeros, 65536)
            sum(range(100))

    with gilmon.trace("busy.json", profiler=None) as t:
        for _ in range(4):
            threading.Thread(target=read).start()
        time.sleep(seconds)
        done.set()
        began = time.perf_counter()
    leaving, writer = time.perf_counter() - began, _peak_mib(resource.RUSAGE_CHILDREN)
    return [_peak_mib() - before, leaving, writer, t.path.stat().st_size / 1e6]


def stop_with_children(count: int) -> list[float]:
    with gilmon.trace("children.json"):
        for _ in range(count):
            workloads.forks()
        began = time.perf_counter()
    return [time.perf_counter() - began]


def tiny_ops(in_a_step: int) -> list[float]:
    """Three million of them. Returns the memory added, the longest op or `step()`, and the time
    that `stop()` takes."""
    import torch

    x, before, longest = torch.ones(8), _peak_mib(), 0.0
    with gilmon.trace() as t:
        for count in range(1, 3 * 10**6):
            began = time.perf_counter()
            x.add_(1)
            if in_a_step and count % in_a_step == 0:
                t.step()
            longest = max(longest, time.perf_counter() - began)
    return [_peak_mib() - before, longest, time.perf_counter() - began]


def simulate_ranks(counts: list[int]) -> list[int]:
    """Records one real rank of 200 steps, and writes it out again under every rank's number."""
    import torch

    from gilmon.merging import write_recording
    from gilmon.traces.contents import read_contents

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    with gilmon.trace("one.json", profiler=None) as t, workloads.holder(2000, 0.005):
        for _ in range(200):
            model(torch.ones(64)).sum().backward()
            threading.Event().wait(0.001)
            t.step()
    contents = read_contents(t.path)
    contents.files = []
    rank = contents.ranks[0]
    main = rank.processes[0]
    for count in counts:
        os.mkdir(f"ranks-{count}")
        for number in range(count):
            main.facts = copy.copy(main.facts)
            main.facts.rank, main.facts.world_size, main.facts.backend = number, count, "gloo"
            main.facts.recording, main.facts.host = str(number), f"host {number // 8}"
            rank.number, rank.world_size = number, count
            write_recording(contents, Path(f"ranks-{count}/trace.rank{number}.json"))
    return counts


def run(folder: Path) -> Rows:
    yield (
        "Events",
        "Peak while recording",
        "Writing the trace",
        "The writer's peak",
        "File",
        "Dropped",
    )
    for threads in (1, 4):
        for millions in (5, 50):
            during, seconds, peak, size, dropped = apart(
                folder, record_events, millions, threads
            ).json
            figures = f"{during:.0f} MiB", f"{seconds:.1f} s", f"{peak:.0f} MiB", f"{size:.0f} MB"
            yield f"{millions} million, {threads} thread(s)", *figures, str(dropped)
    runs = [apart(folder, leave_busy_block, 30).json for _ in range(3)]
    units = zip(zip(*runs, strict=True), (" MiB added", " s", " MiB", " MB"), strict=True)
    yield "30 s of four busy threads", *(spread(values, unit, 1) for values, unit in units), ""
    seconds = [apart(folder, stop_with_children, 1000).json[0] for _ in range(3)]
    yield "1,000 children", "", spread(seconds, " s", 1)
    for in_a_step in (0, 1000, 300_000):
        added, longest, stop = apart(folder, tiny_ops, in_a_step).json
        figures = (
            f"{added:.0f} MiB added",
            f"{1e3 * longest:.1f} ms at most",
            f"{stop:.1f} s to stop",
            "",
        )
        yield f"Default profiler, {in_a_step:,} tiny ops in a step", *figures
    for count in apart(folder, simulate_ranks, [102, 1024]).json:
        for title, options in (("stored summaries", []), ("from the events", ["--victim", "Main"])):
            outcome = python(folder, "-m", "gilmon", "report", f"ranks-{count}", *options)
            yield (
                f"{count:,} ranks, {title}",
                f"{outcome.seconds:.1f} s",
                f"{outcome.peak_mib:.0f} MiB",
            )
