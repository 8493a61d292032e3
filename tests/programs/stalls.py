"""Stalls with a known answer: `stalls.py NAME [fixed]`. The line to blame is marked.

Each case sets itself up and returns the arguments of `staging.stall`. With `fixed` it follows the
advice that the report gives for it.
"""

import concurrent.futures
import ctypes
import fcntl
import gc
import hashlib
import json
import mmap
import os
import pickle
import random
import re
import resource
import sys
import threading
import time

from staging import beside, holding, say, stall

import gilmon

BLOB = bytes(4 << 20)
SUMMED = 1 << (17 if "calls" in sys.argv else 22)


def without_huge_pages():
    """They are freed, and copied by a fork, too quickly to stall anyone."""
    ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE


def blocking_call(fixed):
    libc = ctypes.CDLL(None) if fixed else holding

    def act():
        hashlib.sha256(BLOB).digest()
        libc.usleep(30_000)  # CULPRIT

    return act, 10


def full_pipe(fixed):
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.close(writer)
        while os.read(reader, 1 << 16):
            time.sleep(0.002)
        os._exit(0)

    def act():
        holding.write(writer, BLOB, 1 << 20)  # CULPRIT

    return act, 8


def brief_holds(fixed):
    """Shorter than the switch interval, so the GIL is released on an innocent line."""
    numbers = [random.Random(seed).random() for seed in range(15_000)]

    def act():
        sorted(numbers)  # CULPRIT

    return act, 300, 0.002


def holds_between_samples(fixed):
    def act():
        holding.usleep(100)  # CULPRIT

    return act, 3000, 0.0002


def json_parse(fixed):
    text = json.dumps([index / 7 for index in range(300_000)])
    pieces = [json.dumps([index / 7 for index in range(1000)])] * 300

    def act():
        for piece in pieces if fixed else [text]:
            json.loads(piece)  # CULPRIT

    return act, 6


def pickle_plan(fixed):
    plan = [{"key": f"layer{index}", "shape": [index, 64]} for index in range(100_000)]
    gc.collect()

    def act():
        pickle.dumps(plan)  # CULPRIT

    return act, 6


def backtrack():
    return re.match("(a+)+b", "a" * 20) is None  # CULPRIT


def regex(fixed):
    if not fixed:
        return backtrack, 5
    pool = concurrent.futures.ProcessPoolExecutor(1)
    pool.submit(int).result()
    return lambda: pool.submit(backtrack).result(), 5


def collection(fixed):
    gc.disable()
    kept = [[[index] for index in range(1_500_000)]]
    gc.enable()
    gc.collect()
    if fixed:
        gc.freeze()

    def act():
        kept.append([[] for _ in range(20_000)])  # CULPRIT
        del kept[1:-2]  # CULPRIT too: freeing them stalls the victim.

    return act, 110


def growing_heap(fixed):
    kept = []
    if fixed:
        gc.set_threshold(700, 10, 1000)

    def act():
        kept.append([[] for _ in range(20_000)])  # CULPRIT

    return act, 100


def sort_of_numpy_floats(fixed):
    import numpy as np

    numbers = list(np.random.default_rng(0).random(300_000))

    def act():
        sorted(numbers)  # CULPRIT

    return act, 6


def fork(fixed):
    without_huge_pages()
    ballast = bytearray(b"x") * (1 << 30)

    def act():
        # The victim must be waiting by the fork, or a page fault stops it before the GIL does.
        if (child := holding.usleep(1200) or os.fork()) == 0:  # CULPRIT
            os._exit(ballast[0])
        os.waitpid(child, 0)

    # On busy cores the victim misses some of them.
    return act, 24


def new_workers(fixed):
    import torch

    without_huge_pages()
    ballast = bytearray(b"x") * (1 << 30)
    loader = torch.utils.data.DataLoader(
        ballast, sampler=[0], num_workers=1, persistent_workers=fixed
    )
    list(loader)
    return lambda: list(loader), 6


