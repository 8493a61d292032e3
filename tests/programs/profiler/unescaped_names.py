import torch
from torch.profiler import record_function

import gilmon

x = torch.ones(64)

with gilmon.trace():
    with record_function('say "hi", or [bold]not'):
        x.sin()
    raise ValueError
