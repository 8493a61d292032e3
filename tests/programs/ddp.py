"""Real DDP over gloo on loopback: `ddp.py SCENARIO [OPTION...]`, under torchrun or by itself."""

import contextlib
import datetime
import gc
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from staging import holding, say

import gilmon

SCENARIO, OPTIONS = sys.argv[1], sys.argv[2:]
STEPS, DELAY = 15, 0.15


class Batches(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.slow = SCENARIO == "mixed" and rank == 1

    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        if self.slow and step % 5 == 3:
            time.sleep(DELAY)
        return torch.randn(16, 64)


def hog(go, started):
    while go.acquire():
        started.release()
        holding.usleep(int(DELAY * 1e6))  # CULPRIT


def misbehave(rank, step, go, started):
    if SCENARIO == "mixed" and (rank, step % 5) == (0, 1):
        go.release()
        started.acquire()
    if SCENARIO == "mixed" and (rank, step % 5) == (1, 2):
        time.sleep(DELAY)
    if SCENARIO == "mixed" and (rank, step % 5) == (0, 4):
        gc.collect()
    if SCENARIO == "starved" and rank == 1 and step % 5 == 2:
        crowd_out()


def crowd_out():
    """Does a little work on a core that three other threads also want."""
    import hashlib

    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    arguments = ("sha256", b"key", b"salt", 100_000)
    threads = [threading.Thread(target=hashlib.pbkdf2_hmac, args=arguments) for _ in range(4)]
    for thread in threads:
        thread.start()
    hashlib.pbkdf2_hmac(*arguments)
    os.sched_setaffinity(0, allowed)


def train(rank, t):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    go, started = threading.Semaphore(0), threading.Semaphore(0)
    threading.Thread(target=hog, args=(go, started), name="hog", daemon=True).start()
    with model.join() if "join" in OPTIONS else contextlib.nullcontext():
        for step, batch in enumerate(torch.utils.data.DataLoader(Batches(rank), batch_size=None)):
            if SCENARIO.startswith("leave") and (rank, step) == (1, 5):
                return
            misbehave(rank, step, go, started)
            model(batch).sum().backward()  # WAITS
            optimizer.step()
            if "unmarked" not in OPTIONS:
                t.step()


def main(rank, rendezvous):
    folder = f"host{rank}" if SCENARIO == "gather" else "out"
    with gilmon.trace(
        f"{folder}/trace.json", profiler=None if "gil-only" in OPTIONS else "auto"
    ) as t:
        timeout = datetime.timedelta(seconds=100)
        dist.init_process_group("gloo", rendezvous, timeout, world_size=2, rank=rank)
        with contextlib.suppress(RuntimeError) if "catch" in OPTIONS else contextlib.nullcontext():
            train(rank, t)
        if SCENARIO == "leave-and-hang":
            time.sleep(1.5)
            open("left", "w").close()
            time.sleep(100)
    if SCENARIO == "gather" and not ("absent" in OPTIONS and rank == 1):
        report = t.job_report(timeout=3 if "absent" in OPTIONS else 60)
        assert (report is None) == (rank != 0)
        if report:
            say(report.to_dict())
    if SCENARIO == "leave":
        os._exit(0)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), None)
    else:
        context = torch.multiprocessing.spawn(main, (f"file://{os.getcwd()}/store",), 2, join=False)
        for process in context.processes:
            process.join()
