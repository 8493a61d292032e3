"""What the report says of steps, ops and holders once a recording's waits have been folded."""

import numpy as np
import pytest
from support import made_up_spool
from support.convoy import LOGGER, MS, TRAINER, convoy

import gilmon
from gilmon.analysis.summarize import find_costs
from gilmon.analysis.summary import Selection
from gilmon.analysis.timeline.stretch import Recording
from gilmon.blame import engine
from gilmon.model import Spans
from gilmon.spool import reader
from gilmon.spool.folder import SpoolFolder
from gilmon.spool.layout import ACQUIRE, RELEASE, RUNNING, WAIT
from gilmon.traces.contents import read_contents


def fold_nearly_all(patch):
    patch.setattr(engine, "SLICE_BUDGET", 600)
    patch.setattr(engine, "ALWAYS_WHOLE", 5)
    patch.setattr(reader, "BATCH_BYTES", 30_000)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The report with every wait whole, and with nearly all of them folded."""
    spool = convoy(tmp_path_factory.mktemp("convoy"))
    whole = gilmon.load(spool).to_dict()
    with pytest.MonkeyPatch.context() as patch:
        fold_nearly_all(patch)
        (process,) = read_contents(SpoolFolder(spool)).ranks[0].processes
        assert len(process.waits) < 200
        return whole, gilmon.load(spool).to_dict()


@pytest.mark.parametrize(
    "key",
    [
        "headline",
        "wait_percent",
        "handoff_ms",
        "threads",
        "steps",
        "step_summary",
        "estimates",
        "ops",
        "gpu",
        "findings",
    ],
)
def test_it_is_what_it_would_be_with_every_wait_whole(both, key):
    whole, folded = both
    assert whole[key]
    assert folded[key] == whole[key]


def test_a_loss_to_a_collection_or_a_batch_is_still_told_from_the_gil(tmp_path, monkeypatch):
    """As the cause of a straggler is."""
    spool = SpoolFolder(convoy(tmp_path))

    def losses():
        (rank,) = read_contents(spool).ranks
        (process,) = rank.processes
        costs, _ = find_costs(Recording(rank, Selection()).cut(0, process.end), Selection())
        ledger = costs.ledger(np.array([True, False]))
        whole_run = Spans.of(0, [process.start], process.end)
        kinds = ledger.waited, ledger.kept_by_collections, ledger.fetching
        return [int(kind.within(whole_run)[0]) for kind in kinds]

    whole = losses()
    fold_nearly_all(monkeypatch)
    assert losses() == pytest.approx(whole, rel=1e-6)
    assert min(whole) > 50 * MS


def test_holders_keep_their_counts(both):
    for whole, folded in zip(*(report["holders"] for report in both), strict=True):
        for key in ("stack", "cause", "caused_wait_ms", "holds"):
            assert folded[key] == whole[key]
        assert folded["max_hold_ms"] == pytest.approx(whole["max_hold_ms"], abs=0.1)


def test_two_threads_that_had_one_id_are_not_folded_together(tmp_path, monkeypatch):
    fold_nearly_all(monkeypatch)
    now, parts = 800, [made_up_spool.beginning({TRAINER: "MainThread", LOGGER: "first"})]
    for turn in range(3000):
        events = [(now, ACQUIRE, LOGGER), (now + 800, WAIT, TRAINER), (now + 8800, RELEASE, LOGGER)]
        events += [(now + 9600, ACQUIRE, TRAINER), (now + 10_400, RELEASE, TRAINER)]
        if turn == 1234:
            ticks = made_up_spool.FIRST_TICKS + now + 4000
            parts.append(
                made_up_spool.note("thread", tid=LOGGER, ticks=ticks, name="second", new=1)
            )
        parts.append(made_up_spool.events(events))
        now += 11_200
    spool = made_up_spool.folder(tmp_path, b"".join([*parts, made_up_spool.stop(now)]))
    holders = gilmon.load(spool).to_dict()["holders"]
    assert {h["thread"]: (h["holds"], round(h["caused_wait_ms"] / 0.008, 6)) for h in holders} == {
        "first": (1234, 1234),
        "second": (1766, 1766),
    }


def test_a_hold_with_samples_at_many_instructions_is_one_hold(tmp_path, monkeypatch):
    fold_nearly_all(monkeypatch)
    now, parts = 800, [made_up_spool.beginning({TRAINER: "MainThread", LOGGER: "logger"})]
    for turn in range(1000):
        end = now + MS + 8 * turn
        events = [(now, ACQUIRE, LOGGER), (now + 800, WAIT, TRAINER), (end, RELEASE, LOGGER)]
        events += [(end + 800, ACQUIRE, TRAINER), (end + 1600, RELEASE, TRAINER)]
        # As many holds in which nobody waits, so that the thread's total is no guide.
        events += [(end + 2400, ACQUIRE, LOGGER), (end + 3200, RELEASE, LOGGER)]
        parts.append(made_up_spool.events(events))
        for instruction in range(1, 5):
            seen = [(now + instruction * 200_000, RUNNING, LOGGER, 2)]
            parts.append(made_up_spool.samples(seen, instruction))
        now = end + 4000
    spool = made_up_spool.folder(tmp_path, b"".join([*parts, made_up_spool.stop(now)]))
    (holder,) = gilmon.load(spool).to_dict()["holders"]
    assert holder["holds"] == pytest.approx(1000, rel=0.1)
