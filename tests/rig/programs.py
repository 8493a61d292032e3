"""Programs for the stand-in GPU: `programs.py NAME [ARGUMENT...]`. Times are in milliseconds."""

import io
import json
import os
import statistics
import sys
import threading
import time
from collections import Counter

import stand_in
import torch
import torch.distributed as dist
from staging import say
from torch.profiler import ProfilerActivity, profile

STEPS = 10


def training(wrap=lambda model: model):
    """Returns a step, which gives the loss and does not wait for the device."""
    layers = [torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64)]
    model = wrap(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = torch.ones(32, 64, device="cuda")

    def step():
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def warm(step, kernel_us):
    """The kernels get their time only afterwards, so that warming up costs little."""
    for _ in range(3):
        step().item()
    stand_in.set_kernel_time(kernel_us)
    return step


def eager_step(kernel_us):
    return warm(training(), kernel_us)


def compiled_step(kernel_us):
    # One thread compiles, so that no pool of processes runs beside the timed steps.
    return warm(training(torch.compile(options={"compile_threads": 1})), kernel_us)


def graphs_step(kernel_us):
    step, graph = eager_step(kernel_us), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()

    def replay():
        graph.replay()
        return loss

    return replay


def join_ranks():
    """Each process needs RANK, and they meet through a file in their folder."""
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    store = dist.FileStore("store", 2)
    # An earlier job may have left the file, and a rank that read its NCCL id would wait for ever.
    job = (store.add("ranks", 1) - 1) // 2
    store = dist.PrefixStore(str(job), store)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    return rank


def ranks_step(kernel_us):
    join_ranks()
    return warm(training(torch.nn.parallel.DistributedDataParallel), kernel_us)


def events(action, *activities):
    with profile(activities=activities) as profiler:
        action()
    path = f"profile-{os.getpid()}.json"
    profiler.export_chrome_trace(path)
    with open(path) as file:
        return json.load(file)["traceEvents"]


def loop(mode, kernel_us=10, sleep_ms=0):
    """Times the steps of a mode, and then profiles one more to count its kernels."""
    step = globals()[f"{mode}_step"](float(kernel_us))
    step().item()
    before, launching, whole = stand_in.calls(), [], []
    for _ in range(STEPS):
        began = time.perf_counter()
        time.sleep(float(sleep_ms) / 1e3)
        loss = step()
        launching.append(1e3 * (time.perf_counter() - began))
        loss.item()
        whole.append(1e3 * (time.perf_counter() - began))
    calls = stand_in.calls() - before
    traced = events(lambda: step().item(), ProfilerActivity.CPU, ProfilerActivity.CUDA)
    say(
        {
            "launching": statistics.median(launching),
            "step": statistics.median(whole),
            "calls": calls,
            "kernels": [event["name"] for event in traced if event.get("cat") == "kernel"],
        }
    )
    if dist.is_initialized():
        dist.destroy_process_group()


def stalled_host():
    """Rank 1 queues two collectives, each behind 100 ms of work, and then sleeps for 2 s."""
    rank, value = join_ranks(), torch.ones(4, device="cuda")
    dist.all_reduce(value)
    torch.cuda.synchronize()
    # No collective can end before this rank has launched it, so the clock starts in time.
    began = time.perf_counter()
    dist.all_reduce(value)
    for _ in range(2):
        torch.cuda._sleep(rank * 100 * 10**6)
        dist.all_reduce(value)
    time.sleep(rank * 2)
    torch.cuda.synchronize()
    say(1e3 * (time.perf_counter() - began))
    dist.destroy_process_group()


def broken_capture():
    value = torch.ones(4, device="cuda")
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            value.sin_()
            torch.cuda.synchronize()
    except RuntimeError as error:
        say(str(error.__context__ or error))


def waits(busy_ms):
    """How long each action takes while the device is busy, and the calls that it makes."""
    value, pinned = torch.ones(4, device="cuda"), torch.ones(4).pin_memory()
    event = torch.cuda.Event()
    actions = {
        "launch": value.sin,
        "record": event.record,
        "to_pinned": lambda: pinned.copy_(value, non_blocking=True),
        "item": value[0].item,
        "cpu": value.cpu,
        "cuda": torch.ones(4).cuda,
        "save": lambda: torch.save(value, io.BytesIO()),
        "device": torch.cuda.synchronize,
        "stream": torch.cuda.current_stream().synchronize,
        "event": lambda: (event.record(), event.synchronize()),
        "empty_cache": lambda: (torch.empty(2**24, device="cuda").shape, torch.cuda.empty_cache()),
    }
    results = {}
    for name, action in actions.items():
        action()
        torch.cuda.synchronize()
        began = time.perf_counter()
        torch.cuda._sleep(int(1e6 * float(busy_ms)))
        before = stand_in.calls()
        action()
        results[name] = [1e3 * (time.perf_counter() - began), sorted(stand_in.calls() - before)]
    say(results)


def full_queue():
    """Says how many launches returned while the first kernel was still running."""
    value, launches = torch.ones(4, device="cuda"), 0
    value.sin_()[0].item()
    began = time.perf_counter()
    torch.cuda._sleep(10**9)
    while time.perf_counter() - began < 1:
        launches += 1
        value.sin_()
    say(launches)


def timed_events():
    first, second = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The device is kept busy, so that the host's pace does not come between the events.
    torch.cuda._sleep(300 * 10**6)
    first.record()
    torch.cuda._sleep(50 * 10**6)
    second.record()
    early, cpu = second.query(), time.process_time()
    time.sleep(0.4)
    say([early, second.query(), first.elapsed_time(second), 1e3 * (time.process_time() - cpu)])


def backward_thread():
    value = torch.ones(4, device="cuda", requires_grad=True)

    def name_the_thread(_):
        with open(f"/proc/self/task/{threading.get_native_id()}/comm") as name:
            say(name.read().strip())

    value.register_hook(name_the_thread)
    value.sin().sum().backward()


def pinned_loader():
    loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=1, pin_memory=True)
    say([[batch.is_pinned(), batch.cuda(non_blocking=True).tolist()] for batch in loader])


def profiled(*activities):
    step = eager_step(1000)
    before = stand_in.calls("cupti")
    traced = events(lambda: step().item(), *(getattr(ProfilerActivity, a) for a in activities))
    say(
        {
            "before": before,
            "after": stand_in.calls("cupti"),
            "categories": Counter(event.get("cat") for event in traced),
            "kernel_us": [event["dur"] for event in traced if event.get("cat") == "kernel"],
        }
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    # Autograd's thread may still want the GIL, and torch aborts if it asks during the exit.
    time.sleep(0.2)
