"""Programs to experiment on: `experiments.py NAME [ARGUMENT...]`. Each prints what it saw."""

import collections
import contextlib
import gc
import itertools
import os
import queue
import signal
import sys
import threading
import time
import weakref

from staging import beside, busy, holding, say

import gilmon

# No run takes more steps than this, even if its trials never end.
MOST_STEPS = 1500


def settings():
    return [sys.getswitchinterval(), list(gc.get_threshold()), gc.get_freeze_count() > 2000]


@contextlib.contextmanager
def traced():
    """Without the argument `try` there is no gilmon in the program."""
    if "try" not in sys.argv:
        yield lambda: None
        return
    with gilmon.trace(experiments=True) as trace:
        yield trace.step


def train(step, steps=260):
    """Returns each step's length in milliseconds."""
    lengths = []
    with traced() as end_step:
        for number in range(steps):
            began = time.perf_counter()
            step(number)
            lengths.append(1e3 * (time.perf_counter() - began))
            end_step()
    return lengths


def reads(count=4):
    for _ in range(count):
        time.sleep(0.001)


def serving(work, name="logger"):
    """Returns the queue of a thread that does `work` for each item."""
    items = queue.Queue()

    def serve():
        while True:
            work(items.get())
            items.task_done()

    threading.Thread(target=serve, name=name, daemon=True).start()
    return items


def logger():
    lines = []

    def log(number):
        if "off" not in sys.argv:
            holding.usleep(15_000)  # CULPRIT
        lines.append(number)

    items = serving(log)
    lengths = train(lambda number: (items.put(number), reads()))
    items.join()
    say({"mean": sum(lengths) / len(lengths), "is_whole": lines == list(range(len(lengths)))})


def convoy(pasted=""):
    exec(pasted, {})
    before = settings()
    with beside(lambda: busy(0.01), "metrics"):
        lengths = train(lambda _: reads(), 100 if pasted else 400)
    say({"mean": sum(lengths) / len(lengths), "is_restored": settings() == before})


def producer():
    batches, total = queue.Queue(2), 0

    def produce():
        for batch in range(150):
            holding.usleep(12_000)
            batches.put(batch)

    def step(_):
        nonlocal total
        total += batches.get(timeout=20)
        reads()

    threading.Thread(target=produce, name="produce").start()
    train(step, 150)
    say(total)


def lock_owner(taker):
    """The logger releases the GIL with its lock held, so it is often parked there."""
    lock, waits = threading.Lock(), []

    def log(_):
        with lock:
            holding.usleep(12_000)
            time.sleep(0.001)

    def take():
        began = time.perf_counter()
        with lock:
            waits.append(time.perf_counter() - began)

    def step(number):
        items.put(number)
        reads(12)
        if taker == "trainer" and number % 3 == 0:
            take()

    items = serving(log)
    with beside(take, "heartbeat", 0.05) if taker == "other" else contextlib.nullcontext():
        train(step, 150)
    say(len(waits))


def polled():
    """No lock shows that the trainer needs the thread."""
    results = []

    def work(number):
        holding.usleep(12_000)
        results.append(number)

    def step(number):
        items.put(number)
        reads()
        while len(results) <= number:
            time.sleep(0.001)

    items = serving(work)
    train(step, 120)
    say(len(results))


def garbage(pasted=""):
    heap, buffer, scope = [[n] for n in range(150_000)], [], {}
    exec(pasted, scope)
    before = settings()

    def step(number):
        buffer.extend([n] for n in range(6000))
        if number % 10 == 9:
            buffer.clear()
        scope.get("collect_in_step", bool)()
        reads(1)

    lengths = train(step, 900 if "try" in sys.argv else 200)
    say({"mean": sum(lengths) / len(lengths), "is_restored": settings() == before, "": len(heap)})


def bounded(kind):
    """A line that finds no room is lost. The trainer leaves the logger time for all of them."""
    items = queue.Queue(32) if kind == "queue" else collections.deque(maxlen=32)
    put, take = (
        (items.put_nowait, items.get_nowait) if kind == "queue" else (items.append, items.popleft)
    )
    lines = []

    def log():
        with contextlib.suppress(queue.Empty, IndexError):
            lines.append(take())
            holding.usleep(3000)

    def step(number):
        for _ in range(4):
            put(number)
        reads(8)

    with beside(log, "logger", 0.0002):
        train(step, 100)
        while items.qsize() if kind == "queue" else items:
            time.sleep(0.01)
    say(len(lines))


def falling_behind():
    """The logger needs 20 ms in each step, so no interval makes the steps quicker than that."""
    items = queue.Queue(64)

    def log():
        while items.get() is not None:
            busy(0.02)

    threading.Thread(target=log, name="logger", daemon=True).start()
    train(lambda number: (items.put(number), reads(6)), 1000)


