import hashlib
import sys

import torch
from slow_dataset import Slow, pin_to_one_core

import gilmon


class Hashing(Slow):
    """It works without the GIL, so the feeder has no waits that noise could put on the path."""

    def __getitem__(self, index):
        hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)
        return index


if __name__ == "__main__":
    with gilmon.trace() as t:
        for _ in torch.utils.data.DataLoader(
            Hashing(),
            num_workers=2,
            worker_init_fn=pin_to_one_core,
            multiprocessing_context=sys.argv[1],
        ):
            t.step()
