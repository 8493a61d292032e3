"""What a wait cost, on a fake clock: ticks, channels, polls and noise. Times are milliseconds."""

import json
import random

import pytest
from support import made_up
from support.made_up import site

import gilmon

THREADS = {"MainThread": 100, "logger": 101, "other": 102}


class Script:
    """Each thread's holds and waits, written as it would run them."""

    def __init__(self):
        self.holds, self.waits, self.steps = [], [], []
        self.rng = random.Random(0)

    def run(self, thread, now, stall=0, line=7):
        """It waits for the logger, works briefly, and returns when it lets go of the GIL."""
        if stall:
            self.holds.append(("logger", now, now + stall, site(line)))
            self.waits.append((thread, now, now + stall))
        self.holds.append((thread, now + stall, now + stall + 0.02, None))
        return now + stall + 0.02

    def wake(self, time):
        return time + self.rng.uniform(0.05, 0.09)

    def write(self, path, has_steps=True, **facts):
        end = max(hold[2] for hold in self.holds) + 0.1
        holds = sorted(self.holds, key=lambda hold: hold[1])
        steps = self.steps if has_steps else ()
        return made_up.write(
            path, made_up.process(THREADS, end, holds, self.waits, steps=steps, **facts)
        )

    def report(self, folder, **options):
        return gilmon.load(self.write(folder / "trace.json", **options)).to_dict()


def sleeping(until, stalls, lines=(7,)):
    """`until` gives the end of a step's sleep from the step's start and the end of its work."""
    script, now = Script(), 0.1
    for number in range(40):
        began = now
        now = script.run("MainThread", now) + 1 + script.rng.random()
        now = script.run(
            "MainThread", now, stalls[number % len(stalls)], lines[number % len(lines)]
        )
        now = script.wake(max(until(began, now), now))
        script.steps.append(now)
    script.run("MainThread", now)
    return script


def next_tick(_, now):
    return now // 40 * 40 + 40


def a_tick_after_the_start(began, _):
    return began + 40


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize(
    ("until", "stalls", "lost"),
    [
        (next_tick, [12], 0),
        (next_tick, [0] * 9 + [30], 0),
        (a_tick_after_the_start, [12, 30], 0),
        (a_tick_after_the_start, [10, 20, 10, 78.5], 20),
        (next_tick, [0, 10, 0, 42], 20),
        (lambda _, now: now + 28.5, [5, 15], 25),
    ],
    ids=["grid", "rare stalls", "rate limit", "overruns", "missed ticks", "fixed sleep"],
)
def test_a_wait_is_free_until_it_overruns_a_tick(tmp_path, until, stalls, lost, has_steps):
    report = sleeping(until, stalls).report(tmp_path, has_steps=has_steps)
    assert report["lost_percent"] == pytest.approx(lost, abs=1)
    assert report["lost_at_least_percent"] == pytest.approx(lost, abs=1)
    assert report["verdict"] == ("contended" if lost else "not_contended")
    assert ("for its next tick" in report["headline"]) == (stalls != [5, 15])


def test_the_holder_that_overruns_comes_before_one_that_is_waited_for_longer(tmp_path):
    script = sleeping(a_tick_after_the_start, [30, 30, 30, 58.5], lines=[7, 7, 7, 8])
    script.holds = [
        (*hold[:3], site(8, function="save") if hold[3] == site(8) else hold[3])
        for hold in script.holds
    ]
    first, second = script.report(tmp_path)["holders"]
    assert (first["stack"][0]["line"], round(first["lost_ms"], -1)) == (8, 200)
    assert second["caused_wait_ms"] > first["caused_wait_ms"]
    assert second["lost_ms"] < 5


def test_diff_and_the_gate_go_by_the_cost(box):
    sleeping(next_tick, [12]).write(box / "paced.json")
    sleeping(next_tick, [0]).write(box / "calm.json")
    box.gilmon("report", "paced.json", "--fail-over", 1)
    change = json.loads(box.gilmon("diff", "paced.json", "calm.json", "--json").out)
    assert round(change["before"]["gil_wait_ms"]) == 12
    assert round(change["before"]["lost_ms"]) == round(change["holders"][0]["change_ms"]) == 0


