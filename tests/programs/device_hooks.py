"""What the hooks on a GPU's calls see, and that they change nothing: `device_hooks.py NAME`."""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path

import stand_in_gpu
from staging import beside, holding, say

import gilmon

MS = 1_000_000


def _calls(gpu):
    ctypes.set_errno(0)
    results = [gpu.launch(MS), gpu.record(0), gpu.wait_for(0), gpu.item(), gpu.synchronize()]
    return [*results, ctypes.get_errno(), gpu.fail(), ctypes.get_errno()]


def passing_through():
    """Prints the results, and how often the runtime was called: without, with and after a trace."""
    gpu, count = stand_in_gpu.load(), ctypes.CDLL("./libcudart.so.13").calls

    def observed():
        before = count()
        return [_calls(gpu), count() - before]

    seen = []
    for _ in range(2):
        with gilmon.trace(profiler=None):
            seen.append(observed())
            if (child := os.fork()) == 0:
                os._exit(observed() != seen[-1])
            assert os.waitpid(child, 0)[1] == 0
        seen.append(observed())
    say(seen)


def many_threads():
    gpu = stand_in_gpu.load()

    has_ended = threading.Event()

    def work():
        while not has_ended.is_set():
            gpu.launch_nothing(20)
            gpu.fail()
            gpu.synchronize()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(3):
            with gilmon.trace(profiler=None):
                time.sleep(0.01)
    finally:
        has_ended.set()


def launch_cost():
    """Prints what the hook adds to a launch and what that takes without, in nanoseconds."""
    gpu, count = stand_in_gpu.load(), 1_000_000

    def timed():
        began = time.perf_counter_ns()
        gpu.launch_nothing(count)
        return (time.perf_counter_ns() - began) / count

    def traced():
        with gilmon.monitor():
            return timed()

    pairs = [(traced(), timed()) for _ in range(41)]
    say([[hooked - plain for hooked, plain in pairs], [plain for _, plain in pairs]])


def _bound_loop(gpu, is_done):
    due = threading.Semaphore(0)

    def log():
        while due.acquire():
            holding.usleep(20_000)

    threading.Thread(target=log, name="logger", daemon=True).start()
    while not is_done():
        gpu.launch(60 * MS)
        due.release()
        time.sleep(0.005)
        gpu.item()  # WAITS


def monitored():
    """The library comes after the monitor, and there are no steps."""
    with gilmon.monitor(threshold=10) as monitor:
        _bound_loop(stand_in_gpu.load(), iter([False] * 15 + [True]).__next__)
        monitor.dump("trace.json")


def visited(*options):
    if "arm" in options:
        gilmon.arm()
    gpu = stand_in_gpu.load()
    Path("ready").touch()
    while not Path("go").exists():
        time.sleep(0.01)
    _bound_loop(gpu, iter([False] * 15 + [True]).__next__)


def never_returning():
    gpu = stand_in_gpu.load()

    def wait():
        gpu.item()  # WAITS

    with gilmon.trace(profiler=None):
        gpu.launch(1000_000 * MS)
        threading.Thread(target=wait, name="stuck", daemon=True).start()
        time.sleep(1)
    os._exit(0)


def autograd_waits():
    """The main thread sleeps, as in `backward`, and only autograd's thread waits for the GIL."""

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def hook(_):
        with beside(lambda: holding.usleep(30_000), pause=0.001):
            for _ in range(20):
                time.sleep(0.003)

    gpu = stand_in_gpu.load()
    with gilmon.monitor(threshold=10) as monitor:
        gpu.on_autograds_thread(hook)
        say([figures["wait_percent"] for figures in (monitor.stats(), monitor.totals())])


if __name__ == "__main__":
    stand_in_gpu.build()
    globals()[sys.argv[1]](*sys.argv[2:])
