import sys

import torch
from torch.profiler import profile, record_function

import gilmon

PROFILERS = {
    "plain": profile,
    "autograd": torch.autograd.profiler.profile,
    "with_stack": lambda: profile(with_stack=True),
}
x = torch.ones(64)

with gilmon.trace(calls=True):
    x.cos()
    region = record_function("open across the change").__enter__()
    with PROFILERS[sys.argv[1]]() as theirs:
        x.sin()
        region.__exit__(None, None, None)
    theirs.export_chrome_trace("theirs.json")
