"""`report.tables()`: real pandas and polars take them, and their sums are the report's."""

from collections import Counter

import pandas
import polars
import pytest
from support import made_up
from support.sandbox import PROGRAMS, ROOT

import gilmon

COMMON = {"pid", "rank", "tid", "thread", "start_ns", "duration_ns"}


def check(report):
    tables, data = report.tables(), report.to_dict()
    assert list(tables) == ["holds", "waits", "blame", "steps"]
    for columns in tables.values():
        assert columns.keys() >= COMMON
        assert len(pandas.DataFrame(columns)) == len(polars.DataFrame(columns))
    holds, waits, blame, steps = map(pandas.DataFrame, tables.values())
    for table, time, count in ((holds, "held_ms", "acquisitions"), (waits, "waited_ms", "waits")):
        expected = Counter()
        for thread in data["threads"]:
            expected[thread["pid"], thread["tid"], "duration_ns"] += thread[time] * 1e6
            expected[thread["pid"], thread["tid"], "count"] += thread[count]
        for (pid, tid, column), total in expected.items():
            own = table[(table.pid == pid) & (table.tid == tid)]
            assert own[column].sum() == pytest.approx(total, abs=1000 * (column != "count"))
    culprits = data["holders"] + data["pauses"]
    for column, key in (("duration_ns", "caused_wait_ms"), ("indirect_ns", "indirect_wait_ms")):
        assert blame[column].sum() / 1e6 == pytest.approx(sum(c[key] for c in culprits), abs=1e-3)
    assert not blame[["step", "file", "line", "function"]].isna().any(axis=None)
    rows = zip(steps.step, steps.duration_ns / 1e6, steps.gil_wait_ns / 1e6, strict=True)
    assert list(rows) == [(s["step"], s["duration_ms"], s["gil_wait_ms"]) for s in data["steps"]]
    return blame, data


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests/data").iterdir()))
def test_stored_files_of_every_kind(name):
    _, data = check(gilmon.load(ROOT / "tests/data" / name))
    seconds = data["processes"][0]["duration_ms"] / 1000
    check(gilmon.load(ROOT / "tests/data" / name, between=(0.3 * seconds, 0.8 * seconds)))


def test_a_whole_program_with_start_up_and_torchs_profiler(box):
    box.gilmon("run", PROGRAMS / "docs_training.py")
    blame, data = check(gilmon.load(box / "trace.json"))
    worst = blame.groupby(["file", "line", "cause"]).duration_ns.sum().idxmax()
    top = data["holders"][0]
    assert worst == (top["stack"][0]["file"], top["stack"][0]["line"], top["cause"])
    check(gilmon.load(box / "trace.json", steps=(5, 9), victim="worker"))


def test_indirect_waits(box):
    box.python(PROGRAMS / "paths/chains.py", "timeouts")
    blame, _ = check(gilmon.load(box / "trace.json"))
    assert blame.indirect_ns.sum() > 0


def test_ranks_and_a_copy_of_them(box):
    for rank in (0, 1):
        process = made_up.stalled_loop(rank=rank, world_size=2, recording=str(rank), pid=100 + rank)
        made_up.write(box / f"t.rank{rank}.json", process)
    box.gilmon("merge", box.folder, "-o", "merged.json")
    blame, _ = check(gilmon.load(box.folder))
    assert blame.groupby("rank").size().to_dict() == {0: 10, 1: 10}


def test_a_trace_that_was_replaced_gives_no_tables(box):
    report = gilmon.load(made_up.write(box / "trace.json", made_up.stalled_loop()))
    made_up.write(box / "trace.json", made_up.stalled_loop(steps=3))
    with pytest.raises(gilmon.GilmonError, match="changed or removed"):
        report.tables()
