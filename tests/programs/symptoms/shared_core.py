import sys

import torch
from slow_dataset import Slow, pin_to_one_core

import gilmon

if __name__ == "__main__":
    with gilmon.trace() as t:
        for _ in torch.utils.data.DataLoader(
            Slow(),
            num_workers=2,
            worker_init_fn=pin_to_one_core,
            multiprocessing_context=sys.argv[1],
        ):
            t.step()
