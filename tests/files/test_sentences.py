"""A report's sentences agree with its tables and with the recording, whatever that is."""

import random
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import made_up, reports
from support.fuzzing import fuzzing
from support.made_up import site

import gilmon
from gilmon.activities import Activity
from gilmon.analysis.findings import words
from gilmon.loading import load_job
from gilmon.render.sections import report_sections
from gilmon.sites import Frame, NativeFrame, Site

TWO = {"MainThread": 100, "logger": 101}
FIGURE = re.compile(r"(?<![\w.:])<?\d[\d,.]*(?:%| [µm]?s\b)")
PYTHON, PACKAGES = "/usr/lib/python3.12", "/env/lib/python3.12/site-packages"
THREAD = (Frame(f"{PYTHON}/threading.py", 1075, "_bootstrap_inner"),)
IMPORTER = Frame("<frozen importlib._bootstrap>", 1360, "_find_and_load")


def own(line, function="work", source="work()"):
    return Frame("/project/train.py", line, function, source)


def library(file, line, function):
    return Frame(f"{PACKAGES}/{file}", line, function)


def random_site(rng):
    cause = rng.choice(["python"] * 3 + ["native"] * 2 + ["blocked", "dealloc", "gc", "unknown"])
    inner = rng.choice([(), (library("zoo/a.py", rng.randint(1, 3), "feed"),)])
    outer = rng.choice([(own(rng.randint(1, 4)),)] * 3 + [(library("zoo/loop.py", 9, "run"),)])
    stack = (*inner, *[IMPORTER] * (rng.random() < 0.1), *outer, *THREAD)
    if cause in ("python", "unknown"):
        return Site(stack, cause=cause) if cause == "python" else None
    if cause == "gc":
        return Site(stack, cause=cause, generation=2, is_finalizing=rng.random() < 0.3)
    native = (NativeFrame("crunch", "libzoo.so", "zoo"),)
    return Site(stack, native, cause, is_faulting=cause == "blocked" and rng.random() < 0.5)


def random_process(rng, steps, **facts):
    """Also returns the wait that it staged, as (thread, site, milliseconds)."""
    threads = {"MainThread": 100, "logger": 101, "pool_0": 102, "pool_1": 103, "saver": 104}
    lengths = rng.choice([(0.05, 0.2), (1, 4), (5.1, 5.3), (0.1, 80)])
    habits = [(rng.choice([*threads][1:]), random_site(rng)) for _ in range(rng.randint(1, 12))]
    weights = [rng.random() ** 3 for _ in habits]
    calm, slow_wake, chance = rng.choice([0.5, 20, 400]), rng.choice([0, 0, 9]), rng.random()
    now = rng.choice([0, 3000])
    holds, waits, activities, ends, staged = [], [], [], [], []
    for _ in range(steps or 10):
        for _ in range(rng.randint(1, 6)):
            holds.append(("MainThread", now, now + calm, None))
            if rng.random() < chance:
                kind = rng.choice([Activity.DATA, Activity.GC_2, Activity.COLLECTIVE])
                activities.append(("MainThread", now, now + calm * rng.uniform(0.1, 0.9), kind))
            now += calm + 0.01
            (thread, place), length = rng.choices(habits, weights)[0], rng.uniform(*lengths)
            holds.append((thread, now, now + length, place))
            waits.append(("MainThread", now, now + length + slow_wake))
            staged.append((thread, place, length))
            now += length + slow_wake + 0.01
        ends.append(now)
    process = made_up.process(
        threads, now, holds, waits, steps=ends[:steps], activities=activities, **facts
    )
    for thread in process.threads:
        thread.run_queue_ns = int(rng.choice([0, 0.15, 0.5]) * now * 1e6)
    return process, staged


def text_of(section):
    cells = (cell for row in section.rows for cell in row)
    lines = (line for c in cells for line in ([c] if isinstance(c, str) else [t for _, t in c]))
    return "\n".join([*section.text, *lines])


