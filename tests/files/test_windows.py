"""`--steps` and `--between`."""

import json
import re
import shlex

import numpy as np
import pytest
from support import made_up, reports
from support.sandbox import ROOT

import gilmon


def two_halves(**facts):
    """Twenty steps of 40 ms. The logger stalls the first ten, and the saver the rest."""
    holds, waits = [], []
    for step in range(20):
        name, line, stall = ("logger", 7, 30) if step < 10 else ("saver", 9, 20)
        holds += [(name, 40 * step, 40 * step + stall, made_up.site(line))]
        holds += [("MainThread", 40 * step + stall, 40 * step + 39, None)]
        waits += [("MainThread", 40 * step, 40 * step + stall)]
    threads = {"MainThread": 100 + 10 * facts.get("rank", 0), "logger": 1, "saver": 2}
    ends = list(range(40, 801, 40))
    return made_up.process(threads, 800, holds, waits, steps=ends, **facts)


@pytest.fixture
def trace(box):
    return made_up.write(box / "trace.json", two_halves())


def caused(report):
    return {holder["thread"]: round(holder["caused_wait_ms"]) for holder in report["holders"]}


@pytest.mark.parametrize(
    ("window", "steps", "holders", "opening"),
    [
        ({"steps": (12, 15)}, [12, 13, 14], {"saver": 60}, "Steps 12 to 14: "),
        ({"steps": (None, 2)}, [0, 1], {"logger": 60}, "Steps 0 to 1: "),
        ({"steps": [np.int64(19), 10**30]}, [19], {"saver": 20}, "Step 19: "),
        ({"between": (0.36, 0.44)}, [9, 10], {"logger": 30, "saver": 20}, "From 0.36 s to 0.44 s"),
        # The waits of a step that is cut count, but the step itself would seem too short.
        ({"between": (0.73, None)}, [19], {"saver": 30}, "From 0.73 s to 0.8 s: "),
        ({"between": (0.005, 0.015)}, [], {"logger": 10}, "From 0.005 s"),
        ({"steps": (9, None), "between": (0, 0.4)}, [9], {"logger": 30}, "Step 9, from 0 s"),
    ],
)
def test_every_figure_is_of_the_window(trace, window, steps, holders, opening):
    report = gilmon.load(trace, **window).to_dict()
    assert [step["step"] for step in report["steps"]] == steps
    assert caused(report) == holders
    assert report["headline"].startswith(opening)
    waited = reports.thread(report, "MainThread")["waited_ms"]
    assert round(waited) == round(report["time"]["gil_ms"]) == sum(holders.values())
    assert report["time"]["total_ms"] == pytest.approx(report["processes"][0]["duration_ms"])
    for name in {"logger", "saver"} - holders.keys():
        assert name not in json.dumps(report["findings"])


def test_steps_leave_start_up_out_and_seconds_say_that_they_do_not(box):
    ends = [3000 + 40 * step for step in range(1, 21)]
    holds = [("MainThread", end - 40, end - 1, None) for end in ends]
    process = made_up.process({"MainThread": 1}, 3800, holds, [], steps=ends, is_whole_program=True)
    trace = made_up.write(box / "trace.json", process)
    reports = [gilmon.load(trace, steps=(first, 10)).to_dict() for first in (0, None)]
    assert reports[0] == reports[1]
    assert reports[0]["step_summary"]["p99_ms"] < 50
    opening = gilmon.load(trace, between=(1, 3.5)).to_dict()["headline"]
    assert re.match(r"From 1 s to 3.5 s, with 2(\.\d+)? s of start-up: ", opening)


