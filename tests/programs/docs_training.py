"""Stands for the reader's own training code in the manual's examples."""

import os
import sys
import time

import torch
from staging import beside, holding

model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.randn(80, 16), batch_size=4)


def train_step(batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    time.sleep(0.002)


if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    with beside(lambda: "--fixed" in sys.argv or holding.usleep(20_000), pause=0.005):
        for batch in loader:
            train_step(batch)
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