@fuzzing
@given(seed=st.integers(0, 10**6), steps=st.sampled_from([0, 3, 20]), ranks=st.integers(1, 3))
def test_every_figure_is_in_a_table_and_every_most_is_most(tmp_path, seed, steps, ranks):
    rng, paths, staged = random.Random(seed), [], []
    for rank in range(ranks):
        facts = {"rank": rank, "world_size": ranks, "backend": "gloo"} if ranks > 1 else {}
        process, stalls = random_process(rng, steps, recording=str(rank), cpus=[0, 1], **facts)
        paths.append(made_up.write(tmp_path / f"trace.rank{rank}.json", process))
        staged += stalls
    job, data = load_job(paths, None, False), gilmon.load(*paths).to_dict()
    tables = {section.title: text_of(section) for section in report_sections(job, None)}
    shown = set(FIGURE.findall("\n".join(tables.values())))
    for sentence in (data["headline"], *(finding["message"] for finding in data["findings"])):
        assert set(FIGURE.findall(re.sub("`.*?`", "", sentence))) <= shown, sentence
    costs = [f.cost_ns for f in job.findings if f.cost_ns]
    assert costs == sorted(costs, reverse=True)
    if not job.is_contended or any(rank.start_up for rank in job.ranks):
        return

    # The rest is checked against what was staged.
    def cost(wanted):
        return sum(ms for thread, place, ms in staged if place and wanted(thread, place))

    for finding in (finding for finding in job.findings if finding.kind == "convoy"):
        (culprit,) = finding.cites
        role, message = culprit.holder.thread[:4], finding.message
        if (found := re.search(r" at train.py:(\d), which cost (.*?s)\b", message)) is None:
            continue
        on_line = [
            (place, ms)
            for thread, place, ms in staged
            if thread[:4] == role and place and own(int(found[1])) in place.stack
            if IMPORTER in place.stack or place.cause != "gc"
        ]
        if not culprit.is_mixed:
            assert culprit.cost_ns == pytest.approx(1e6 * sum(ms for _, ms in on_line), rel=1e-3)
            assert found[2] == words.duration(culprit.cost_ns)
        if "with Python code" in message and "Most of that" in message:
            by_length = Counter()
            for place, ms in on_line:
                by_length[ms >= 4.5] += ms * (place.cause == "python" and not place.is_import)
            assert ("whole switch interval" in message) == (by_length[True] > by_length[False])
            above = job.findings[: job.findings.index(finding)] if "above" in message else []
            if by_length[True] > by_length[False] and culprit.holder.threads == 1:
                assert any("setswitchinterval" in f.message for f in (finding, *above))
            else:
                assert "setswitchinterval" not in message
    top = job.culprits[0]
    assert ("partly" in data["headline"]) == (2 * top.parts[0].cost_ns <= top.cost_ns)
    collector = cost(lambda _, place: place.is_collector and not place.is_import)
    rows = [c for c in job.culprits if c.site.is_collector and not c.site.is_import]
    assert len(rows) <= 1
    assert sum(row.direct_ns for row in rows) / 1e6 == pytest.approx(collector, 1e-3, 1e-6)


def stalled_by(box, *stalls, **facts):
    """Each stall is (thread, site, milliseconds), and comes twenty times."""
    holds, now = [], 0
    for thread, place, length in stalls * 20:
        holds.append((thread, now, now + length, place))
        now += length + 1
    threads = {"MainThread": 100} | {t: 101 + i for i, (t, _, _) in enumerate(stalls)}
    waits = [("MainThread", *hold[1:3]) for hold in holds]
    made_up.write(box / "trace.json", made_up.process(threads, now, holds, waits, **facts))
    return box.report()


@pytest.mark.parametrize("threads", [1, 4])
def test_a_short_switch_interval_is_not_advised_for_a_pool(box, threads):
    busy = Site((own(7),), cause="python")
    report = stalled_by(box, *((f"pool_{n}", busy, 5.1) for n in range(threads)))
    assert ("setswitchinterval" in reports.message(report, "convoy")) == (threads == 1)


