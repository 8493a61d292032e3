"""Everything that could trip a profiler, at once: `stress.py LIBRARY SECONDS SEED`."""

import asyncio
import contextlib
import ctypes
import faulthandler
import gc
import importlib.util
import os
import queue
import random
import shutil
import socket
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from staging import beside, busy, holding, say

import gilmon
from gilmon.attach.armed import addresses_of, listening_addresses
from gilmon.attach.processes import Running
from gilmon.record import arming
from gilmon.record.recorder import recorder

library, seconds, seed = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
shared = []
native = ctypes.PyDLL(library)
unloadable = os.fsencode(shutil.copy(library, os.path.abspath("libunloadable.so")))


def churn_threads():
    threads = [threading.Thread(target=time.sleep, args=(0.0002,)) for _ in range(40)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def pass_items():
    items, lock = queue.Queue(1), threading.Lock()

    def consume():
        for _ in range(20):
            with lock:
                items.get(timeout=60)

    with ThreadPoolExecutor(3) as pool:
        consumers = [pool.submit(consume) for _ in range(3)]
        for item in range(60):
            items.put(item)
            if lock.acquire(timeout=1e-5):
                lock.release()
        for consumer in consumers:
            consumer.result()


def recurse(depth=800):
    return recurse(depth - 1) if depth else busy(0.002)


def generate(depth=20):
    yield from generate(depth - 1) if depth else range(200)


def run_tasks():
    async def main():
        await asyncio.gather(*(asyncio.sleep(0.0001) for _ in range(50)))
        recurse(200)
        holding.usleep(12_000)  # A freeze, with the loop's end right after it.

    asyncio.run(main())


async def keep_turning():
    while True:
        await asyncio.sleep(0)


def free_code():
    for index in range(30):
        names = {}
        exec(compile(f"def f{index}(): return sum(range(3000))", f"<made {index}>", "exec"), names)
        names[f"f{index}"]()
        names.clear()


def share_objects():
    for number in range(300):
        shared.append(number)
        shared.sort()
        del shared[50:]


def mark_steps():
    """With no GIL, threads do this at the very same time."""
    for _ in range(20):
        recorder.mark_step(SimpleNamespace(param_groups=[{"params": shared[:1]}]))
        threading.current_thread().name += ""


def fork():
    # ThreadSanitizer dies if a forked child's thread gets the address of one of its parent's.
    # AddressSanitizer's allocator stays locked in the child if another thread was in it.
    if any(runtime in os.environ.get("LD_PRELOAD", "") for runtime in ("libtsan", "libasan")):
        return
    if (child := os.fork()) == 0:
        churn_threads()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


ACTIONS = [
    churn_threads,
    pass_items,
    recurse,
    run_tasks,
    free_code,
    share_objects,
    mark_steps,
    sys._current_frames,
    lambda: list(generate()),
    lambda: gc.collect(1),
    lambda: holding.usleep(1000),
    lambda: native.throw_and_catch(300),
    lambda: native.load_and_unload(unloadable, 10),
    lambda: native.spin(5000),
]
# asyncio and memray keep state that a fork from another thread would catch half changed.
not_forking = threading.Lock()


def act_at_random(chance):
    action = chance.choice(ACTIONS)
    with not_forking if action is run_tasks else contextlib.nullcontext():
        action()


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo`."""

    _fields_ = [("before", ctypes.c_int * 7), ("in_use", ctypes.c_int), ("after", ctypes.c_int * 2)]


def resources():
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo.restype = MallocInfo
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    return {
        "mib": resident,
        "heap_mib": libc.mallinfo().in_use / 2**20,
        "objects": sys.getallocatedblocks(),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


@contextlib.contextmanager
def armed_and_visited(chance):
    """The visitor is in this process, so its forked children hold both ends of the socket."""

    def visit():
        (address,) = addresses_of(Running.find(os.getpid()), listening_addresses())
        with socket.socket(socket.AF_UNIX) as visitor, contextlib.suppress(ConnectionError):
            visitor.connect(f"\0{address}")
            visitor.sendall(b"record\n")
            time.sleep(chance.random() / 10)
            visitor.sendall(chance.choice([b"stop\n", b"rubbish"]))
            while visitor.recv(1 << 20):
                pass

    gilmon.arm()
    try:
        with beside(visit, "visitor"):
            yield
    finally:
        arming._disarm()


@contextlib.contextmanager
def monitored_and_read():
    with (
        gilmon.monitor(threshold=None, max_bytes=1 << 20) as monitor,
        beside(monitor.totals, "scraper", pause=0.02),
    ):
        yield


def one_round(chance, number):
    def sometimes(share):
        # The first round uses every tool, so that what one sets up once, such as memray's pipe, is
        # there before growth is measured.
        return chance.random() < share or number == 0

    with contextlib.ExitStack() as stack:
        trace = gilmon.trace(
            profiler=None, calls=sometimes(0.2), hang_after=600, experiments=sometimes(0.3)
        )
        tools = [lambda: trace]
        if sometimes(0.3):
            tools.append(monitored_and_read)
        if sometimes(0.2) and importlib.util.find_spec("memray"):
            import memray

            destination = memray.FileDestination("memray.bin", overwrite=True)
            tools.append(lambda: memray.Tracker(destination=destination))
        if sometimes(0.3):
            tools.append(lambda: armed_and_visited(random.Random(f"{seed} {number}")))
        chance.shuffle(tools)
        for tool in tools:
            stack.enter_context(tool())
        if sometimes(0.3):
            gilmon.listen(lambda *event: None)
            stack.callback(gilmon.listen, None)
        stack.callback(sys.setswitchinterval, 0.005)
        sys.setswitchinterval(chance.choice([1e-6, 1e-4, 0.005]))
        for index in range(3):
            own = random.Random(f"{seed} {number} {index}")
            stack.enter_context(beside(lambda own=own: act_at_random(own), f"actor-{index}"))
        # Experiments begin only after a survey of many steps.
        for _ in range(80 * trace._options.experiments):
            time.sleep(0.004)
            trace.step()
        for _ in range(chance.randrange(8)):
            act_at_random(chance)
            trace.step()
            with not_forking:
                fork()
    report = gilmon.load("trace.json").to_dict()
    waited = sum(thread["waited_ms"] for thread in report["threads"] if thread["victim"])
    culprits = [*report["holders"], *report["pauses"]]
    blamed = sum(culprit["caused_wait_ms"] for culprit in culprits) + report["handoff_ms"]
    assert abs(waited - blamed) < 0.01, (waited, blamed)


def main():
    faulthandler.enable()
    warnings.simplefilter("ignore", DeprecationWarning)
    chance, began, rounds = random.Random(seed), time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < seconds or rounds < 4:
        faulthandler.dump_traceback_later(100, exit=True)
        one_round(chance, rounds)
        rounds += 1
        late = resources()
        if elapsed < seconds / 4 or rounds <= 2:
            early = late
    say({"rounds": rounds, "early": early, "late": late})
    # And it ends with a trace running and daemon threads fighting for the GIL.
    gilmon.trace("last.json", profiler=None).start()
    for action in (lambda: busy(60), lambda: [holding.usleep(100) for _ in range(10**6)]):
        threading.Thread(target=action, daemon=True).start()
    threading.Thread(target=asyncio.run, args=(keep_turning(),), daemon=True).start()
    time.sleep(0.05)


main()
