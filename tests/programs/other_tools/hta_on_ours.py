import torch
from staging import holding, say, stall

import gilmon

with gilmon.trace("traces/trace.json"):
    torch.ones(3).sin()
    stall(lambda: holding.usleep(30_000))
from hta.trace_analysis import TraceAnalysis

loaded = TraceAnalysis(trace_dir="traces").t
say([list(loaded.traces), loaded.symbol_table.get_sym_table()])