def queued_beside_a_holder(box, *, held, waited, cpu_ms, queued_ms=400, back_after=0.05):
    """100 rounds of 10 ms. `held` and `waited` are of each, and the trainer's times of all."""
    begins = range(0, 1000, 10)
    holds = [("logger", t, t + held, made_up.site(7)) for t in begins]
    holds += [
        ("MainThread", t + held + back_after, t + held + back_after + 0.1, None) for t in begins
    ]
    waits = [("MainThread", t + held - waited, t + held) for t in begins if waited]
    process = made_up.process({"MainThread": 100, "logger": 101}, 1000, holds, waits, cpus=[0, 1])
    trainer = process.threads[0]
    trainer.run_queue_ns, trainer.cpu_ns = queued_ms * 10**6, cpu_ms * 10**6
    made_up.write(box / "trace.json", process)
    return box.report("trace.json", "--victim", "MainThread")


@pytest.mark.parametrize("queued_ms", [110, 390])
def test_queueing_behind_the_holder_is_charged_to_the_hold(box, queued_ms):
    report = queued_beside_a_holder(box, held=4, waited=0, cpu_ms=10, queued_ms=queued_ms)
    assert (report["verdict"], report["wait_percent"]) == ("contended", 0)
    assert report["lost_percent"] == pytest.approx(queued_ms / 10, abs=0.5)
    assert report["holders"][0]["thread"] == "logger"
    assert "cpu_starved" not in reports.kinds(report)


def test_queueing_and_then_waiting_for_one_hold_are_one_row(box):
    report = queued_beside_a_holder(box, held=6, waited=2, cpu_ms=10)
    (holder,) = report["holders"]
    assert (round(holder["caused_wait_ms"]), round(holder["lost_ms"], -1)) == (200, 600)
    assert reports.kinds(report) == ["long_hold"]


def test_queueing_at_other_times_than_the_holds_is_a_lack_of_cores(box):
    report = queued_beside_a_holder(box, held=4, waited=0, cpu_ms=20, back_after=3)
    assert (report["verdict"], reports.kinds(report)) == ("not_contended", ["cpu_starved"])


@pytest.mark.parametrize(("cpu_ms", "is_said"), [(60, True), (590, False)])
def test_a_holders_wait_for_a_core_is_not_its_lines_fault(box, cpu_ms, is_said):
    process = made_up.stalled_loop(steps=20)
    process.threads[1].cpu_ns, process.threads[1].run_queue_ns = cpu_ms * 10**6, 700 * 10**6
    made_up.write(box / "trace.json", process)
    report = box.report()
    assert ("no fault of the line" in report["headline"]) == is_said
    assert report["holders"][0]["run_queue_ms"] == pytest.approx(600 - cpu_ms, abs=0.1)


@pytest.mark.parametrize(
    ("held", "waited", "cpu_ms"),
    [(0.1, 0, 20), (4, 0, 400), (3, 3, 20)],
    ids=["hardly a hold", "works without the GIL", "waited through every hold"],
)
def test_queueing_that_holds_cannot_explain_is_a_lack_of_cores(box, held, waited, cpu_ms):
    report = queued_beside_a_holder(box, held=held, waited=waited, cpu_ms=cpu_ms)
    assert reports.kinds(report)[0] == "cpu_starved"
    assert "which is not the GIL" in reports.message(report, "cpu_starved")


def test_collections_are_one_row_whoever_sets_them_off(box):
    stalls = [(name, Site((own(n),), (), "gc", None, 2), 9 + n) for n, name in enumerate("ab")]
    (holder,) = stalled_by(box, *stalls)["holders"]
    assert (holder["cause"], holder["thread"], holder["threads"]) == ("gc", "b", 2)