def test_the_gate_tests_the_figure_that_the_headline_prints(box):
    """The culprit is a victim too, and loses nothing."""
    holds = [("logger", t, t + 19, site(7)) for t in range(0, 1000, 100)]
    process = made_up.process(THREADS, 1000, holds, [("other", *hold[1:3]) for hold in holds])
    made_up.write(box / "trace.json", process)
    assert "lost 19%" in box.gilmon("report", "trace.json", "--fail-over", 15, status=1).out
    box.gilmon("report", "trace.json", "--fail-over", 20)


def asking(answered, stalls=(20, 40)):
    """The trainer asks "other", which stalls meanwhile. `answered` gives the end of the trainer's
    sleep from its start and from the moment at which "other" is done."""
    script, now = Script(), 0.1
    for _ in range(30):
        asked = script.run("MainThread", now)
        done = script.run("other", script.wake(asked)) + 2
        done = script.run("other", done, script.rng.uniform(*stalls)) + 3
        now = answered(script, asked, script.run("other", done))
        script.steps.append(now)
    script.run("MainThread", now)
    return script


def test_a_reader_that_wakes_as_another_thread_lets_go_waited_for_it(tmp_path):
    report = asking(lambda script, _, done: script.wake(done)).report(tmp_path)
    (holder,) = report["holders"]
    assert (holder["via"], holder["inferred"]) == (["other"], True)
    assert report["blocked_on"][0]["woken_by"] == "other"
    assert report["lost_at_least_percent"] == pytest.approx(85, abs=2)
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(5.2, abs=0.3)


def test_a_sleep_of_a_fixed_length_waits_for_nobody(tmp_path):
    report = asking(lambda script, asked, _: script.wake(asked + 50)).report(tmp_path)
    assert (report["verdict"], report["lost_percent"]) == ("not_contended", 0)


def polling(script, now, done):
    while now < done:
        now = script.wake(now + 7)
        now = script.run("MainThread", now) if now < done else now
    return now


@pytest.mark.parametrize(
    "answered",
    [polling, lambda script, _, done: done + script.rng.uniform(4, 9)],
    ids=["polls", "hears late"],
)
def test_where_no_chain_shows_the_answer_is_a_range(tmp_path, answered):
    report = asking(answered).report(tmp_path)
    assert (report["verdict"], round(report["lost_at_least_percent"])) == ("contended", 0)
    assert 65 < report["lost_percent"] < 85
    assert "lost between " in report["headline"]
    assert "perhaps for other" in report["headline"]
    assert "To settle that" in report["headline"]


def test_two_threads_on_one_timer_are_no_chain(tmp_path):
    script = Script()
    for tick in range(40, 1240, 40):
        woken = script.run("other", script.wake(tick))
        script.run("other", woken + 5, script.rng.uniform(10, 20))
        script.steps.append(script.run("MainThread", woken + script.rng.uniform(0.02, 0.03)))
        script.run("MainThread", tick + script.rng.uniform(1, 4))
    report = script.report(tmp_path)
    assert (report["verdict"], report["lost_percent"]) == ("not_contended", 0)
    assert {place["woken_by"] for place in report["blocked_on"]} == {None}


def test_calm_steps_show_what_an_uneven_device_made_up_for(tmp_path):
    lengths = iter([44, 50, 56, 47, 53] * 8)
    report = sleeping(lambda began, _: began + next(lengths), [0, 0, 0, 30]).report(tmp_path)
    assert report["wait_percent"] == pytest.approx(15, abs=0.1)
    assert report["lost_percent"] < 5


@pytest.mark.parametrize(("spread", "verdict"), [(0.5, "contended"), (20, "not_contended")])
def test_a_small_loss_is_an_alarm_only_beyond_the_noise(tmp_path, spread, verdict):
    rng = random.Random(0)
    script = sleeping(lambda _, now: now + 96 + rng.uniform(-spread, spread), [2.5])
    report = script.report(tmp_path)
    assert (report["verdict"], round(report["lost_percent"] * 2)) == (verdict, 5)
    assert ("its steps vary by more" in report["headline"]) == (verdict != "contended")


@pytest.mark.parametrize(("is_dump", "verdict"), [(True, "contended"), (False, "not_contended")])
def test_one_stall_in_a_long_run_is_named_and_is_an_alarm_only_in_a_dump(
    tmp_path, is_dump, verdict
):
    holds, waits = [("logger", 100, 150, site(7))], [("MainThread", 100, 150)]
    process = made_up.process(THREADS, 60_000, holds, waits, is_dump=is_dump)
    report = gilmon.load(made_up.write(tmp_path / "trace.json", process))
    assert report.to_dict()["verdict"] == verdict
    assert "train.py:7" in report.to_dict()["headline"]
    assert is_dump or len(str(report).splitlines()) <= 12


