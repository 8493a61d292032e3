"""Random histories of a GIL, checked against sums worked out the slow way."""

import itertools
import random
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import made_up, made_up_spool
from support.fuzzing import fuzzing

import gilmon
from gilmon.activities import Activity
from gilmon.blame import engine
from gilmon.blame.recording import process_facts, read_process
from gilmon.merging import merge
from gilmon.model import GRID_NS, tables_of
from gilmon.spool import reader
from gilmon.spool.layout import ACQUIRE, GAP, RELEASE, RUNNING, WAIT, WAITER, Mark

THREADS = {1: "thread a", 2: "thread b", 3: "thread c", 4: "thread d"}
TIDS = {name: tid for tid, name in THREADS.items()}
TRAINER = 1
# The budgets of holds and of slices.
BUDGETS = {"whole": (10**6, 10**6), "uncontended": (0, 10**6), "some": (0, 60), "all": (0, 2)}


class History:
    """In each move a thread does the one thing that it can. Every hold and wait has one sample."""

    def __init__(self, moves):
        self.now, self.turns = 800, []
        self.holder, self.line, self.waiting = None, 0, {}
        self.is_own_work = self.is_fetching = False
        self.held, self.acquired, self.caused, self.waited_at = (Counter() for _ in range(4))
        self.waits = defaultdict(list)
        self.step_waits, self.step_data, self.stepped = [0], [0], False
        for thread, pause, line, also in moves:
            self._events, self._samples, self._marks = [], [], []
            self._move(thread, line)
            self._pass(2 * GRID_NS)
            self._mark(also)
            self._pass(pause * GRID_NS)
            if self.holder and self.waiting:
                self._samples.append((self.now - GRID_NS, RUNNING, self.holder, self.line))
            self.turns.append((self.now, self._events, self._samples, self._marks))

    def _move(self, thread, line):
        if thread == self.holder:
            kind, self.holder = RELEASE, None
        elif self.holder is None:
            self._pass(GRID_NS)  # A wait ends this much before its hold.
            self.waiting.pop(thread, None)
            self._pass(GRID_NS)
            kind, self.holder, self.line = ACQUIRE, thread, line
            self.acquired[thread] += 1
        else:
            kind = WAIT
            if thread not in self.waiting:
                self.waiting[thread] = line
                self.waits[thread].append(0)
                self._samples.append((self.now, WAITER, thread, line))
        self._events.append((self.now, kind, thread))

    def _mark(self, what):
        if self.holder != TRAINER:
            return
        if what == "step":
            self._marks.append((self.now, Mark.STEP, TRAINER, 0))
            self.step_waits.append(0)
        elif what == "own work":
            self.is_own_work = not self.is_own_work
            kind = Mark.SPAN_BEGIN if self.is_own_work else Mark.SPAN_END
            time = self.now + GRID_NS * (not self.is_own_work)
            self._marks.append((time, kind, TRAINER, Activity.OWN_WORK))

    def _pass(self, time):
        self.now += time
        if self.is_own_work:
            return
        self.held[self.holder] += time
        for waiter, line in self.waiting.items():
            self.waits[waiter][-1] += time
            self.waited_at[waiter, line] += time
            self.step_waits[-1] += time * (waiter == TRAINER)
            if self.holder:
                self.caused[waiter, self.holder, self.line] += time

    def pieces(self, turns_in_a_chunk):
        """The spool, as the writer appends it, each piece with the time up to which it reaches."""
        yield 0, made_up_spool.beginning(THREADS)
        for first in range(0, len(self.turns), turns_in_a_chunk):
            times, *tables = zip(*self.turns[first : first + turns_in_a_chunk], strict=True)
            events, samples, marks = (list(itertools.chain(*table)) for table in tables)
            data = made_up_spool.events(events) + made_up_spool.samples(samples)
            yield (
                times[-1] - GRID_NS,
                data + made_up_spool.marks(marks) + made_up_spool.heartbeat(times[-1]),
            )
        yield self.now, made_up_spool.stop(self.now)

    def folder(self, parent, turns_in_a_chunk):
        return made_up_spool.folder(
            parent, b"".join(data for _, data in self.pieces(turns_in_a_chunk))
        )


def random_moves(seed, count):
    rng = random.Random(seed)
    # From holds that are joined before any blame to holds that have samples of their own.
    pauses = rng.choice([(2, 300), (2, 30_000), (13_000, 90_000)])
    also = rng.choice([[None], [None] * 5 + ["step"], [None] * 20 + ["step"] * 4 + ["own work"]])
    return [
        (rng.choice(list(THREADS)), rng.randint(*pauses), rng.randint(1, 3), rng.choice(also))
        for _ in range(count)
    ]