def test_an_import_is_one_row_through_packages_collections_and_the_users_modules(box):
    outer = (IMPORTER, own(5, "warm_up"), *THREAD)
    module = (IMPORTER, Frame("/project/models.py", 2, "<module>"), *outer)
    report = stalled_by(
        box,
        ("warm", Site((library("zoo/__init__.py", 3, "<module>"), *module), cause="python"), 5),
        ("warm", Site((library("zoo/a.py", 3, "<module>"), *outer), (), "gc", None, 0), 3),
        ("warm", Site(module[1:], (NativeFrame("crunch", "libc.so.6"),), "native"), 4),
    )
    assert (len(report["holders"]), reports.kinds(report)) == (1, ["import"])
    assert "importing zoo (train.py:5)" in report["headline"]


def test_a_librarys_thread_is_one_row_named_by_its_entry_point(box):
    entry = (library("board/writer.py", 9, "run"), *THREAD)
    lines = [library("board/crc.py", 1, "crc"), library("proto/wire.py", 2, "encode")]
    stalls = [("Thread-1", Site((f, *entry), cause="python"), 6 - f.line) for f in lines]
    report = stalled_by(box, *stalls)
    assert [holder["package"] for holder in report["holders"]] == ["board"]
    assert "(board's run in writer.py, most often in crc)" in report["headline"]


@pytest.mark.parametrize(("called", "leads"), [("run", False), ("dumps", True)])
def test_a_line_that_only_starts_a_framework_does_not_lead(box, called, leads):
    stack = (
        library("codec/a.py", 7, "encode"),
        library("server/b.py", 1, called),
        own(40, "<module>"),
    )
    report = stalled_by(box, ("loop", Site(stack, (NativeFrame("crunch", "c.so"),), "native"), 30))
    assert ("train.py:40" in report["headline"], "a.py:7" in report["headline"]) == (
        leads,
        not leads,
    )


@pytest.mark.parametrize(
    ("native", "source", "named"),
    [
        (["helper", "libzoo.so+0x1f0"], "out.write(zoo.dumps(rows))", "(zoo.dumps, "),
        (["helper", "libzoo.so+0x1f0"], "first(a), second(b)", "(zoo, "),
        (["helper", "(generated code)", "call"], "return len(kernel(n))", "(kernel by zoo, "),
        (["helper", "zoo::io::Reader::parse"], "reader.parse()", "(Reader::parse in zoo, "),
    ],
)
def test_a_function_with_no_name_goes_by_the_python_call(box, native, source, named):
    frames = tuple(NativeFrame(name, "libzoo.so", "zoo") for name in native)
    report = stalled_by(box, ("logger", Site((own(7, source=source),), frames, "native"), 30))
    assert named in report["headline"]
    assert "0x" not in box.gilmon("report", "trace.json", "--all").out


@pytest.mark.parametrize("stray", [(), (NativeFrame("getpid", "libc.so.6"),)])
def test_a_stray_sample_does_not_replace_the_stack_of_nearly_all_the_wait(box, stray):
    native = (NativeFrame("read", "libc.so.6"), NativeFrame("fetch", "libzoo.so", "zoo"))
    usual = Site((own(7),), native, "blocked", "read", hides_entry=True)
    stalls = ("logger", usual, 60), ("logger", Site((own(7),), stray, "blocked", "read"), 0.3)
    assert reports.native_names(stalled_by(box, *stalls)["holders"][0]) == "read fetch"


def test_no_name_breaks_the_layout(box):
    name = "x" * 3000 + "\n" * 50 + " y" * 500
    place = Site((Frame(f"/{name[:3000]}.py", 7, name),), (NativeFrame(name, name),), "native")
    report = stalled_by(box, (name, place, 30), steps=range(100, 600, 100))
    assert len(report["headline"]) < 350
    assert len(box.gilmon("report", "trace.json", "--all").out.splitlines()) < 110


def test_what_cost_next_to_nothing_gets_no_advice(box):
    process = made_up.process(TWO, 60_000, [("logger", 0, 25, site(7))], [("MainThread", 0, 25)])
    made_up.write(box / "trace.json", process)
    report = box.report()
    assert (report["verdict"], report["findings"]) == ("not_contended", [])
    assert "took 25 ms. The longest hold was logger in native code (crunch" in report["headline"]