def test_what_the_profiler_added_is_in_neither_the_baseline_nor_the_estimate(box):
    """The first half of the steps take 16 ms of work with it, and the rest 10 ms without."""
    holds, waits, ends, ops, now = [], [], [], [], 0
    for work in [16] * 10 + [10] * 10:
        holds += [
            ("logger", now, now + 30, site(7)),
            ("MainThread", now + 30, now + 30 + work, None),
        ]
        waits.append(("MainThread", now, now + 30))
        ops += [{"ts": 1000 * (now + 31 + n), "dur": 100} for n in range(5) if work == 16]
        ends.append(now := now + 30 + work)
    made_up.write(box / "gil.json", made_up.process(THREADS, now, holds, waits, steps=ends))
    op = {"ph": "X", "cat": "cpu_op", "name": "aten::add", "pid": 100, "tid": 100}
    events = {"baseTimeNanoseconds": made_up.START, "traceEvents": [op | times for times in ops]}
    (box / "torch.json").write_text(json.dumps(events))
    box.gilmon("merge", "torch.json", "gil.json", "-o", "trace.json")
    report = box.report()
    assert report["step_summary"]["mean_ms"] == pytest.approx(40, abs=0.01)
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(10, abs=0.01)
    assert report["lost_percent"] == pytest.approx(75, abs=0.01)


@pytest.mark.parametrize("threads", [2, 4, 16])
def test_the_threads_worth_having_do_not_depend_on_how_many_there_are(tmp_path, threads):
    """An item takes 10 ms asleep and 2.5 ms with the GIL, so five threads just fill the GIL."""
    names = [f"load_{number}" for number in range(threads)]
    ready, free, holds, waits = dict.fromkeys(names, 0), 0, [], []
    for _ in range(800):
        name = min(ready, key=ready.get)
        start = max(ready[name], free)
        waits += [(name, ready[name], start)] * (start > ready[name])
        holds.append((name, start, free := start + 2.5, site(7)))
        ready[name] = free + 10
    tids = {name: 100 + index for index, name in enumerate(["MainThread", *names])}
    process = made_up.process(tids, free, holds, waits, cpus=[0, 1])
    (pool,) = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()["pools"]
    assert pool["useful_threads"] == 6


def test_a_loop_that_spins_until_its_tick_has_steps_that_show_it(tmp_path):
    process = stalled_steps((stall, max(40 - stall, 5)) for stall in [0, 10, 20, 0, 25, 60] * 5)
    report = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(40, abs=0.5)


def test_a_steady_supplier_that_is_polled_equally_often_is_not_acquitted(tmp_path):
    report = asking(polling, (31, 33)).report(tmp_path)
    assert report["lost_percent"] == pytest.approx(75, abs=3)


def test_the_holder_from_which_a_writer_got_the_gil_is_not_the_waker(tmp_path):
    script, now = Script(), 0.1
    for _ in range(30):
        done = script.run("other", script.wake(script.run("MainThread", now)))
        for _ in range(8):
            done = script.run("other", done + 0.3)
        now = script.wake(script.run("other", done + 0.3, script.rng.uniform(30, 50)))
        script.steps.append(now)
    script.run("MainThread", now)
    report = script.report(tmp_path)
    assert report["blocked_on"][0]["woken_by"] == "other"
    assert report["lost_percent"] == pytest.approx(93, abs=2)


def stalled_steps(steps, threads=THREADS, **facts):
    """Each step is a wait for the logger and then work with the GIL, of these lengths."""
    holds, waits, ends, now = [], [], [], 0
    for stall, work in steps:
        holds += [("logger", now, now + stall, site(7))] * bool(stall)
        waits += [("MainThread", now, now + stall)] * bool(stall)
        holds.append(("MainThread", now + stall, now + stall + work, None))
        ends.append(now := now + stall + work)
    return made_up.process(threads, now, holds, waits, steps=ends, **facts)


def test_a_few_even_steps_of_another_kind_are_no_tick(tmp_path):
    rng = random.Random(0)
    steps = ([(rng.uniform(25, 37), 10) for _ in range(49)] + [(0, 40)]) * 6
    report = gilmon.load(made_up.write(tmp_path / "trace.json", stalled_steps(steps))).to_dict()
    assert report["lost_percent"] == pytest.approx(74, abs=2)


