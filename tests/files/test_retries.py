"""A wait that timed out and was tried again is one wait, unless the thread worked in between."""

import pytest

from gilmon.blame.blocks import BlockLog
from gilmon.model import NOBODY, Spans
from gilmon.spool.reader import BlockRecords

TRAINER, PRODUCER, MS = 1, 2, 1_000_000


def spans(pairs):
    return Spans.of([TRAINER] * len(pairs), *([p[end] * MS for p in pairs] for end in (0, 1)))


@pytest.mark.parametrize(
    ("again", "holds", "waits", "waker"),
    [
        pytest.param(31.1, [(31, 31.1)], [], PRODUCER, id="at once"),
        pytest.param(
            41.3, [(36, 36.1), (41.1, 41.3)], [(31, 36), (36.1, 41.1)], PRODUCER, id="gil"
        ),
        pytest.param(40, [(31, 31.1)], [], PRODUCER, id="no core"),
        pytest.param(40, [(31, 40)], [], NOBODY, id="python code"),
        pytest.param(40, [(31 + n, 31.05 + n) for n in range(9)], [], NOBODY, id="torch ops"),
        pytest.param(80, [(31, 31.1), (79.9, 80)], [], NOBODY, id="one long op"),
    ],
)
def test_what_lies_between_two_tries(again, holds, waits, waker):
    ends = [31 * MS, 100 * MS]
    records = BlockRecords.of(ends, [MS, again * MS], ends, TRAINER, [0, PRODUCER], 7)
    log = BlockLog(0)
    log.add(records, spans(holds), spans(waits))
    assert log.tables(100 * MS, Spans.empty())[0].by_start().waker.tolist() == [waker, PRODUCER]
