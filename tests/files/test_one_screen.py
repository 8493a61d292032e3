"""The default report, and the other forms in which a report or a comparison leaves gilmon."""

import pandas
import polars
import pytest
from markdown_it import MarkdownIt
from support import made_up
from support.sandbox import ROOT

import gilmon

STORED = sorted(path for path in (ROOT / "tests/data").glob("*.json*") if path.is_file())
MARKUP = "<b>[x](y) | *z*; `"


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_the_default_report_fits_one_screen(path):
    report = gilmon.load(path)
    lines, data = str(report).splitlines(), report.to_dict()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert " ".join(str(report).split()).startswith(" ".join(data["headline"].split()))
    assert "\nThreads\n" in report.in_full()


def record(box, name, hold, sleep, thread="logger"):
    box.run(
        "import gilmon, threading, time\nfrom staging import holding\n"
        f"with gilmon.trace({name!r}, profiler=None) as t:\n"
        "    for _ in range(10):\n"
        f"        if {hold}: threading.Thread(None, holding.usleep, {thread!r}, [{hold}]).start()\n"
        f"        time.sleep({sleep}); t.step()"
    )


def test_a_calm_run_takes_a_few_lines(box):
    record(box, "trace.json", 0, 0.01)
    assert len(box.gilmon("report", "trace.json").out.splitlines()) <= 12


def test_a_slower_step_is_worse_although_the_wait_has_gone(box):
    record(box, "held.json", 20_000, 0)
    record(box, "slow.json", 0, 0.15)
    result = box.gilmon("diff", "held.json", "slow.json", "--fail-over", 20, status=1)
    assert result.out.startswith("Worse: the mean step went from")
    assert "over the limit of 20%" in result.notices[0]
    better = box.gilmon("diff", "slow.json", "held.json", "--fail-over", 0, "--markdown")
    assert better.out.startswith("**Better: ")
    same = box.gilmon("diff", "slow.json", "slow.json", "--fail-over", 0, "--json").out
    assert '"within_noise"' in same


def test_names_stay_text_in_markdown_and_in_collapsed_stacks(box):
    record(box, "trace.json", 20_000, 0, MARKUP)
    text = box.gilmon("report", "trace.json", "--all", "--markdown", "--collapsed", "stacks").out
    page = MarkdownIt("commonmark").enable("table").render(text)
    assert "<table>" in page
    assert "<td>&lt;b&gt;[x](y) | *z*; `<" in page
    assert "<b>" not in page
    assert "<a " not in page

    rows = [line.rpartition(" ") for line in (box / "stacks").read_text().splitlines()]
    stack, _, microseconds = max(rows, key=lambda row: int(row[2]))
    assert stack.split(";")[0] == MARKUP.replace(";", ",")
    assert "nanosleep" in stack.split(";")[-1]
    assert int(microseconds) > 100_000
    assert "named like a trace" in box.refusal("report", "trace.json", "--collapsed", "trace.json")


def test_an_empty_table_keeps_its_types(box):
    record(box, "trace.json", 0, 0)
    made_up.write(box / "busy.json", made_up.stalled_loop())
    empty, full = (
        gilmon.load(box / name).tables()["blame"] for name in ("trace.json", "busy.json")
    )
    assert len(empty["thread"]) == 0 < len(full["thread"])
    for name in ("thread", "start_ns", "file", "line"):
        assert polars.DataFrame(empty)[name].dtype == polars.DataFrame(full)[name].dtype
    assert pandas.DataFrame(empty).start_ns.dtype == "int64"
