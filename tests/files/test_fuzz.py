"""Reading a damaged file gives a report or a GilmonError, and mild damage is read."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import made_up_spool
from support.fuzzing import fuzzing

import gilmon
from gilmon.merging import merge
from gilmon.traces import byte_stream
from gilmon.traces.chrome.reader import JsonTrace

DATA = Path(__file__).parents[1] / "data"
TOKENS = [
    b'"',
    b"\\",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b"-",
    b"null",
    b"1e400",
    b"9" * 25,
    b"\xff" * 8,
    bytes(8),
]
edits = st.lists(
    st.tuples(
        st.integers(0, 10**6),
        st.integers(0, 9),
        st.sampled_from(TOKENS) | st.binary(max_size=8),
        st.booleans(),
    ),
    min_size=1,
    max_size=6,
)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def use(path, scratch):
    """True if it was read."""
    with contextlib.suppress(gilmon.GilmonError):
        report = gilmon.load(path)
        assert report.to_dict()["format"] == 1
        assert str(report)
        assert report.in_full()
        assert report._repr_html_()
        assert len(report.tables()) == 4
        with contextlib.suppress(gilmon.GilmonError):  # It may be too short.
            part = gilmon.load(path, between=(0.02, 0.08))
            assert str(part)
            assert len(part.tables()) == 4
        merge([path, DATA / "v1.json"], scratch / "merged.pftrace")
        merge([path], scratch / "merged.json")
        assert json.loads((scratch / "merged.json").read_bytes())
        return True
    return False


@pytest.mark.thorough(after=5)
@pytest.mark.parametrize(
    "name",
    [
        "v1.json",
        "v1.pftrace",
        "v1-killed.json.spool-1/main.gil",
        "v2-folded.json",
        "v2-blocks.json.spool-1/main.gil",
        "v2-pauses.json",
        "v2-pauses.json.spool-1/main.gil",
        "v2-loops.json",
        "v2-loops.json.spool-1/main.gil",
    ],
)
def test_damaged_bytes(tmp_path, name):
    shutil.copytree(DATA, tmp_path / "data")
    were_read = []

    @fuzzing
    @given(edits=edits)
    @example(edits=[((DATA / name).read_bytes().rindex(b"work"), 0, b"\xff", True)])
    def damage(edits):
        data = bytearray((DATA / name).read_bytes())
        for position, removed, inserted, overwrite in edits:
            start = position % len(data)
            data[start : start + (len(inserted) if overwrite else removed)] = inserted
        (tmp_path / "data" / name).write_bytes(data)
        was_read = use(tmp_path / "data" / name.partition("/")[0], tmp_path)
        were_read.extend([was_read] * (data != (DATA / name).read_bytes()))

    damage()
    assert any(were_read)
    assert not all(were_read)


@fuzzing
@given(st.data())
def test_a_wrong_value_in_one_of_the_slices_never_costs_the_rest(tmp_path, data):
    trace = json.loads((DATA / "v1.json").read_bytes())
    waits = [event for event in trace["traceEvents"] if event["name"] == "GIL wait"]
    container, key = data.draw(st.sampled_from([spot for wait in waits for spot in places(wait)]))
    container[key] = data.draw(values)
    (tmp_path / "t.json").write_text(json.dumps(trace))
    assert use(tmp_path / "t.json", tmp_path)
    holders = gilmon.load(tmp_path / "t.json", victim="victim").to_dict()["holders"]
    assert "worker" in [holder["thread"] for holder in holders]


@fuzzing
@given(st.data())
def test_blocks_with_any_times_and_wakers_still_read(tmp_path, data):
    trace = json.loads((DATA / "v2-blocks.json").read_bytes())
    ours = [e for e in trace["traceEvents"] if e.get("cat") in ("gil_blocked", "gil_step")]
    numbers = st.integers(0, 4) | st.integers(100, 102) | st.integers(0, 10**8) | st.just(2**61)
    for _ in range(data.draw(st.integers(1, 6))):
        event = data.draw(st.sampled_from(ours))
        key = data.draw(
            st.sampled_from(
                ["tid", "kind", "waker", "label", "lag_ns", "blocks", "blocked_ns", "cpu_ns", "dur"]
            )
        )
        (event if key == "dur" else event["args"])[key] = data.draw(numbers)
    (tmp_path / "t.json").write_text(json.dumps(trace))
    assert use(tmp_path / "t.json", tmp_path)


@fuzzing
@given(st.data())
def test_pauses_with_any_times_and_culprits_still_read(tmp_path, data):
    times, tids = st.integers(0, 10**8), st.integers(99, 104) | st.just(0)
    record = st.builds(
        made_up_spool.pause,
        *(times, times, tids, st.integers(0, 3), tids),
        **dict.fromkeys(("spun", "spent", "lag"), times),
        seen_at=st.none() | st.integers(1, 12),
    )
    beginning = made_up_spool.beginning({100: "MainThread", 101: "a", 102: "b"}, has_gil=False)
    records = b"".join(data.draw(st.lists(record, min_size=1, max_size=8)))
    folder = made_up_spool.folder(tmp_path, beginning + records + made_up_spool.stop(10**8))
    assert use(folder, tmp_path)


@pytest.mark.parametrize("key", ["tid", "start", "end"])
def test_a_thread_with_a_number_too_large_is_refused(tmp_path, key):
    trace = json.loads((DATA / "v2-pauses.json").read_bytes())
    process = next(event for event in trace["traceEvents"] if event["name"] == "gilmon_process")
    process["args"]["threads"][0][key] = 10**25
    (tmp_path / "t.json").write_text(json.dumps(trace))
    with pytest.raises(gilmon.GilmonError, match="damaged"):
        gilmon.load(tmp_path / "t.json")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_wrong_values(tmp_path):
    were_read = []

    @fuzzing
    @given(st.lists(st.tuples(st.integers(0, 10**6), values), min_size=1, max_size=4))
    def damage(changes):
        trace = json.loads((DATA / "v1.json").read_bytes())
        spots = list(places(trace))
        for position, value in changes:
            container, key = spots[position % len(spots)]
            container[key] = value
        (tmp_path / "t.json").write_text(json.dumps(trace))
        were_read.append(use(tmp_path / "t.json", tmp_path))

    damage()
    assert len(were_read) / 5 < sum(were_read) < len(were_read)


@fuzzing
@given(
    events=st.lists(st.dictionaries(st.text(), values | st.just([{"a": "},{"}, {}])), max_size=12),
    block_bytes=st.integers(8, 200),
    indent=st.sampled_from([None, 1]),
)
def test_valid_json_is_read_exactly_wherever_the_blocks_end(
    tmp_path, monkeypatch, events, block_bytes, indent
):
    monkeypatch.setattr(byte_stream, "BLOCK_BYTES", block_bytes)
    trace = {"before": [1], "traceEvents": events, "after": [{"a": "]"}, {}]}
    (tmp_path / "t.json").write_text(json.dumps(trace, indent=indent, ensure_ascii=False), "utf-8")
    source = JsonTrace(tmp_path / "t.json")
    assert [e for batch in source.whole_events() for e in batch] == events
    assert source.header | {"traceEvents": events} == trace
    assert json.loads(b"[%b]" % b"".join(source.text())) == events
    assert not source.truncated
    assert not source._is_repaired
