import gzip
import json

import pytest
from support import made_up, public_traces, reports


@public_traces.needed
def test_holistic_trace_analysis_finds_the_same_in_merged_traces(box):
    (box / "plain").mkdir()
    for rank in (0, 1):
        source = public_traces.FOLDER / f"2023_nccl_rank{rank}.json.gz"
        text = gzip.decompress(source.read_bytes())
        (box / f"plain/trace.rank{rank}.json").write_bytes(text)
        made_up.write(box / "gil.json", public_traces.recording_for(json.loads(text)))
        box.gilmon("merge", source, "gil.json", "-o", f"merged/trace.rank{rank}.json")
    result = box.run("""
        from hta.trace_analysis import TraceAnalysis
        say([TraceAnalysis(trace_dir=name).get_temporal_breakdown(visualize=False).to_json() for name in ("plain", "merged")])
    """)
    assert result.json[0] == result.json[1]


def test_holistic_trace_analysis_reads_a_trace_of_ours(box):
    box.env |= {"RANK": "1", "WORLD_SIZE": "2"}
    result = box.run("""
        import torch
        with gilmon.trace("traces/trace.json"):
            torch.ones(3).sin()
            stall(lambda: holding.usleep(30_000))
        from hta.trace_analysis import TraceAnalysis
        loaded = TraceAnalysis(trace_dir="traces").t
        say([list(loaded.traces), loaded.symbol_table.get_sym_table()])
    """)
    assert result.json[0] == [1]
    assert {"aten::sin", "GIL wait"} <= set(result.json[1])


def test_a_compiled_optimizer_keeps_its_graphs(box):
    result = box.run("""
        import torch
        def graphs():
            torch._dynamo.reset()
            made, weight = [], torch.ones(4, requires_grad=True)
            weight.grad = torch.ones(4)
            optimizer = torch.optim.Adam([weight])
            step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: made.append(1) or graph)
            step(), step()
            return len(made)
        untraced = graphs()
        with gilmon.trace(profiler=None):
            say([untraced, graphs()])
    """)
    assert result.json[0] == result.json[1] > 0


def test_the_native_core_loads_after_torch_has_taken_the_static_tls(box):
    box.run("""
        import torch
        assert "gilmon._native" not in sys.modules
        with gilmon.trace(profiler=None):
            stall(lambda: holding.usleep(30_000))
    """)
    assert box.report()["verdict"] == "contended"


@pytest.mark.parametrize("order", ["tracker, trace", "trace, tracker"])
def test_beside_memray(box, order):
    result = box.run(f"""
        import memray
        tracker, trace = memray.Tracker("memray.bin", native_traces=True), gilmon.trace()
        with {order}:
            stall(lambda: (bytearray(3 << 20), holding.usleep(30_000)), 3)  # CULPRIT
        say(sum(record.size >= 3 << 20 for record in memray.FileReader("memray.bin").get_allocation_records()))
    """)
    assert result.json >= 3
    assert reports.share(box.report("trace.json", "--victim", "victim")) >= 0.9
