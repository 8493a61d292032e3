"""`free_threaded_cases.py CASE`: a training loop beside other threads, on either kind of build."""

import gc
import json
import queue
import random
import sys
import threading
import time
from collections.abc import Callable

import torch

import gilmon

STEPS = 150
Case = tuple[list[Callable[[], object]], Callable[[], object]]


def _python_work(count: int = 20_000) -> int:
    return sum(number * number % 7 for number in range(count))


def _every(seconds: float, work: Callable[[], object]) -> Callable[[], object]:
    def rest_and_work() -> None:
        time.sleep(seconds)
        work()

    return rest_and_work


def _dumping() -> Callable[[], object]:
    history = tuple(random.random() for _ in range(100_000))
    return _every(0.03, lambda: json.dumps(history))


def busy_thread() -> Case:
    return [_python_work], int


def long_call() -> Case:
    return [_dumping()], int


def long_call_and_collections() -> Case:
    return [_dumping(), _every(0.03, gc.collect)], int


def collections() -> Case:
    heap = [[number] for number in range(1_000_000)]
    return [_every(0.05, gc.collect)], lambda: heap


def slow_producer() -> Case:
    batches: queue.Queue[int] = queue.Queue(1)
    return [lambda: batches.put(_python_work(300_000))], batches.get


def main() -> None:
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(64, 512)
    model(batch).sum().backward()
    gc.freeze()
    helpers, fetch = globals()[sys.argv[1]]()

    def repeat(work: Callable[[], object]) -> None:
        while True:
            work()

    with gilmon.trace(profiler=None):
        for work in helpers:
            threading.Thread(target=repeat, args=[work], daemon=True).start()
        for _ in range(STEPS):
            fetch()
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()


if __name__ == "__main__":
    main()
