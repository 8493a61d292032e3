"""Programs for the peers to profile: `peer_cases.py CASE TOOL`.

In both stalls the function `guilty` keeps the victim waiting, and nothing else does.
"""

import contextlib
import ctypes
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator

from benchmarks import workloads

libc = ctypes.PyDLL(None)


def _with_victim(guilty: Callable[[], object], rounds: int, pause: float) -> float:
    """The milliseconds by which the victim was late, by its own clock."""

    def work() -> None:
        for _ in range(rounds):
            guilty()
            time.sleep(pause)

    worker = threading.Thread(target=work)
    began, late = time.perf_counter(), 0.0
    worker.start()
    while worker.is_alive():
        time.sleep(0.0005)
        now = time.perf_counter()
        late += (now - began - 0.0005) * (now - began > 0.002)
        began = now
    return 1e3 * late


def decoy() -> float:
    """The longest holder harms nobody."""

    def harmless() -> None:
        libc.usleep(1_000_000)

    def guilty() -> None:
        libc.usleep(20_000)

    harmless()
    return _with_victim(guilty, 25, 0.005)


def short_holds() -> float:
    """The GIL is released on the innocent line that follows."""
    numbers = [random.Random(seed).random() for seed in range(15_000)]

    def guilty() -> None:
        sorted(numbers)

    return _with_victim(guilty, 300, 0.002)


@contextlib.contextmanager
def profiled(tool: str, is_saved: bool = True) -> Iterator[None]:
    """Tools that attach from outside need nothing here."""
    with contextlib.ExitStack() as stack:
        if tool == "gilmon":
            import gilmon

            stack.enter_context(gilmon.trace("profile.json", profiler=None))
        elif tool == "viztracer":
            import viztracer

            tracer = viztracer.VizTracer(output_file="profile.json", verbose=0)
            if is_saved:
                stack.enter_context(tracer)
            else:
                tracer.start()
                stack.callback(tracer.stop)
        elif tool == "gilknocker":
            import gilknocker

            knocker = gilknocker.KnockKnock(1000)
            knocker.start()
            stack.callback(knocker.stop)
        elif tool == "with_stack":
            import torch

            profile = torch.profiler.profile(with_stack=True)
            if is_saved:
                stack.callback(profile.export_chrome_trace, "profile.json")
            stack.enter_context(profile)
        yield


def cost_pairs(tool: str, workload: str, count: int) -> list[list[float]]:
    """In one process, since the machine's speed drifts from one process to the next."""
    tools = [lambda: profiled(tool, is_saved=False)]
    return workloads.in_turns(getattr(workloads, workload), tools, count)


if __name__ == "__main__":
    workloads.add_idle_thread()
    with profiled(sys.argv[2]):
        globals()[sys.argv[1]]()
