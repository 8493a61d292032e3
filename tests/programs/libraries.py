"""Stalls in real libraries: `libraries.py NAME [fixed]`. The line to blame is marked.

Each case sets itself up and returns the arguments of `staging.stall`. With `fixed` it follows the
advice that the report gives for it.
"""

import gc
import importlib
import io
import math
import mmap
import os
import queue
import random
import re
import sys
import threading
import time

from staging import stall

import gilmon

WORDS = [f"w{index}" for index in range(1000)]


def word_tokenizer():
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def encode(fixed):
    tokenizer, text = word_tokenizer(), " ".join(WORDS * 50)
    if fixed:
        return lambda: tokenizer.encode_batch([text]), 4
    return lambda: len(tokenizer.encode(text)), 4  # CULPRIT


def decode(fixed):
    tokenizer, ids = word_tokenizer(), list(range(1000)) * 400
    if fixed:
        return lambda: tokenizer.decode_batch([ids]), 4
    return lambda: tokenizer.decode(ids), 4  # CULPRIT


def tolist(fixed):
    import torch

    values = torch.rand(2_000_000)
    return lambda: values.numpy() if fixed else values.tolist(), 4  # CULPRIT


def tobytes(fixed):
    import numpy as np

    values = np.ones(12_000_000)
    return lambda: (values.copy(), values.data) if fixed else values.tobytes(), 5  # CULPRIT


def loadtxt(fixed):
    import numpy as np
    import pandas as pd

    text = "1.5,2.5,3.25,4\n" * 300_000
    if fixed:
        return lambda: pd.read_csv(io.BytesIO(text.encode())), 4
    return lambda: np.loadtxt(text.splitlines(), delimiter=","), 4  # CULPRIT


def sort(fixed):
    import numpy as np

    numbers = [random.random() for _ in range(400_000)]
    if fixed:
        return lambda: np.sort(numbers), 4
    return lambda: sorted(numbers), 4  # CULPRIT


def numba_kernel(fixed):
    import numba

    @numba.njit("float64(int64)", nogil=fixed)
    def spiral(count):
        total = 0.0
        for index in range(count):
            total += math.sqrt(index + total % 3)
        return total

    return lambda: float(spiral(3_000_000)), 5  # CULPRIT


def cython_loop(fixed):
    import summing

    return lambda: (summing.released if fixed else summing.roots)(30_000_000), 5  # CULPRIT


def pybind11_method(fixed):
    import bound

    mill = bound.Mill()
    return lambda: mill.grind(30_000_000), 5  # CULPRIT


def slow_destructor(fixed):
    import bound

    sack = None

    def act():
        nonlocal sack
        sack = bound.Sack()  # CULPRIT

    return act, 6


def freed_argument(fixed):
    """Both calls release the GIL. libc is made to give the pages back without `munmap`."""
    import ctypes
    import zlib

    m_trim_threshold, m_mmap_threshold, pr_set_thp_disable = -1, -3, 41
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, 0)
    libc.mallopt(m_mmap_threshold, 32 << 20)
    libc.prctl(pr_set_thp_disable, 1, 0, 0, 0)
    zeros = os.open("/dev/zero", os.O_RDONLY)

    def act():
        zlib.crc32(os.read(zeros, 30 << 20))  # CULPRIT

    return act, 60


def finalizer(fixed):
    numbers = [random.random() for _ in range(200_000)]

    class Shard:
        def __del__(self):
            if not fixed:
                numbers.copy().sort()  # CULPRIT

    def act():
        shard = Shard()
        shard.itself = shard
        del shard
        gc.collect(0)

    return act, 8


def late_import(fixed):
    def act():
        importlib.import_module("torch")  # CULPRIT

    if fixed:
        act()
    return act, 1


def mapped_file(fixed, is_cold=True):
    # A hold within one scheduler slice makes no wait, if the victim wakes on the same core.
    size, descriptor = (8 if is_cold else 64) << 20, os.open("records", os.O_RDWR | os.O_CREAT)
    os.write(descriptor, os.urandom(size))
    os.fsync(descriptor)
    view = mmap.mmap(descriptor, size, prot=mmap.PROT_READ)
    view.madvise(mmap.MADV_RANDOM)

    def act():
        if is_cold:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.pread(descriptor, size, 0) if fixed else view.find(b"never there")  # CULPRIT
        view.madvise(mmap.MADV_DONTNEED)

    return act, 6


def work_on_a_cold_file(fixed):
    """It faults all along, and yet its time goes to computing."""
    size, descriptor = 128 << 10, os.open("records", os.O_RDWR | os.O_CREAT)
    os.write(descriptor, b"a" * size)
    os.fsync(descriptor)
    view, pattern = mmap.mmap(descriptor, size, prot=mmap.PROT_READ), re.compile(b"a{1,900}b")
    view.madvise(mmap.MADV_RANDOM)

    def act():
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        pattern.search(view)  # CULPRIT
        view.madvise(mmap.MADV_DONTNEED)

    return act, 2


def cached_file(fixed):
    return mapped_file(fixed, is_cold=False)


def polling(fixed):
    results = queue.Queue()

    def act():
        threading.Timer(0.15, results.put, [1]).start()
        while not fixed and results.empty():  # CULPRIT
            pass
        results.get()

    return act, 4


def draining(fixed):
    """It asks without waiting, and there is always an item."""
    items = queue.Queue()
    items.queue.extend(range(600_000))

    def act():
        for _ in range(150_000):
            items.get_nowait()  # CULPRIT

    return act, 4


def counting(fixed):
    """Like polling it is a tight loop with a test in it, but it does work."""

    def act():
        total, end = 0, time.perf_counter() + 0.15
        while time.perf_counter() < end:
            for number in range(200):
                if number % 3:
                    total += number * number  # CULPRIT

    return act, 4


def summary_writer(fixed):
    import torch
    from torch.utils.tensorboard import SummaryWriter

    side = 32 if fixed else 384
    board, image = SummaryWriter("runs"), torch.rand(3, side, side)
    return lambda: (board.add_image("sample", image), board.flush()), 4


def async_save(fixed):
    import torch
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    os.environ["MASTER_ADDR"] = "127.0.0.1"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    state = {"model": {f"layer{index}": torch.ones(8) for index in range(1500)}}
    kind = AsyncCheckpointerType.PROCESS if fixed else AsyncCheckpointerType.THREAD

    class Uncopied:
        """The caller's copy of the tensors costs the same either way, and would blur the gain."""

        should_synchronize_after_execute = False

        def stage(self, state):
            return state

    def act():
        options = {"async_checkpointer_type": kind, "async_stager": Uncopied()}
        checkpoint.async_save(state, checkpoint_id="saved", **options).result()

    act()
    gc.freeze()
    return act, 2


if __name__ == "__main__":
    sys.path.append(os.getcwd())
    arguments = globals()[sys.argv[1]]("fixed" in sys.argv)
    with gilmon.trace(profiler=None):
        stall(*arguments)
