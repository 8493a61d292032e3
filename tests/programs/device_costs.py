"""Loops on the stand-in GPU: `device_costs.py NAME [STEPS | off] [hip]`. It prints the mean step in
milliseconds. With `off`, the culprit does nothing and there is no trace."""

import concurrent.futures
import contextlib
import ctypes
import queue
import random
import sys
import threading
import time

import stand_in_gpu
from staging import holding, say

import gilmon

IS_ON = "off" not in sys.argv
MS = 1_000_000
CASES = {}
stand_in_gpu.build("hip" in sys.argv)
gpu = stand_in_gpu.load()


def case(function):
    CASES[function.__name__] = function
    return function


def on_demand(work, name):
    """Returns a call that has another thread begin `work`, and gives that the GIL."""
    due, has_begun = threading.Semaphore(0), []

    def serve():
        while due.acquire():
            has_begun.append(True)
            work()

    def ask():
        due.release()
        while not has_begun:
            time.sleep(0.0003)
        has_begun.clear()

    threading.Thread(target=serve, name=name, daemon=True).start()
    return ask


def culprit(milliseconds):
    def hold():
        if IS_ON:
            holding.usleep(int(1000 * next(milliseconds)))  # CULPRIT

    return on_demand(hold, "logger")


def steady(milliseconds):
    while True:
        yield milliseconds


def varying(low, high):
    chance = random.Random(0)
    while True:
        yield chance.uniform(low, high)


def kernels(total_ms, count=50, launch="launch"):
    for _ in range(count):
        getattr(gpu, launch)(int(total_ms * MS / count))


@case
def bound():
    log = culprit(steady(20))

    def step(_):
        kernels(50)
        log()
        gpu.item()

    return step


@case
def partly():
    log = culprit(steady(90))

    def step(number):
        kernels(30)
        if number % 2:
            log()
        gpu.item()

    return step


@case
def starved():
    log = culprit(steady(30))

    def step(_):
        kernels(4)
        log()
        gpu.item()

    return step


@case
def after_the_wait():
    log = culprit(steady(25))

    def step(_):
        kernels(25)
        gpu.item()
        log()

    return step


@case
def between_launches():
    """Nothing shows that the first kernels outlast the stall, except that the steps do not vary."""
    log = culprit(varying(5, 30))

    def step(_):
        kernels(45)
        log()
        kernels(15)
        gpu.item()

    return step


@case
def between_launches_and_dry():
    log = culprit(varying(15, 45))

    def step(_):
        kernels(1)
        log()
        kernels(30)
        gpu.item()

    return step


@case
def before_unseen_launches():
    log = culprit(steady(25))

    def step(_):
        kernels(1)
        log()
        kernels(25, launch="launch_unseen")
        gpu.item()

    return step


@case
def before_a_long_copy():
    log = culprit(steady(25))

    def step(_):
        kernels(1)
        log()
        gpu.copy(100_000_000)

    return step


@case
def fills_the_queue():
    log = culprit(steady(20))

    def step(_):
        kernels(20, 200)
        log()
        kernels(20, 200)

    return step


@case
def outlasts_a_full_queue():
    """The queue is full when the stall begins, but has only 50 ms of work in it."""
    log = culprit(steady(150))

    def step(number):
        kernels(40, 800)
        if number % 3 == 1:
            log()

    return step


@case
def waits_every_tenth_step():
    log = culprit(steady(15))

    def step(number):
        kernels(45)
        log()
        if number % 10 == 9:
            gpu.item()

    return step


@case
def evaluates_every_tenth_step():
    """The long wait is for other work than the steps'."""
    log = culprit(steady(20))

    def step(number):
        kernels(2)
        log()
        if number % 10 == 9:
            kernels(100, 5)
            gpu.item()

    return step


@case
def waits_in_a_copy():
    log = culprit(steady(20))

    def step(_):
        kernels(50)
        log()
        gpu.copy(1 << 20)

    return step


@case
def uneven_steps():
    """Each step launches as often, but a heavy one says nothing of the light ones before it."""
    log, chance = culprit(steady(15)), random.Random(1)

    def step(number):
        kernels(chance.choice([1, 1, 1, 2, 2, 70]))
        log()
        if number % 5 == 4:
            gpu.item()

    return step


@case
def stalls_its_prefetcher():
    """The GPU works through the trainer's own wait, but the same hold delays the next batch."""
    log, batches = culprit(steady(25)), queue.Queue(1)

    def prefetch():
        while True:
            for _ in range(40):
                time.sleep(0.001)
            batches.put(None)

    threading.Thread(target=prefetch, name="prefetch", daemon=True).start()

    def step(_):
        batches.get()
        kernels(32)
        log()
        gpu.item()

    return step


@case
def asks_for_the_next_batch_late():
    log, pool = culprit(steady(20)), concurrent.futures.ThreadPoolExecutor(1)

    def step(_):
        kernels(30)
        log()
        batch = pool.submit(time.sleep, 0.04)
        gpu.item()
        batch.result()

    return step


def lagging(work_ms, stall_ms):
    log = culprit(steady(stall_ms))

    def step(number):
        kernels(work_ms / 2)
        log()
        kernels(work_ms / 2)
        gpu.record(number + 1)
        gpu.wait_for(number)

    return step


@case
def waits_for_the_step_before():
    return lagging(50, 20)


@case
def waits_for_the_step_before_and_starves():
    return lagging(4, 30)


@case
def two_holders():
    harmless = on_demand(lambda: holding.usleep(30_000), "metrics")
    log = culprit(steady(12))

    def step(_):
        kernels(55)
        harmless()
        gpu.item()
        log()

    return step


@case
def saves_with_the_gil():
    """The saver's own work on the GPU is in the queue either way."""
    copy = (stand_in_gpu.load(ctypes.PyDLL) if IS_ON else gpu).copy

    def save():
        copy(4)  # CULPRIT

    ask = on_demand(save, "saver")

    def step(_):
        kernels(30)
        ask()
        time.sleep(0.025)
        gpu.item()

    return step


def main(name, *options):
    steps = next((int(option) for option in options if option.isdigit()), 40)
    with gilmon.trace(profiler=None) if IS_ON else contextlib.nullcontext() as trace:
        step = CASES[name]()
        if trace:
            trace.step()
        began = time.perf_counter()
        for number in range(steps):
            step(number)
            if trace:
                trace.step()
        gpu.synchronize()
        say(1e3 * (time.perf_counter() - began) / steps)


if __name__ == "__main__":
    say(list(CASES)) if sys.argv[1] == "list" else main(*sys.argv[1:])
