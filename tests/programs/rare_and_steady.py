"""Stands for the reader's training code. One line stalls every step, and costs most in all. Another
stalls two steps, and makes them the slowest."""

import threading
import time

import torch
from staging import LONG_US, holding

weights = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weights], lr=0.1)
loader = range(20)


def log(step):
    time.sleep(0.001)
    holding.usleep(LONG_US // 4)  # STEADY
    if step in (7, 15):
        holding.usleep(LONG_US)  # RARE


def train_step(step):
    logger = threading.Thread(target=log, args=(step,), name="logger")
    logger.start()
    while logger.is_alive():
        time.sleep(0.001)
    optimizer.step()
