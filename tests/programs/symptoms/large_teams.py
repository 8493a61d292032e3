"""`large_teams.py THREADS`: two threads run torch's ops, each with a team of that size."""

import os
import sys
import time

import torch
from staging import beside, say

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.set_num_threads(int(sys.argv[1]))
model, inputs = torch.nn.Linear(512, 512), torch.ones(128, 512)
optimizer, times = torch.optim.SGD(model.parameters(), lr=0), []
with beside(lambda: torch.tanh(inputs), "evaluator", 0.001):
    end = time.perf_counter() + 2
    while (began := time.perf_counter()) < end:
        model(inputs).tanh().sum().backward()
        optimizer.step()
        times.append(time.perf_counter() - began)
say(len(times))