def set_budgets(monkeypatch, folding):
    monkeypatch.setattr(engine, "HOLD_BUDGET", BUDGETS[folding][0])
    monkeypatch.setattr(engine, "SLICE_BUDGET", BUDGETS[folding][1])
    monkeypatch.setattr(engine, "ALWAYS_WHOLE", 2)


def ns(milliseconds):
    return round(milliseconds * 1e6)


def check_totals(path, history):
    report = gilmon.load(path, victim="thread").to_dict()
    for thread in report["threads"]:
        tid, waits = thread["tid"], history.waits[thread["tid"]]
        assert ns(thread["held_ms"]) == history.held[tid]
        assert thread["acquisitions"] == history.acquired[tid]
        assert ns(thread["waited_ms"]) == sum(waits)
        assert thread["waits"] == sum(map(bool, waits))
        assert ns(thread["max_wait_ms"]) == max(waits, default=0)
    assert [ns(step["gil_wait_ms"]) for step in report["steps"]] == history.step_waits[:-1]
    waited_at = Counter()
    for site in report["wait_sites"]:
        waited_at[TIDS[site["thread"]], site["stack"][0]["line"]] += ns(site["waited_ms"])
    assert waited_at == history.waited_at
    caused = Counter()
    for thread in report["threads"]:
        for holder in gilmon.load(path, victim=thread["name"]).to_dict()["holders"]:
            key = thread["tid"], TIDS[holder["thread"]], holder["stack"][0]["line"]
            caused[key] += ns(holder["caused_wait_ms"])
    return caused


@fuzzing
@given(
    seed=st.integers(0, 10**6),
    count=st.integers(1, 300),
    turns_in_a_chunk=st.sampled_from([3, 20, 300]),
    folding=st.sampled_from(list(BUDGETS)),
)
def test_who_kept_whom_waiting_where_is_exact_however_it_is_batched_and_folded(
    tmp_path, monkeypatch, seed, count, turns_in_a_chunk, folding
):
    set_budgets(monkeypatch, folding)
    monkeypatch.setattr(reader, "BATCH_BYTES", 1)
    history = History(random_moves(seed, count))
    folder = history.folder(tmp_path, turns_in_a_chunk)
    process = read_process(reader.Spool(folder / "main.gil"))
    single = process.holds[process.holds.count == 1]
    assert (single.end[:-1] <= single.start[1:]).all()
    for thread in range(len(process.threads)):
        for tables in ((process.holds, process.waits), (process.folded_waits,), (process.blame,)):
            own = [table[table.thread == thread] for table in tables]
            rows = {row for table in own for row in zip(table.start, table.end, strict=True)}
            assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(rows)))

    merge([folder], tmp_path / "t.json")
    assert check_totals(tmp_path / "t.json", history) == history.caused
    (tmp_path / "edited.json").write_bytes((tmp_path / "t.json").read_bytes() + b" ")
    assert (
        gilmon.load(tmp_path / "t.json").to_dict()
        == gilmon.load(tmp_path / "edited.json").to_dict()
    )


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize("name", ["t.json", "t.json.gz", "t.pftrace"])
def test_a_folded_trace_stays_within_its_budget_and_keeps_the_longest_waits(
    tmp_path, monkeypatch, name
):
    monkeypatch.setattr(engine, "HOLD_BUDGET", 500)
    monkeypatch.setattr(engine, "SLICE_BUDGET", 3000)
    monkeypatch.setattr(reader, "BATCH_BYTES", 50_000)
    rng = random.Random(0)
    history = History(
        [(rng.randint(1, 4), rng.randint(2, 900), rng.randint(1, 3), None) for _ in range(100_000)]
    )
    folder = history.folder(tmp_path, 500)
    process = read_process(reader.Spool(folder / "main.gil"))
    assert len(process.holds) + len(process.waits) + len(process.folded_waits) <= 3000
    every_wait = sorted(itertools.chain(*history.waits.values()))
    assert len(every_wait) > 10_000
    assert (
        sorted(process.waits.duration)[-engine.ALWAYS_WHOLE :] == every_wait[-engine.ALWAYS_WHOLE :]
    )
    merge([folder], tmp_path / name)
    merge([tmp_path / name], tmp_path / "again.json")
    assert check_totals(tmp_path / "again.json", history) == history.caused
    assert gilmon.load(tmp_path / name).to_dict() == gilmon.load(folder).to_dict()


