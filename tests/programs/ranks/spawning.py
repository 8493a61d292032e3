import os
import time

import torch


def main(rank):
    torch.distributed.init_process_group(
        "gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        time.sleep(0.05 * rank)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