def thread_for_each_job():
    def work():
        time.sleep(0.002)
        holding.usleep(8000)

    train(lambda _: (threading.Thread(target=work).start(), reads(6)), 120)


def lasting_cycles(pasted):
    """Each cycle outlives a period of the pasted lines. It prints the most that were alive."""
    scope, kept, alive, counts = {}, collections.deque(maxlen=30), weakref.WeakSet(), []
    exec(pasted, scope)

    class Cycle:
        def __init__(self):
            self.itself = self

    for _ in range(1000):
        kept.append(Cycle())
        alive.add(kept[-1])
        scope["collect_in_step"]()
        counts.append(len(alive))
    say(max(counts))


def nothing_to_gain():
    """The trainer waits for the logger in each step, and then for its next tick."""
    items, ticks = serving(lambda _: holding.usleep(5_000)), itertools.count(time.monotonic(), 0.02)

    def step(number):
        items.put(number)
        reads(2)
        time.sleep(max(next(ticks) + 0.02 - time.monotonic(), 0))

    train(step, 200)


def short(steps):
    with beside(lambda: busy(0.01), "metrics"):
        train(lambda _: reads(), int(steps))


def _until(is_under_trial, end_step):
    for _ in range(MOST_STEPS):
        reads()
        end_step()
        if is_under_trial():
            return
    raise AssertionError("there was no such trial")


def interrupted(how):
    """Something happens in the middle of a trial of the switch interval."""
    before, seen = settings(), None
    with (
        beside(lambda: busy(0.01), "metrics"),
        contextlib.suppress(KeyboardInterrupt),
        traced() as end_step,
    ):
        _until(lambda: settings() != before, end_step)
        if how == "ctrl_c":
            signal.raise_signal(signal.SIGINT)
        elif how == "own_setting":
            sys.setswitchinterval(0.003)
            before = settings()
            _until(iter([False] * 60 + [True]).__next__, end_step)
        elif how == "saved_and_restored":
            saved = sys.getswitchinterval()
            sys.setswitchinterval(0.003)
            _until(iter([False] * 60 + [True]).__next__, end_step)
            sys.setswitchinterval(saved + 5e-7)
        elif how == "fork":
            if (child := os.fork()) == 0:
                os._exit(settings() != before)
            seen = os.waitpid(child, 0)[1] == 0
        elif how == "no_more_steps":
            while settings() != before:
                time.sleep(0.01)
    say(settings() == before and seen is not False)


def held(how):
    """Something happens while a thread is held back, which must then go on."""
    beats = []

    def beat():
        holding.usleep(12_000)
        beats.append(None)

    def is_parked():
        counts.append(len(beats))
        return len(counts) > 6 and counts[-1] == counts[-6]

    def wait_for_a_beat():
        while len(beats) == counts[-1]:
            time.sleep(0.001)

    counts = []
    with beside(beat, "logger", 0.001):
        with contextlib.suppress(ZeroDivisionError), traced() as end_step:
            _until(is_parked, end_step)
            if how == "exception":
                raise ZeroDivisionError
            if how == "no_more_steps":
                wait_for_a_beat()
        wait_for_a_beat()
    say(True)


def own_freeze():
    heap, buffer = [[n] for n in range(150_000)], []

    def is_frozen():
        buffer.extend([n] for n in range(6000))
        if len(buffer) > 60_000:
            buffer.clear()
        return gc.get_freeze_count() > len(heap)

    with traced() as end_step:
        _until(is_frozen, end_step)
        gc.freeze()
    say(is_frozen())


def ranks(what, rank):
    """Two ranks on gloo. Each prints the steps in which its collector was off."""
    import torch
    import torch.distributed as dist

    rank = int(rank)
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    value, buffer, off = torch.ones(8), [[n] for n in range(30_000 * rank)], []
    items = serving(lambda _: rank and holding.usleep(15_000))

    def step(number):
        if what == "collections":
            buffer.extend([n] for n in range(6000))
            if number % 10 == 9:
                buffer.clear()
        else:
            items.put(number)
        reads(2)
        if gc.get_threshold()[0] > 1_000_000:
            off.append(number)
        if what != "leaving" or number < 60:
            dist.all_reduce(value)
        elif rank == 0:
            os._exit(0)

    lengths = train(step, 900 if what == "collections" else 400)
    say({"off": off, "mean": sum(lengths) / len(lengths)})
    os._exit(0)  # gloo's tear-down would wait for a rank that has left.


if __name__ == "__main__":
    globals()[sys.argv[1]](*(word for word in sys.argv[2:] if word not in ("try", "off")))