def test_an_open_window_is_the_whole(trace):
    whole = gilmon.load(trace).to_dict()
    assert gilmon.load(trace, steps=(None, None), between=(None, None)).to_dict() == whole


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests/data").iterdir()))
def test_two_windows_add_up_to_the_whole(name):
    path = ROOT / "tests/data" / name
    whole = gilmon.load(path, between=(0, None)).to_dict()
    cut = 0.437 * whole["processes"][0]["duration_ms"] / 1000
    parts = [gilmon.load(path, between=ends).to_dict() for ends in ((0, cut), (cut, None))]
    for key in ("held_ms", "waited_ms"):
        totals = [sum(thread[key] for thread in report["threads"]) for report in (whole, *parts)]
        assert totals[0] == pytest.approx(sum(totals[1:]), abs=0.01)


@pytest.mark.parametrize(
    ("flag", "text", "fault"),
    [
        ("--steps", "15:12", "run backward"),
        ("--steps", "5:5", "are empty"),
        ("--steps", "20:", "nothing in the steps 20:"),
        ("--steps", "-3:", "negative"),
        ("--between", "0.5:0.2", "run backward"),
        ("--between", "5:inf", "nothing in the seconds 5:inf"),
    ],
)
def test_a_bad_range_is_told_the_range_there_is(box, trace, flag, text, fault):
    sentence = box.refusal("report", trace, f"{flag}={text}")
    assert fault in sentence
    assert "steps 0 to 19 and lasts 0.8 s" in sentence


@pytest.mark.parametrize("value", [5, (1,), (1, 2, 3), ("1", 2), "12", (1.5, 3), slice(1, 2)])
def test_what_is_no_range_is_refused(trace, value):
    with pytest.raises(gilmon.GilmonError, match="must be a pair"):
        gilmon.load(trace, steps=value)


def test_a_flag_that_is_no_range_is_refused(box, trace):
    for flag, text in (("--steps", "7"), ("--steps", "1.5:3"), ("--between", "1:2:3")):
        assert "must be a range" in box.gilmon("report", trace, flag, text, status=2).err
    assert "must be a pair" in box.refusal("report", trace, "--between", "nan:1")


def test_the_slowest_steps_command_works(box):
    made_up.write(box / "my trace.json", two_halves())
    text = box.gilmon("report", "my trace.json", "--victim", "Main", "--all").out
    (command,) = re.findall("`gilmon (report .*)`", text)
    report = json.loads(box.gilmon(*shlex.split(command), "--json").out)
    assert "--victim Main" in command
    assert [step["step"] for step in report["steps"]] == [0]


def test_the_page_and_the_comparison_are_of_the_window(box, trace):
    box.gilmon("report", trace, "--steps", "10:", "--html", "page.html")
    page = (box / "page.html").read_text()
    assert "train.py:9" in page
    assert "train.py:7" not in page
    other = made_up.write(box / "other.json", made_up.stalled_loop(steps=20, stall=5))
    changes = json.loads(box.gilmon("diff", trace, other, "--steps", "10:", "--json").out)
    assert [round(changes[side]["gil_wait_ms"]) for side in ("before", "after")] == [20, 5]


def test_the_ranks_share_one_origin_and_none_seems_to_have_stopped(box):
    for rank in (0, 1):
        start = made_up.START + rank * 400_000_000
        made_up.write(box / f"t.rank{rank}.json", two_halves(rank=rank, world_size=2, start=start))
    report = gilmon.load(box.folder, between=(0.4, 0.48)).to_dict()
    assert [(s["rank"], s["step"]) for s in report["steps"]] == [(0, 10), (0, 11), (1, 0), (1, 1)]
    assert "rank_stopped" not in reports.kinds(report)
    early = gilmon.load(box.folder, between=(0, 0.2)).to_dict()
    assert reports.message(early, "incomplete") == "Nothing of rank 1 is in this window."


def test_what_befell_the_run_at_another_time_is_left_out(box):
    facts = {"hangs": ["It hangs."], "hang_times": [700_000_000], "complete": False}
    trace = made_up.write(box / "trace.json", two_halves(**facts))
    early, late = (gilmon.load(trace, steps=ends).to_dict() for ends in ((0, 5), (15, None)))
    assert {"hang", "incomplete"} <= set(reports.kinds(late))
    assert {"hang", "incomplete"}.isdisjoint(reports.kinds(early))
