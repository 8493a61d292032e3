"""Long imports, and then a short time in which the main thread is kept waiting."""

import time

import torch  # noqa: F401
from staging import beside, holding

with beside(lambda: holding.usleep(30_000), pause=0.001):
    for _ in range(20):
        time.sleep(0.002)
