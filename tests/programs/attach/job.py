"""DDP with a DataLoader worker for each epoch, without end. It knows nothing of
gilmon. Under torchrun, or by itself with torch.multiprocessing.spawn."""

import os
import time

import torch
import torch.distributed as dist
from staging import beside, holding


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.randn(4, 8)


def hog():
    if not os.path.exists("stick"):
        holding.usleep(60_000)  # CULPRIT


def main(rank, rendezvous):
    dist.init_process_group("gloo", rendezvous, world_size=2, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(
        Batches(), batch_size=None, num_workers=1, multiprocessing_context="fork"
    )
    with beside(lambda: rank and hog(), "hog", 0.03):
        while True:
            for batch in loader:
                if rank and os.path.exists("stick"):
                    open("stuck", "w").close()
                    time.sleep(1000)
                model(batch).sum().backward()
                optimizer.step()
            if rank:
                open("ready", "w").close()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), None)
    else:
        torch.multiprocessing.spawn(main, (f"file://{os.getcwd()}/store",), 2)
