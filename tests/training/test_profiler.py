"""torch.profiler beside gilmon, in every arrangement. The wrong ones crash, so all run apart."""

import gzip
import importlib.metadata
import json

import pytest
from support import reports

TORCH = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
# torch 2.1 labels each step with the number of the one before.
LAG = int(TORCH == (2, 1))
SETUP = """
    import torch
    from torch.profiler import profile, record_function, schedule, tensorboard_trace_handler
    x = torch.ones(64)
"""


def names(events):
    return {event["name"] for event in events}


@pytest.mark.per_version
def test_torchs_events_are_all_there_unchanged_and_on_our_clock(box):
    box.run(
        SETUP
        + """
    import shutil
    from gilmon.record.torch import own_profiler
    check = own_profiler.check_export
    own_profiler.check_export = lambda folder, path: check(folder, path) and shutil.copy(path, "torch.json")
    with gilmon.trace():
        for _ in range(300):
            x.add_(1)
            time.sleep(0.003)
    """
    )
    merged, original = (
        json.loads((box / name).read_text()) for name in ("trace.json", "torch.json")
    )
    events, torchs = merged.pop("traceEvents"), original.pop("traceEvents")
    first = events.index(torchs[0])
    assert events[first : first + len(torchs)] == torchs
    assert original.items() <= merged.items()
    # An op runs with the GIL released, so it lies between two holds.
    ops = [event for event in torchs if event["name"] == "aten::add_"]
    holds = [h for h in reports.gil_slices(events, "GIL held") if h["args"]["tid"] == ops[0]["tid"]]
    assert len(ops) == 300
    for op in ops:
        overlap = max(
            min(h["ts"] + h["dur"], op["ts"] + op["dur"]) - max(h["ts"], op["ts"]) for h in holds
        )
        assert overlap < 5


def test_a_profiler_that_was_handed_over_is_freed_with_its_events(box):
    result = box.run(
        SETUP
        + """
    import gc, weakref
    theirs = profile()
    with gilmon.trace(profiler=theirs):
        x.sin()
    theirs = weakref.ref(theirs)
    gc.collect()
    say(theirs() is None)
    """
    )
    assert result.json is True


def test_the_users_profiler_outside(box):
    box.run(
        SETUP
        + """
    with profile() as theirs:
        with gilmon.trace():
            stall(lambda: holding.usleep(30_000))
            x.sin()
    theirs.export_chrome_trace("theirs.json")
    """
    )
    assert "aten::sin" in names(box.events("theirs.json"))
    assert "gilmon merge" in reports.message(box.report(), "profiler")
    box.gilmon("merge", "trace.json", "theirs.json", "-o", "both.json")
    assert {"aten::sin", "GIL wait"} <= names(box.events("both.json"))
    assert "aten::sin" in names(box.report("both.json")["ops"])


@pytest.mark.parametrize("steps_before", [0, 1, 2], ids=["waiting", "warming up", "active"])
@pytest.mark.per_version
def test_the_users_scheduled_profiler_outside(box, steps_before):
    box.run(
        SETUP
        + f"""
    with profile(schedule=schedule(wait=1, warmup=1, active=3, repeat=1),
                 on_trace_ready=lambda p: p.export_chrome_trace("theirs.json")) as theirs:
        for _ in range({steps_before}):
            theirs.step()
        import gc; gc.freeze()  # Which hides the profiler from the gc module.
        with gilmon.trace():
            for _ in range(6):
                x.sin()
                theirs.step()
    """
    )
    assert [event["name"] for event in box.events("theirs.json")].count("aten::sin") == 3
    assert box.report()["verdict"] == "not_contended"


@pytest.mark.per_version
@pytest.mark.parametrize(
    "theirs", ["profile()", "torch.autograd.profiler.profile()", "profile(with_stack=True)"]
)
def test_the_users_profiler_inside_an_open_region(box, theirs):
    box.env["MALLOC_PERTURB_"] = "165"
    box.run(
        SETUP
        + f"""
    with gilmon.trace(calls=True):
        x.cos()
        region = record_function("open across the change").__enter__()
        with {theirs} as theirs:
            x.sin()
            region.__exit__(None, None, None)
        theirs.export_chrome_trace("theirs.json")
    """
    )
    assert "aten::sin" in names(box.events("theirs.json"))
    assert {"aten::cos", "open across the change"} <= names(box.events())


@pytest.mark.parametrize("main_thread", ["busy(0.01)", "thread.join()"])
@pytest.mark.per_version
def test_the_users_profiler_on_another_thread(box, main_thread):
    box.run(
        SETUP
        + f"""
    def profile_here():
        with profile() as theirs:
            x.sin()
        theirs.export_chrome_trace("theirs.json")
    with gilmon.trace():
        x.tan()
        thread = threading.Thread(target=profile_here)
        thread.start()
        while thread.is_alive():
            {main_thread}
    with gilmon.trace("again.json"):
        x.cos()
    """
    )
    assert "aten::sin" in names(box.events("theirs.json"))
    assert "aten::tan" in names(box.events())
    assert "aten::cos" in names(box.events("again.json"))


