"""The work that is timed. Each returns the seconds that one unit of it took."""

import asyncio
import contextlib
import ctypes
import functools
import itertools
import os
import queue
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

_BARE_LOOP = """
void *PyEval_SaveThread(void); void PyEval_RestoreThread(void *);
void cycle(long count) { while (count--) PyEval_RestoreThread(PyEval_SaveThread()); }
#ifdef __x86_64__
void read_clocks(long count) { for (count *= 2; count--;) __builtin_ia32_rdtsc(); }
#else
#include <time.h>
struct timespec now;
void read_clocks(long count) { for (count *= 2; count--;) clock_gettime(CLOCK_MONOTONIC, &now); }
#endif
"""


def add_idle_thread() -> None:
    """libc's locks are cheaper in a process that has only ever had one thread."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def in_turns(work: Callable[[], float], tools: list[Any], count: int) -> list[list[float]]:
    """Each row has the time with no tool, and then with each. They go first equally often.
    Each time is the second of two runs, so that none follows a tool's start or stop."""
    add_idle_thread()
    tools = [contextlib.nullcontext, *tools]
    rows = [[0.0] * len(tools) for _ in range(count)]
    for number, row in enumerate(rows):
        for turn in range(number, number + len(tools)):
            with tools[turn % len(tools)]():
                work()
                row[turn % len(tools)] = work()
    return rows


def _timed(work: Callable[[], object], units: int) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) / units


def call_loop() -> float:
    def fibonacci(n: int) -> int:
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    return _timed(lambda: fibonacci(27), 635_621)


@functools.cache
def _bare_loops() -> Any:
    command = ["gcc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", "bare.so"]
    subprocess.run(command, input=_BARE_LOOP, text=True, check=True)
    return ctypes.PyDLL("./bare.so")


def bare_release() -> float:
    cycle = _bare_loops().cycle
    return _timed(lambda: cycle(ctypes.c_long(1_000_000)), 1_000_000)


def clock_reads() -> list[float]:
    read = _bare_loops().read_clocks
    return [_timed(lambda: read(ctypes.c_long(10**6)), 10**6) for _ in range(21)]


def with_lock() -> float:
    lock = threading.Lock()

    def take_and_release() -> None:
        for _ in itertools.repeat(None, 100_000):
            with lock:
                pass

    return _timed(take_and_release, 100_000)


def queue_round_trip() -> float:
    """Each item blocks both threads once."""
    there, back = queue.SimpleQueue[int](), queue.SimpleQueue[int]()
    echo = threading.Thread(target=lambda: list(map(back.put, iter(there.get, 0))))

    def exchange() -> None:
        for _ in range(1000):
            there.put(1)
            back.get()

    echo.start()
    seconds = _timed(exchange, 1000)
    there.put(0)
    echo.join()
    return seconds


def writes(threads: int = 1) -> float:
    count = 400_000 // threads

    def write() -> None:
        descriptor = os.open(os.devnull, os.O_WRONLY)
        for _ in range(count):
            os.write(descriptor, b"x")
        os.close(descriptor)

    def on_threads() -> None:
        writers = [threading.Thread(target=write) for _ in range(threads)]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()

    return _timed(write if threads == 1 else on_threads, count * threads)


def writes_on_four_threads() -> float:
    return writes(4)


async def _turns() -> float:
    began = time.perf_counter()
    for _ in range(10_000):
        await asyncio.sleep(0)
    return (time.perf_counter() - began) / 10_000


def asyncio_turns() -> float:
    return asyncio.run(_turns())


def uvloop_turns() -> float:
    import uvloop

    return uvloop.run(_turns())


def asyncio_echoes() -> float:
    async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while line := await reader.readline():
            writer.write(line)
        writer.close()

    async def ask() -> float:
        async with await asyncio.start_server(echo, "127.0.0.1") as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            began = time.perf_counter()
            for _ in range(1000):
                writer.write(b"hello\n")
                await reader.readline()
            seconds = time.perf_counter() - began
            writer.write_eof()
            await reader.read()
            writer.close()
        return seconds / 1000

    return asyncio.run(ask())


def forks() -> float:
    def fork() -> None:
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)

    return _timed(fork, 1)


@contextlib.contextmanager
def repeated(work: Callable[[], object], pause: float) -> Iterator[None]:
    """Another thread does the work again and again, for as long as the block lasts."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause):
            work()

    thread = threading.Thread(target=repeat, name="culprit")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def holder(microseconds: int, pause: float) -> contextlib.AbstractContextManager[None]:
    """Another thread keeps the GIL for a fixed time, again and again."""
    return repeated(functools.partial(ctypes.PyDLL(None).usleep, microseconds), pause)


@functools.cache
def _trainer(workers: int) -> tuple[Any, Any, Any]:
    import torch

    from examples.train import BATCH, STEPS, Stripes, make_model

    model = make_model()
    images = torch.utils.data.Subset(Stripes(STEPS), range(STEPS * BATCH))
    loader = torch.utils.data.DataLoader(images, batch_size=BATCH, num_workers=workers)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), loader


def training(workers: int = 1, steps: int = 120) -> float:
    """The model of examples/train.py. The first sixth, in which a worker starts, does not count."""
    import torch

    model, optimizer, loader = _trainer(workers)
    stamps = []
    for images, labels in itertools.islice(loader, steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        stamps.append(time.perf_counter())
    return (stamps[-1] - stamps[steps // 6]) / (steps - 1 - steps // 6)


def brief_training() -> float:
    """So brief that the machine's speed hardly drifts within a pair. With fewer steps, merely
    starting and stopping threads beforehand shows as a cost of 2%."""
    return training(0, 20)


def contended_training() -> float:
    """It has more steps, or else one hold more or less would decide a pair."""
    with holder(2000, 0.002):
        return training(0, 36)


def contended_loading() -> float:
    """With a worker too, two cores leave none to spare."""
    with holder(2000, 0.002):
        return training()


def victims_wait() -> float:
    """How late a sleeper is, by its own clock, for each 10 ms hold of another thread."""
    late: list[float] = []
    with holder(10_000, 0.003):
        while len(late) < 25:
            if (overslept := _timed(lambda: time.sleep(0.001), 1) - 0.001) > 0.005:
                late.append(overslept)
    return sum(late) / len(late)


def parallel_loop() -> float:
    """Two threads that share nothing."""
    threads = [threading.Thread(target=lambda: [call_loop() for _ in range(10)]) for _ in range(2)]
    return _timed(lambda: _run_all(threads), 1)


def shared_deque() -> float:
    """Two threads that append to one deque."""
    items: deque[int] = deque(maxlen=100)

    def append() -> None:
        for number in range(100_000):
            items.append(number)

    threads = [threading.Thread(target=append) for _ in range(2)]
    return _timed(lambda: _run_all(threads), 200_000)


def _run_all(threads: list[threading.Thread]) -> None:
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
