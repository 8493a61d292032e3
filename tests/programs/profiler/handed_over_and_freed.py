import gc
import weakref

import torch
from staging import say
from torch.profiler import profile

import gilmon

x = torch.ones(64)
theirs = profile()
with gilmon.trace(profiler=theirs):
    x.sin()
theirs = weakref.ref(theirs)
gc.collect()
say(theirs() is None)
