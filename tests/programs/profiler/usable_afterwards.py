import torch
from staging import say
from torch.profiler import profile

import gilmon

x = torch.ones(64)

theirs = profile()
with gilmon.trace(profiler=theirs):
    x.sin()
theirs.export_chrome_trace("later.json")
try:
    gilmon.trace(profiler=theirs).start()
except gilmon.GilmonError as error:
    say([[event.key for event in theirs.key_averages()], str(error)])