@pytest.mark.per_version
def test_a_profiler_handed_over_with_a_schedule_and_tensorboards_handler(box):
    box.run(
        SETUP
        + """
    theirs = profile(schedule=schedule(wait=1, warmup=1, active=2, repeat=2), with_stack=True,
                     on_trace_ready=tensorboard_trace_handler("board", use_gzip=True))
    with gilmon.trace(profiler=theirs, calls=True) as t, beside(int, "bystander", 0.001):
        for step in range(9):
            x.sin()
            stall(lambda: holding.usleep(25_000))  # CULPRIT
            t.step()
    """
    )
    cycles = sorted((box / "board").iterdir())
    assert len(cycles) == 2
    for path, steps in zip(cycles, ([2, 3], [6, 7]), strict=True):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        assert {f"ProfilerStep#{step - LAG}" for step in steps} <= names(events)
        assert any(event.get("cat") == "python_function" for event in events)
        report = box.report(path, "--victim", "victim")
        assert [step["step"] for step in report["steps"]] == steps
        assert (
            sum(e["dur"] > 24_000 for e in reports.gil_slices(events, "GIL held: program.py")) == 2
        )
        assert reports.is_culprit(report["holders"][0])
    whole = box.report("trace.json", "--victim", "victim")
    assert len(whole["steps"]) == 9 <= whole["holders"][0]["holds"]
    assert {f"ProfilerStep#{step - LAG}" for step in (2, 7)} <= names(box.events())
    assert len(box.report(".", "board")["steps"]) == 9


def test_a_profiler_handed_over_is_still_the_users_afterwards(box):
    result = box.run(
        SETUP
        + """
    theirs = profile()
    with gilmon.trace(profiler=theirs):
        x.sin()
    theirs.export_chrome_trace("later.json")
    try:
        gilmon.trace(profiler=theirs).start()
    except gilmon.GilmonError as error:
        say([[event.key for event in theirs.key_averages()], str(error)])
    """
    )
    assert "aten::sin" in result.json[0]
    assert "unstarted" in result.json[1]
    assert {"aten::sin", "GIL held"} <= names(box.events("later.json"))


def test_the_programs_own_growth_does_not_use_up_the_budget(box):
    box.env["MALLOC_PERTURB_"] = "165"
    result = box.run(
        SETUP
        + """
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
    kept = []
    with gilmon.trace(), beside(int, "bystander", 0.001), record_function("all of it"):
        for _ in range(60):
            kept.append([bytes(1000) + b"x" for _ in range(3000)])
            time.sleep(0.01)
            optimizer.step()
        x.sin()
    """
    )
    events = box.events()
    assert result.notices == []
    assert "aten::sin" in names(events)
    assert sum(event.get("cat") == "Trace" for event in events) == 1


@pytest.mark.per_version
def test_a_forked_child_neither_collects_for_us_nor_loses_its_own_profiler(box):
    result = box.run(
        SETUP
        + """
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
    with gilmon.trace():
        if os.fork() == 0:
            x.add_(1)  # Faults in torch's code.
            before = resident()
            for _ in range(400_000):
                x.add_(1)
            say(resident() - before)
            with gilmon.trace("child.json"):
                x.sin()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    )
    assert result.json < 30
    assert "aten::sin" in names(box.events("child.json"))
    assert "aten::add_" not in names(box.events("child.json"))


def test_run_starts_the_profiler_when_torch_is_imported(box):
    program = box.write(
        SETUP
        + """
    x.cos()
    with gilmon.trace("inner.json"):
        x.sin()
    """
    )
    box.gilmon("run", program)
    assert "aten::cos" in names(box.events())
    assert "aten::sin" in names(box.events("inner.json"))
    box.gilmon("run", "--no-profiler", program)
    assert "aten::cos" not in names(box.events())


def test_an_exception_and_names_that_kineto_does_not_escape(box):
    box.run(
        SETUP
        + r"""
    with gilmon.trace():
        with record_function('say "hi", or [bold]not'):
            x.sin()
        raise ValueError
    """,
        status=1,
    )
    # From 2.14, torch itself changes the quotes.
    quote = '"' if TORCH < (2, 14) else "'"
    assert f"say {quote}hi{quote}, or [bold]not" in names(box.events())


def test_a_schedule_that_is_never_stepped_is_mentioned(box):
    result = box.run(
        SETUP
        + """
    with gilmon.trace(profiler=profile(schedule=schedule(wait=1, warmup=1, active=1))):
        x.sin()
    """
    )
    assert "step()" in result.notices[0]


@pytest.mark.parametrize("name", ["trace.json", "trace.pftrace"])
@pytest.mark.per_version
def test_the_events_give_the_stored_report_with_this_torchs_clock(box, name):
    box.run(
        SETUP
        + """
    with gilmon.trace(), beside(os.getcwd):
        for _ in range(3000):
            x.sin()
    """
    )
    box.gilmon("merge", "trace.json", "-o", f"again/{name}")
    assert box.report(f"again/{name}", "--victim", "") == box.report()
