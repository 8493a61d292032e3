import torch
from hogged_training import train

schedule = torch.profiler.schedule(wait=2, warmup=1, active=3, repeat=1)
with torch.profiler.profile(schedule=schedule) as theirs:
    for step in range(20):
        train(step)
        theirs.step()
theirs.export_chrome_trace("theirs.json")
