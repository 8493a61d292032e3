import torch
from staging import beside, holding, stall
from torch.profiler import profile, schedule, tensorboard_trace_handler

import gilmon

x = torch.ones(64)

theirs = profile(
    schedule=schedule(wait=1, warmup=1, active=2, repeat=2),
    with_stack=True,
    on_trace_ready=tensorboard_trace_handler("board", use_gzip=True),
)
with gilmon.trace(profiler=theirs, calls=True) as t, beside(int, "bystander", 0.001):
    for _ in range(9):
        x.sin()
        stall(lambda: holding.usleep(25_000))  # CULPRIT
        t.step()