def checksum():
    return sum((byte * 31) ^ (byte >> 3) for byte in BLOB[:SUMMED])  # CULPRIT


def convoy(fixed):
    if fixed:
        sys.setswitchinterval(0.0002)
    return checksum, 3


def convoy_of_long_turns(fixed):
    """On busy cores any holder loses a time slice now and then, which is about as long as 5 ms."""
    sys.setswitchinterval(0.025)
    return convoy(fixed)


def convoy_in_a_process(fixed):
    if not fixed:
        return checksum, 3
    pool = concurrent.futures.ProcessPoolExecutor(1)
    pool.submit(int).result()
    return lambda: pool.submit(checksum).result(), 3


def large_free(fixed):
    """The last reference goes away on a line that makes no call."""
    without_huge_pages()
    size, rounds = 128 << 20, 6
    # Filled before the recording: that takes a virtual machine so long, and so unevenly, that it
    # would decide what share of the time the stalls are.
    buffers = [b"x" * size] * (rounds + 1) if fixed else [b"x" * size for _ in range(rounds)]

    def act():
        del buffers[-1]  # CULPRIT

    return act, rounds


def shared_tensor_free(fixed):
    import torch

    size, kept = 128 << 20, {}

    def act():
        descriptor = os.memfd_create("batch")
        os.ftruncate(descriptor, size)
        storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)
        os.close(descriptor)
        kept[0] = torch.empty(0, dtype=torch.uint8).set_(storage).fill_(1)
        del storage
        del kept[0]  # CULPRIT

    return act, 6


def shared_descriptors(fixed):
    import torch

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    descriptor, kept = os.memfd_create("batch"), []
    os.ftruncate(descriptor, mmap.PAGESIZE)
    if fixed:
        os.close(fcntl.fcntl(2, fcntl.F_DUPFD, 4000))

    def act():
        kept.append(torch.UntypedStorage._new_shared_fd_cpu(descriptor, mmap.PAGESIZE))  # CULPRIT

    return act, 2100, 0.0003


def tensor_tolist(fixed):
    import torch

    scores = torch.rand(1_000_000)

    def act():
        scores.sort()
        scores.tolist()  # CULPRIT

    return act, 6


def hdf5_write(fixed):
    import h5py
    import numpy as np

    file = h5py.File("data.h5", "w")
    strings = np.array([f"sample {index}" for index in range(100_000)], object)
    dataset = file.create_dataset("names", strings.shape, h5py.string_dtype())

    def act():
        dataset[:] = strings  # CULPRIT

    return act, 5


def torch_save(fixed):
    import torch

    state = {"order": list(range(500_000))}

    def act():
        torch.save(state, "checkpoint.pt")  # CULPRIT

    return act, 3


def decoy():
    """The thread that holds the GIL longest does so while nobody wants it."""
    thread = threading.Thread(
        target=lambda: (time.sleep(0.05), holding.usleep(900_000)), name="decoy"
    )
    thread.start()
    thread.join()
    interrupted = []
    late = stall(lambda: interrupted.append(holding.usleep(20_000)), 25)  # CULPRIT
    say({"late_ms": sum(ms for ms in late if ms > 5), "interrupted": any(interrupted)})


def ordinary_lock():
    lock = threading.Lock()

    def hog():
        with lock:
            time.sleep(0.05)

    with beside(hog, pause=0.01):
        for _ in range(100):
            with lock:
                time.sleep(0.003)


def one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    data = BLOB * 8
    with beside(lambda: hashlib.sha256(data).digest()):
        for _ in range(25):
            hashlib.pbkdf2_hmac("sha256", b"key", b"salt", 60_000)


if __name__ == "__main__":
    case = globals()[sys.argv[1]]
    arguments = case("fixed" in sys.argv) if case.__code__.co_argcount else None
    with gilmon.trace(profiler=None, calls="calls" in sys.argv):
        stall(*arguments) if arguments else case()
