"""Programs to attach to: `target.py SCENARIO [arm | monitor] [undumpable] [as-nobody]`.

Each makes the file "ready". Those that end by themselves then wait for the file "go".
"""

import atexit
import ctypes
import gc
import hashlib
import os
import queue
import random
import sys
import threading
import time

from staging import LONG_US, beside, busy, holding, say, stall

SCENARIO, OPTIONS = sys.argv[1], sys.argv[2:]


def start(target, name, *args):
    thread = threading.Thread(target=target, name=name, args=args, daemon=True)
    thread.start()
    return thread


def ready():
    open("ready", "w").close()


def until(name):
    while not os.path.exists(name):
        time.sleep(0.01)


def on_cue():
    ready()
    until("go")


def culprit():
    holding.usleep(LONG_US)  # CULPRIT


def stalls(action, rounds):
    say(sum(late for late in stall(action, rounds) if late > 20))


def decoy():
    """The longest hold keeps nobody waiting."""
    on_cue()
    holding.usleep(5 * LONG_US)
    stalls(culprit, 4)


def crowd():
    for _ in range(200):
        start(threading.Event().wait, "idle")
    on_cue()
    stalls(culprit, 4)


def cold_waiter():
    """It has not had the GIL since we attached, and hides among idle threads."""
    reader, writer = os.pipe()
    sleeper = start(os.read, "sleeper", reader, 1)
    for _ in range(800):
        start(threading.Event().wait, "idle")
    on_cue()
    os.dup2(writer, 9)
    holding.system(b"sleep 0.05; echo >&9; sleep 0.4")  # CULPRIT
    sleeper.join()
    time.sleep(0.1)


def native():
    numbers = [random.random() for _ in range(600_000)]

    def work():
        sorted(numbers)  # CULPRIT

    on_cue()
    stalls(work, 5)


def python():
    def work():
        total = 1
        for number in range(4_000_000):  # CULPRIT
            total = (total * 3 + number) % 1001 ^ number >> 3  # CULPRIT

    on_cue()
    stall(work, 3)


def collector():
    heap = [[] for _ in range(3_000_000)]
    gc.collect()
    on_cue()
    stall(gc.collect, 6)
    del heap


def innocent():
    """As busy as a culprit, but without the GIL."""
    data = bytes(50_000_000)
    on_cue()
    stall(lambda: hashlib.sha256(data), 8)


def names():
    """An instance keeps its attributes in one of several ways."""

    class Roomy(threading.Thread):
        def __init__(self, **arguments):
            for index in range(100):
                setattr(self, f"field{index}", index)
            super().__init__(**arguments)

    def tick():
        while True:
            busy(0.01)
            time.sleep(0.01)

    start(tick, "plain")
    vars(start(tick, "with a dict"))
    start(tick, "before").name = "after"
    start(tick, "\x1b[2J[bold]名前🧵")
    Roomy(target=tick, name="roomy", daemon=True).start()
    ready()
    threading.Event().wait()


def steady():
    with beside(culprit, pause=0.02):
        ready()
        while not os.path.exists("stop"):
            time.sleep(0.001)


def chain():
    """The main thread waits for one that waits for the GIL."""
    asked, answers = queue.Queue(), queue.Queue()

    def serve():
        while asked.get():
            time.sleep(0.002)
            answers.put(1)

    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    for _ in range(100):
        optimizer.step()
    start(serve, "prefetch")
    with beside(lambda: holding.usleep(50_000), pause=0.001):  # CULPRIT
        ready()
        while True:
            asked.put(1)
            answers.get()
            optimizer.step()


def stuck():
    def hold():
        time.sleep(0.05)
        holding.creat(b"ready", 0o600)
        holding.sleep(1000)  # CULPRIT

    start(hold, "worker")
    while True:
        time.sleep(0.001)


def deadlock():
    first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def take(mine, theirs):
        with mine:
            both.wait()
            with theirs:
                pass

    start(take, "saver", first, second)
    start(take, "loader", second, first)
    time.sleep(0.3)
    ready()
    while True:
        time.sleep(0.01)


def asleep():
    for _ in range(30):
        start(threading.Event().wait, "idle")
    ready()
    os.read(os.pipe()[0], 1)  # WAITS


def execs():
    on_cue()
    stall(culprit, 2)
    os.execvp("sleep", ["sleep", "1000"])


def execs_python():
    on_cue()
    stall(culprit, 2)
    os.execv(sys.executable, [sys.executable, __file__, "steady"])


def corrupt():
    """Its threads' states lead in a circle, and to places where there is nothing."""
    api = ctypes.pythonapi
    api.PyInterpreterState_Get.restype = api.PyThreadState_New.restype = ctypes.c_void_p
    interpreter = api.PyInterpreterState_Get()
    states = [api.PyThreadState_New(ctypes.c_void_p(interpreter)) for _ in range(3)]
    junk = (ctypes.c_uint64 * 4096)()
    chance = random.Random(1)
    places = [ctypes.addressof(junk), id(culprit.__code__), id("text"), 2**63, 1, *states]

    def scramble():
        junk[:] = [chance.choice(places) for _ in junk]
        for state in states:
            words = (ctypes.c_uint64 * 20).from_address(state)
            words[3:] = [chance.choice(places) for _ in range(17)]

    with beside(culprit, pause=0.02), beside(scramble, "scrambler", 0.01):
        (ctypes.c_uint64 * 2).from_address(states[0])[1] = states[-1]
        ready()
        while True:
            time.sleep(0.001)


def fleeting_waiter():
    """A thread waits, has the GIL for an instant and is gone. Then nobody waits."""
    import _thread

    on_cue()
    for _ in range(10):
        _thread.start_new_thread(int, ())
        holding.usleep(4000)
        time.sleep(0.05)
        busy(0.15)


def slow_exit():
    on_cue()
    stall(culprit, 2)


def child():
    stall(culprit, 2)
    time.sleep(0.1)


def late_child():
    """Gives whoever follows its parent the time to find it."""
    time.sleep(1.5)
    child()


def family():
    import multiprocessing

    on_cue()
    process = multiprocessing.get_context(OPTIONS[0]).Process(target=late_child, name="kid")
    process.start()
    process.join()
    say(process.exitcode)


def daemon():
    """Closes every descriptor, and opens others in their places."""
    os.closerange(3, 1024)
    files = [open(f"own{index}", "w") for index in range(8)]  # noqa: SIM115
    steady()
    for file in files:
        file.write("mine")
        file.close()


def counting():
    """Tells its size whenever it is asked to."""

    def size():
        with open("/proc/self/status") as file:
            fields = dict(line.split(":", 1) for line in file)
        kinds = int(fields["RssAnon"].split()[0]), int(fields["Threads"])
        return [*kinds, len(os.listdir("/proc/self/fd"))]

    ready()
    while not os.path.exists("stop"):
        time.sleep(0.001)
        if os.path.exists("ask"):
            os.unlink("ask")
            say(size())


if __name__ == "__main__":
    if SCENARIO == "slow_exit":
        atexit.register(time.sleep, 1)  # It runs after gilmon's handler.
    if {"arm", "monitor"} & {*OPTIONS}:
        import gilmon

        prepare = gilmon.arm if "arm" in OPTIONS else lambda: gilmon.monitor(threshold=None)
        prepare()
    if "as-nobody" in OPTIONS:
        os.chmod(".", 0o777)
        os.setuid(65533)
    if "undumpable" in OPTIONS:
        holding.prctl(4, 0)
    globals()[SCENARIO]()