def test_a_paced_beginning_excuses_nothing_after_it(tmp_path):
    numbers = iter(range(40))
    script = sleeping(lambda began, now: began + 40 if next(numbers) < 8 else now, [10, 20])
    assert script.report(tmp_path)["lost_percent"] == pytest.approx(57, abs=3)


def test_a_rank_whose_lateness_is_not_known_may_have_held_the_job_up(tmp_path):
    for rank in range(4):
        facts = {"rank": rank, "world_size": 4, "recording": str(rank)}
        process = stalled_steps([(0, 40) if rank else (30, 10)] * 10, **facts)
        made_up.write(tmp_path / f"trace.rank{rank}.json", process)
    report = gilmon.load(tmp_path).to_dict()
    assert [round(report[key]) for key in ("lost_at_least_percent", "lost_percent")] == [0, 75]
    assert report["headline"].startswith("MainThread of rank 0 lost between 0% and 75%")


@pytest.mark.parametrize(("count", "verdict"), [(1, "not_contended"), (15, "contended")])
def test_brief_threads_lose_their_share_of_the_run_together(tmp_path, count, verdict):
    begins = {f"request-{number}": 1000 * number for number in range(count)}
    holds = [("logger", t, t + 50, site(7)) for t in begins.values()]
    waits = [(name, t, t + 50) for name, t in begins.items()]
    process = made_up.process(
        THREADS | {n: 200 + t for n, t in begins.items()}, 15_000, holds, waits
    )
    for thread, begin in zip(process.threads[3:], begins.values(), strict=True):
        thread.start += begin * 10**6
        thread.end = thread.start + 60 * 10**6
    report = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()
    assert report["verdict"] == verdict
    assert report["lost_percent"] == pytest.approx(count / 3, abs=0.01)


def test_ops_that_happen_to_end_evenly_apart_are_no_tick(tmp_path):
    """A long op follows a brief hold, and a brief op a long one. Then the step stalls."""
    holds, waits, ends, now = [], [], [], 0
    for _ in range(12):
        for held in [0.1, 0.9, 0.5] * 5:
            holds.append(("MainThread", now, now + held, None))
            now += 2
        holds.append(("logger", now, now + 200, site(7)))
        waits.append(("MainThread", now, now + 200))
        ends.append(now := now + 200)
    process = made_up.process(THREADS, now, holds, waits, steps=ends)
    process.threads[0].cpu_ns = 12 * 30 * 10**6
    report = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()
    assert report["estimates"]["step_without_top_holder_ms"] == pytest.approx(30, abs=0.1)


def test_stalls_that_land_now_in_backward_and_now_outside_it_are_no_tick(tmp_path):
    script, now = Script(), 0.1
    for _ in range(60):
        in_backward = script.rng.random() < 0.5
        now = script.run("MainThread", now) + 0.05
        now = script.run("MainThread", now, 0 if in_backward else 10)
        now = script.run("pt_autograd_0", now + 4, 10 if in_backward else 0)
        now = script.wake(now + 6)
        script.steps.append(now)
    script.run("MainThread", now)
    threads = THREADS | {"pt_autograd_0": 103}
    holds = sorted(script.holds, key=lambda hold: hold[1])
    process = made_up.process(threads, now + 1, holds, script.waits, steps=script.steps)
    process.threads[-1].kernel_name = "pt_autograd_0"
    report = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()
    assert report["lost_percent"] == pytest.approx(50, abs=1)


def test_a_wait_for_the_holders_core_goes_to_what_that_very_hold_did(tmp_path):
    """The brief holds are waited for in full, and the long ones only at their very end."""
    brief, long = site(7, cause="blocked"), site(8)
    holds, waits = [], []
    for t in range(0, 1000, 25):
        holds += [("logger", t + 1, t + 2, brief), ("MainThread", t + 2, t + 2.1, None)]
        holds += [("logger", t + 2.2, t + 20, long), ("MainThread", t + 20, t + 20.1, None)]
        waits += [("MainThread", t + 1, t + 2), ("MainThread", t + 19.9, t + 20)]
    process = made_up.process(THREADS, 1000, holds, waits, steps=range(25, 1001, 25))
    process.threads[0].run_queue_ns = 700_000_000
    process.threads[1].cpu_ns = 750_000_000
    top = gilmon.load(made_up.write(tmp_path / "trace.json", process)).to_dict()["holders"][0]
    assert (top["stack"][0]["line"], top["cause"]) == (8, "native")
