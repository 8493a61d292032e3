"""gilmon's own torch.profiler has one window, keeps to its budget, and can stop anywhere."""

from collections import Counter

import pytest
from support import reports
from support.sandbox import PROGRAMS, needs_own_profiler

pytestmark = needs_own_profiler
PROFILED = PROGRAMS / "profiled.py"


def counts(events, category="cpu_op"):
    return Counter(event["name"] for event in events if event.get("cat") == category)


@pytest.mark.parametrize("loop", ["stepping", "no steps", "on a thread", "in one native call"])
@pytest.mark.thorough(after=1)
def test_an_endless_loop_of_tiny_ops_keeps_to_the_budget(box, loop):
    result = box.python(PROFILED, "endless", loop)
    events, report = box.events(), box.report("trace.json", "--victim", "victim")
    assert result.json < 512
    assert counts(events, "Trace").total() == 1
    assert 90_000 < counts(events)["aten::add_"] < 110_000
    assert counts(events, "gil_activity")["torch.profiler muted"] == 1
    assert len(result.notices) == 1
    assert "schedule" in reports.message(report, "profiler_budget")
    assert reports.share(report) >= 0.9


@pytest.mark.thorough
@pytest.mark.per_version
@pytest.mark.lengthy
def test_after_a_long_set_up_it_holds_whole_steps(box):
    box.gilmon("run", PROFILED, "after_set_up")
    events = box.events()
    ops = [event["ts"] for event in events if event["name"] == "aten::sin_"]
    steps = [event for event in events if event.get("cat") == "gil_step"]
    heard = [sum(step["ts"] <= ts < step["ts"] + step["dur"] for ts in ops) for step in steps]
    assert len(steps) == 40
    assert heard[1:21] == [5000] * 20
    assert set(heard[21:]) <= {0, 5000}
    assert heard[-1] == 0


@pytest.mark.thorough
@pytest.mark.per_version
@pytest.mark.lengthy
def test_with_checkpointing_it_has_all_that_torch_alone_records(box):
    box.python(PROFILED, "checkpointed")
    assert counts(box.events()) == counts(box.events("theirs.json"))
    assert counts(box.events()).total() > 20_000


@pytest.mark.parametrize("what", ["stop", "profile"])
@pytest.mark.parametrize("where", ["forward", "backward", "pack hook", "another thread"])
@pytest.mark.thorough(after=1)
def test_it_can_end_inside_an_op(box, where, what):
    box.env["MALLOC_PERTURB_"] = "165"
    result = box.python(PROFILED, "inside_an_op", where, what)
    assert result.notices == []
    assert ("aten::tan" in result.json) == (what == "profile")
    assert counts(box.events())["aten::sin"] == counts(box.events("again.json"))["aten::cos"] == 1


@pytest.mark.per_version
@pytest.mark.lengthy
@pytest.mark.sanitized
def test_it_can_start_and_end_while_other_threads_run_ops(box):
    box.env["MALLOC_PERTURB_"] = "165"
    assert box.python(PROFILED, "ops_on_other_threads_while_it_stops").notices == []
    assert len({event["tid"] for event in box.events() if event["name"] == "aten::exp"}) > 1


@pytest.mark.thorough
def test_a_child_forked_while_other_threads_run_ops_can_run_its_own(box):
    assert box.python(PROFILED, "forks_beside_new_threads").json == 0
    assert counts(box.events())["aten::sin"] == 1


def test_an_exception_in_the_export_arrives_and_loses_no_event(box):
    assert box.python(PROFILED, "interrupted_in_the_export").json == "preempted"
    assert counts(box.events())["aten::add_"] == 90_000


@pytest.mark.per_version
def test_an_export_that_fills_the_disk_is_mentioned_and_the_gil_is_kept(box):
    result = box.python(PROFILED, "full_disk")
    report = box.report()
    assert (result.json, box.files(), report["verdict"]) == ("trained", ["trace.json"], "contended")
    assert "torch could not write" in result.notices[0]
    assert "torch's events are missing" in reports.message(report, "incomplete")


@pytest.mark.per_version
def test_gilmon_run_imports_nothing_of_torchs_and_changes_no_setting(box):
    assert box.gilmon("run", PROFILED, "settings").json == box.python(PROFILED, "settings").json
    assert counts(box.events())["aten::sin"] == 1


@pytest.mark.parametrize(
    "how", ["one group at a time", "one partition at a time", "new parameters"]
)
@pytest.mark.thorough(after=1)
def test_an_optimizer_stepped_in_parts_ends_one_step(box, how):
    box.python(PROFILED, "stepped_by_group", how)
    assert len(box.report()["steps"]) == 6