def test_asking_for_more_rows_never_gives_fewer(box):
    stalled_by(box, ("a", site(1), 900), *(("b", site(line), 1) for line in range(2, 9)))
    tables = (box.gilmon("report", "trace.json", "--top", top).out for top in range(3, 7))
    assert [len(re.findall(r"train.py:\d in work", table)) for table in tables] == [3, 4, 5, 6]


def test_the_rank_that_cost_most_comes_first_and_a_millisecond_is_no_finding(tmp_path):
    for rank in range(2):
        inside = [("MainThread", 5 * n + (n % 2 == rank) * 1.6, 5 * n + 3) for n in range(2)]
        activities = [(*span, Activity.COLLECTIVE) for span in inside]
        activities.append(("MainThread", 11 if rank else 1911, 1912, Activity.BARRIER))
        facts = {"rank": rank, "world_size": 2, "backend": "gloo", "recording": str(rank)}
        holds = [("MainThread", 0, 1, None)]
        process = made_up.process(
            TWO, 1913, holds, [], steps=[5, 10], activities=activities, **facts
        )
        made_up.write(tmp_path / f"trace.rank{rank}.json", process)
    (finding,) = gilmon.load(tmp_path).to_dict()["findings"]
    assert finding["message"].endswith("rank 0 kept the others waiting in barrier for 1.90 s.")


def test_a_calm_job_has_a_short_report_however_many_its_ranks(tmp_path):
    for rank in range(20):
        facts = {"rank": rank, "world_size": 20, "recording": str(rank)}
        holds = [("MainThread", 0, 500, None), ("logger", 600, 700, None)]
        process = made_up.process(TWO, 1000, holds, [], steps=range(100, 1001, 100), **facts)
        made_up.write(tmp_path / f"trace.rank{rank}.json", process)
    assert len(gilmon.load(tmp_path).in_full().splitlines()) <= 30


@pytest.mark.parametrize(("later_ms", "warns"), [(200, False), (60_000, True)])
def test_merge_says_when_its_inputs_do_not_overlap(box, later_ms, warns):
    made_up.write(box / "a.json", made_up.stalled_loop())
    made_up.write(box / "b.json", made_up.stalled_loop(start=made_up.START + later_ms * 10**6))
    assert ("overlap" in box.gilmon("merge", "a.json", "b.json", "-o", "c.json").err) == warns


def test_a_block_inside_a_library_is_shown_at_the_librarys_line(box):
    stack = (
        Frame("/usr/lib/python3.11/threading.py", 327, "wait"),
        Frame("/usr/lib/python3.11/queue.py", 90, "join"),
        Frame("/env/site-packages/board/writer.py", 12, "flush"),
    )
    holds = [("MainThread", 0, 10, None), ("writer", 20, 30, None), ("MainThread", 90, 100, None)]
    blocks = [("MainThread", 10, 90, Site(stack), "writer")]
    threads = {"MainThread": 100, "writer": 101}
    process = made_up.process(threads, 100, holds, [], steps=[100], blocks=blocks)
    text = gilmon.load(made_up.write(box / "trace.json", process)).in_full()
    assert "writer.py:12 in flush (board)" in text
    assert "threading.py" not in text


@pytest.mark.parametrize(("files", "pools"), [(("board.py", "bar.py"), 0), (("a.py", "a.py"), 1)])
def test_threads_that_only_share_the_default_name_are_no_pool(box, files, pools):
    holds = [("MainThread", 0, 10, None), ("Thread-1", 20, 40, None), ("Thread-2", 50, 70, None)]
    process = made_up.process({"MainThread": 100, "Thread-1": 101, "Thread-2": 102}, 100, holds, [])
    for thread, file in zip(process.threads[1:], files, strict=True):
        thread.seen_holding = ((Frame(f"/project/{file}", 1, "run"), 5),)
    assert len(gilmon.load(made_up.write(box / "trace.json", process)).to_dict()["pools"]) == pools