@pytest.mark.parametrize("folding", BUDGETS)
def test_the_engine_follows_a_spool_that_grows(tmp_path, monkeypatch, folding):
    """Asked at any time, it has all so far; and asking changes nothing."""
    set_budgets(monkeypatch, folding)
    moves = random_moves(5, 400)
    history, path, following = History(moves), tmp_path / "main.gil", None
    for index, (until, data) in enumerate(history.pieces(20)):
        with path.open("ab") as file:
            file.write(data[:11])  # The writer may be caught in the middle of a chunk.
            file.flush()
            if following:
                spool.catch_up()  # noqa: F821
            file.write(data[11:])
        if following is None:
            spool = reader.Spool(path)
            following = engine.Engine(spool, process_facts(spool), spool.clock.start, {})
        spool.catch_up()
        following.advance(made_up.START + until)
        process, so_far = following.process(), History(moves[: 20 * index])
        waits = len(process.waits) + process.folded_waits.count.sum()
        assert waits == sum(map(len, so_far.waits.values()))
        assert process.holds.count.sum() == so_far.acquired.total()
    assert check_totals(made_up.write(tmp_path / "t.json", process), history) == history.caused


def test_what_the_engine_keeps_between_batches_does_not_grow(tmp_path, monkeypatch):
    """Even while one thread waits throughout."""
    monkeypatch.setattr(engine, "HOLD_BUDGET", 100)
    monkeypatch.setattr(engine, "SLICE_BUDGET", 2000)
    monkeypatch.setattr(reader, "BATCH_BYTES", 20_000)
    rng = random.Random(0)
    moves = [(1, 9, 1, None), (4, 9, 1, None)]
    moves += [
        (rng.randint(1, 3), rng.randint(2, 900), rng.randint(1, 3), None) for _ in range(100_000)
    ]
    spool = reader.Spool(History(moves).folder(tmp_path, 200) / "main.gil")
    following, rows = engine.Engine(spool, process_facts(spool), spool.clock.start, {}), []

    def count_rows(_):
        kept = [following._samples, following._activities, following._pairing._open]
        kept += [table for tables in following._tables for table in tables_of(tables).values()]
        rows.append(sum(map(len, kept)))

    following.advance(spool.clock.end, count_rows)
    assert len(rows) > 50
    assert max(rows) < 4 * 2000


@pytest.mark.parametrize(("ending", "named"), [(Mark.CALL_LEAVE, True), (Mark.CALLS_LOST, False)])
def test_a_call_that_ends_in_a_later_batch_counts_if_its_end_is_seen(
    tmp_path, monkeypatch, ending, named
):
    monkeypatch.setattr(reader, "BATCH_BYTES", 1)
    events = [(800, ACQUIRE, 2), (2400, WAIT, 1), (80_000, RELEASE, 2), (88_000, ACQUIRE, 1)]
    parts = [
        made_up_spool.beginning(THREADS),
        made_up_spool.note("call", id=1, parent=0, line=0, function="work", file="/project/a.py"),
        made_up_spool.note("call", id=2, parent=1, line=7, function="crunch"),
        made_up_spool.marks([(1600, Mark.CALL_ENTER, 2, 2)]),
        made_up_spool.events(events),
        made_up_spool.events([(160_000, RELEASE, 1), (168_000, ACQUIRE, 2)]),
        made_up_spool.marks([(176_000, ending, 2, 0)]),
        made_up_spool.stop(184_000),
    ]
    (holder,) = gilmon.load(made_up_spool.folder(tmp_path, b"".join(parts))).to_dict()["holders"]
    assert [frame["function"] for frame in holder["native"]] == ["crunch"] * named


def test_nothing_is_paired_across_lost_events(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 1)
    kinds = [(ACQUIRE, 1), (WAIT, 2), (GAP, 0), (RELEASE, 1), (ACQUIRE, 2), (RELEASE, 2)]
    events = [(800 * (index + 1), *kind) for index, kind in enumerate(kinds)]
    for size in (1, 2, 6):
        chunks = [made_up_spool.events(events[i : i + size]) for i in range(0, 6, size)]
        data = b"".join([made_up_spool.beginning(THREADS), *chunks, made_up_spool.stop(8000)])
        process = read_process(reader.Spool(made_up_spool.folder(tmp_path, data) / "main.gil"))
        # What was open lasts until the gap, which begins at the last event or at its own time.
        (gap,) = zip(process.activities.start, process.activities.end, strict=True)
        assert gap[1] == process.start + 3200
        assert process.holds.end.tolist() == [gap[0], process.start + 4800]
        assert process.holds.held[1] == 800
        assert (process.waits.end < gap[0]).all()
