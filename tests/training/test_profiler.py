"""torch.profiler beside gilmon, in every arrangement. The wrong ones crash, so all run apart."""

import gzip
import importlib.metadata
import json

import pytest
from support import reports
from support.sandbox import PROGRAMS, needs_own_profiler

pytestmark = needs_own_profiler
TORCH = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))


def names(events):
    return {event["name"] for event in events}


@pytest.mark.per_version
def test_torchs_events_are_all_there_unchanged_and_on_our_clock(box):
    stamps = box.python(PROGRAMS / "profiler/export_kept.py").json
    merged, original = (
        json.loads((box / name).read_text()) for name in ("trace.json", "torch.json")
    )
    events, torchs = merged.pop("traceEvents"), original.pop("traceEvents")
    first = events.index(torchs[0])
    assert events[first : first + len(torchs)] == torchs
    assert original.items() <= merged.items()
    assert len(stamps) == 300
    assert reports.worst_misplacement_us(merged | {"traceEvents": events}, stamps) < 5


def test_a_profiler_that_was_handed_over_is_freed_with_its_events(box):
    result = box.python(PROGRAMS / "profiler/handed_over_and_freed.py")
    assert result.json is True


def test_the_users_profiler_outside(box):
    box.python(PROGRAMS / "profiler/theirs_outside.py")
    assert "aten::sin" in names(box.events("theirs.json"))
    assert "gilmon merge" in reports.message(box.report(), "profiler")
    box.gilmon("merge", "trace.json", "theirs.json", "-o", "both.json")
    assert {"aten::sin", "GIL wait"} <= names(box.events("both.json"))
    assert "aten::sin" in names(box.report("both.json")["ops"])


@pytest.mark.parametrize("steps_before", [0, 1, 2], ids=["waiting", "warming up", "active"])
@pytest.mark.per_version
@pytest.mark.thorough(after=1)
def test_the_users_scheduled_profiler_outside(box, steps_before):
    box.python(PROGRAMS / "profiler/theirs_scheduled_outside.py", steps_before)
    assert [event["name"] for event in box.events("theirs.json")].count("aten::sin") == 3
    assert box.report()["verdict"] == "not_contended"


@pytest.mark.per_version
@pytest.mark.parametrize("theirs", ["plain", "autograd", "with_stack"])
@pytest.mark.thorough
def test_the_users_profiler_inside_an_open_region(box, theirs):
    box.env["MALLOC_PERTURB_"] = "165"
    box.python(PROGRAMS / "profiler/theirs_in_open_region.py", theirs)
    assert "aten::sin" in names(box.events("theirs.json"))
    assert {"aten::cos", "open across the change"} <= names(box.events())


@pytest.mark.parametrize("main_thread", ["busy", "joining"])
@pytest.mark.per_version
@pytest.mark.lengthy
@pytest.mark.thorough
def test_the_users_profiler_on_another_thread(box, main_thread):
    box.python(PROGRAMS / "profiler/theirs_on_a_thread.py", main_thread)
    assert "aten::sin" in names(box.events("theirs.json"))
    assert "aten::tan" in names(box.events())
    assert "aten::cos" in names(box.events("again.json"))


@pytest.mark.thorough
@pytest.mark.per_version
def test_a_profiler_handed_over_with_a_schedule_and_tensorboards_handler(box):
    box.python(PROGRAMS / "profiler/tensorboard_handler.py")
    cycles = sorted((box / "board").iterdir())
    assert len(cycles) == 2
    for path, steps in zip(cycles, ([2, 3], [6, 7]), strict=True):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        assert {f"ProfilerStep#{step}" for step in steps} <= names(events)
        assert any(event.get("cat") == "python_function" for event in events)
        report = box.report(path, "--victim", "victim")
        assert [step["step"] for step in report["steps"]] == steps
        assert (
            sum(
                e["dur"] > 24_000
                for e in reports.gil_slices(events, "GIL held: tensorboard_handler.py")
            )
            == 2
        )
        assert reports.is_culprit(report["holders"][0])
    whole = box.report("trace.json", "--victim", "victim")
    assert len(whole["steps"]) == 9 <= whole["holders"][0]["holds"]
    assert {f"ProfilerStep#{step}" for step in (2, 7)} <= names(box.events())
    assert len(box.report(".", "board")["steps"]) == 9


def test_a_profiler_handed_over_is_still_the_users_afterwards(box):
    result = box.python(PROGRAMS / "profiler/usable_afterwards.py")
    assert "aten::sin" in result.json[0]
    assert "unstarted" in result.json[1]
    assert {"aten::sin", "GIL held"} <= names(box.events("later.json"))


def test_the_programs_own_growth_does_not_use_up_the_budget(box):
    box.env["MALLOC_PERTURB_"] = "165"
    result = box.python(PROGRAMS / "profiler/growing_program.py")
    events = box.events()
    assert result.notices == []
    assert "aten::sin" in names(events)
    assert sum(event.get("cat") == "Trace" for event in events) == 1


@pytest.mark.per_version
def test_a_forked_child_neither_collects_for_us_nor_loses_its_own_profiler(box):
    result = box.python(PROGRAMS / "profiler/forked_child.py")
    assert result.json < 30
    assert "aten::sin" in names(box.events("child.json"))
    assert "aten::add_" not in names(box.events("child.json"))


def test_run_starts_the_profiler_when_torch_is_imported(box):
    program = PROGRAMS / "profiler/late_import.py"
    box.gilmon("run", program)
    assert "aten::cos" in names(box.events())
    assert "aten::sin" in names(box.events("inner.json"))
    box.gilmon("run", "--no-profiler", program)
    assert "aten::cos" not in names(box.events())


def test_an_exception_and_names_that_kineto_does_not_escape(box):
    box.python(
        PROGRAMS / "profiler/unescaped_names.py",
        status=1,
    )
    # From 2.14, torch itself changes the quotes.
    quote = '"' if TORCH < (2, 14) else "'"
    assert f"say {quote}hi{quote}, or [bold]not" in names(box.events())


def test_a_schedule_that_is_never_stepped_is_mentioned(box):
    result = box.python(PROGRAMS / "profiler/never_stepped.py")
    assert "step()" in result.notices[0]


@pytest.mark.parametrize("name", ["trace.json", "trace.pftrace"])
@pytest.mark.per_version
def test_the_events_give_the_stored_report_with_this_torchs_clock(box, name):
    box.python(PROGRAMS / "profiler/stalled_ops.py")
    box.gilmon("merge", "trace.json", "-o", f"again/{name}")
    assert box.report(f"again/{name}", "--victim", "") == box.report()


@pytest.mark.per_version
def test_a_change_of_the_wall_clock_moves_nothing(box, shifted_clocks):
    box.env["LD_PRELOAD"] = str(shifted_clocks)
    stamps = box.python(PROGRAMS / "profiler/clock_change.py", shifted_clocks).json
    assert list(stamps) == ["forwards", "backwards", "earlier"]
    for name, own in stamps.items():
        trace = json.loads((box / f"{name}.json").read_bytes())
        # Uncorrected, the least of these is 100,000.
        assert reports.worst_misplacement_us(trace, own) < 10_000
    assert len(box.report("forwards.json")["processes"]) == 2


def test_a_killed_run_says_that_torchs_events_are_lost(box):
    box.run("import gilmon, os, time, torch\nwith gilmon.trace(): time.sleep(0.3), os._exit(0)")
    assert "torch's events are missing" in reports.message(box.report(), "incomplete")
