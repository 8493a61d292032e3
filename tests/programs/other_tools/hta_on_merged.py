from hta.trace_analysis import TraceAnalysis
from staging import say

say(
    [
        TraceAnalysis(trace_dir=name).get_temporal_breakdown(visualize=False).to_json()
        for name in ("plain", "merged")
    ]
)
