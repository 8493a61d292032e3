import gzip
import json

import pytest
from support import made_up, public_traces, reports
from support.sandbox import PROGRAMS


@public_traces.needed
def test_holistic_trace_analysis_finds_the_same_in_merged_traces(box):
    (box / "plain").mkdir()
    for rank in (0, 1):
        source = public_traces.FOLDER / f"2023_nccl_rank{rank}.json.gz"
        text = gzip.decompress(source.read_bytes())
        (box / f"plain/trace.rank{rank}.json").write_bytes(text)
        made_up.write(box / "gil.json", public_traces.recording_for(json.loads(text)))
        box.gilmon("merge", source, "gil.json", "-o", f"merged/trace.rank{rank}.json")
    result = box.python(PROGRAMS / "other_tools/hta_on_merged.py")
    assert result.json[0] == result.json[1]


def test_holistic_trace_analysis_reads_a_trace_of_ours(box):
    box.env |= {"RANK": "1", "WORLD_SIZE": "2"}
    result = box.python(PROGRAMS / "other_tools/hta_on_ours.py")
    assert result.json[0] == [1]
    assert {"aten::sin", "GIL wait"} <= set(result.json[1])


@pytest.mark.thorough
def test_a_compiled_optimizer_keeps_its_graphs(box):
    result = box.python(PROGRAMS / "other_tools/compiled_optimizer.py")
    assert result.json[0] == result.json[1] > 0


def test_the_native_core_loads_after_torch_has_taken_the_static_tls(box):
    box.python(PROGRAMS / "other_tools/static_tls.py")
    assert box.report()["verdict"] == "contended"


@pytest.mark.parametrize("order", ["tracker, trace", "trace, tracker"])
def test_beside_memray(box, order):
    result = box.python(PROGRAMS / "other_tools/beside_memray.py", order)
    assert result.json >= 3
    assert reports.share(box.report("trace.json", "--victim", "victim")) >= 0.9
