"""Random histories of a GIL, checked against sums worked out the slow way."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import made_up

import gilmon
from gilmon.blame import pairing
from gilmon.intervals import contended_parts
from gilmon.model import GRID_NS, Process, ProcessFacts, Site, Thread
from gilmon.spool.layout import ACQUIRE, GAP, RELEASE, WAIT
from gilmon.spool.reader import Events

THREADS = 4
moves = st.lists(
    st.tuples(st.integers(0, THREADS - 1), st.integers(2, 3000)), min_size=1, max_size=120
)


def play(moves):
    """Each move has a thread do the one thing that it can. Returns the events and the truth."""
    now, holder, waiting, events = made_up.START, None, set(), []
    held, waited, caused, acquired = Counter(), Counter(), Counter(), Counter()
    for thread, pause in moves:
        if thread == holder:
            kind, holder = RELEASE, None
        elif holder is None:
            kind, holder = ACQUIRE, thread
            acquired[thread] += 1
            waited[thread] -= GRID_NS * (thread in waiting)
            waiting.discard(thread)
        else:
            kind = WAIT
            waiting.add(thread)
        events.append((now + GRID_NS, kind, thread))
        now += pause * GRID_NS
        held[holder] += pause * GRID_NS
        caused[holder] += pause * GRID_NS * len(waiting)
        waited.update(dict.fromkeys(waiting, pause * GRID_NS))
    return events, now + GRID_NS, (held, waited, caused, acquired)


def blocks(events, size):
    return (Events(*np.array(events[i : i + size]).T) for i in range(0, len(events), size))


@settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    moves=moves, block=st.integers(1, 130), folding=st.sampled_from(["none", "uncontended", "all"])
)
def test_holds_never_overlap_and_blame_plus_handoff_is_the_wait(
    tmp_path, monkeypatch, moves, block, folding
):
    monkeypatch.setattr(pairing, "CONTENDED_BUDGET", 0 if folding == "all" else 10**6)
    monkeypatch.setattr(pairing, "_BUCKETS", 2)
    events, end, (held, waited, caused, acquired) = play(moves)
    holds, waits = pairing.pair_events(blocks(events, block), made_up.START, end, folding != "none")
    single = holds[holds.label == 1]
    assert (single.end[:-1] <= single.start[1:]).all()
    for thread in range(THREADS):
        rows = [
            (s, e)
            for spans in (holds, waits)
            for t, s, e, *_ in zip(*spans.columns, strict=True)
            if t == thread
        ]
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(rows)))

    threads = [Thread(index + 1, str(index), made_up.START, end) for index in range(THREADS)]
    blame = contended_parts(holds, waits)[0]
    process = Process(ProcessFacts(1), made_up.START, end, threads, [Site()], holds, waits, blame)
    path = made_up.write(tmp_path / "t.json", process)
    report = gilmon.load(path).to_dict()
    assert gilmon.load(path, victim="").to_dict() == report  # Read from the events this time.
    for index, thread in enumerate(report["threads"]):
        assert round(thread["held_ms"] * 1e6) == held[index]
        assert round(thread["waited_ms"] * 1e6) == waited[index]
        assert thread["acquisitions"] == acquired[index]
        blamed = sum(h["caused_wait_ms"] for h in report["holders"] if h["thread"] == str(index))
        assert blamed * 1e6 == pytest.approx(caused[index], abs=2)
    total = sum(holder["caused_wait_ms"] for holder in report["holders"]) + report["handoff_ms"]
    assert total * 1e6 == pytest.approx(sum(waited.values()), abs=5)


def test_nothing_is_paired_across_lost_events():
    kinds = [(ACQUIRE, 1), (WAIT, 2), (GAP, 0), (RELEASE, 1), (ACQUIRE, 2), (RELEASE, 2)]
    events = [(800 * (index + 1), *kind) for index, kind in enumerate(kinds)]
    for size in (1, 2, 6):
        holds, waits = pairing.pair_events(blocks(events, size), 0, 8000, False)
        assert (holds.thread.tolist(), holds.value.tolist(), len(waits)) == ([2], [800], 0)
