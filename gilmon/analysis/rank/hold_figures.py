"""How long and how many the holds of some groups of blame were.

Here a row is a piece of a process's blame or, after those, a row of its folded blame.
"""

import numpy as np

from gilmon.analysis.rank.contention import Contention
from gilmon.intervals import Coverage, group, hold_of, max_by, sum_by
from gilmon.model import Floats, FoldedBlame, Ints, Mask, Spans, lasts_one_interval

_LONGEST = 1  # Its column among the figures.
# From outside, a hold is measured only to a millisecond or two.
_WHOLE_INTERVAL, _SAMPLED_WHOLE_INTERVAL = 0.9, 0.6


class HoldFigures:
    def __init__(self, contention: Contention, waits: Spans) -> None:
        self._process, self._folded = contention.process, contention.folded_blame
        process = self._process
        self._hold = hold_of(process.holds, process.blame)
        prompt = waits[lasts_one_interval(waits, process.facts.switch_interval_ns)]
        self._waiting = Coverage(waits), Coverage(prompt)

    def of(self, group_of_row: Ints, count: int) -> Floats:
        """For each group: time held, longest hold, holds, waits, and waits of one switch
        interval. A row that is in no group has -1."""
        of_piece, of_folded = np.split(group_of_row, [len(self._process.blame)])
        whole = self._whole(of_piece, count)
        brief = _folded(self._folded[of_folded >= 0], of_folded[of_folded >= 0], count)
        figures = whole + brief
        figures[:, _LONGEST] = np.maximum(whole[:, _LONGEST], brief[:, _LONGEST])
        return figures

    def are_whole(self) -> Mask:
        """For each row, whether someone waited through its hold for a whole switch interval."""
        holds, folded = self._process.holds, self._folded
        facts = self._process.facts
        share = _SAMPLED_WHOLE_INTERVAL if facts.is_sampled else _WHOLE_INTERVAL
        interval_ns = share * facts.switch_interval_ns
        contended = sum_by(self._hold, self._process.blame.held, len(holds))
        is_whole = (contended >= interval_ns * holds.count)[self._hold]
        # A folded row has only its share of each hold's count, and that is rounded.
        return np.append(is_whole, folded.caused >= interval_ns * np.maximum(folded.holds - 0.5, 0))

    def _whole(self, group_of_piece: Ints, count: int) -> Floats:
        blame, blamed = self._process.blame, group_of_piece >= 0
        # A hold is shared out by the sampled part of it, since nobody waited in the rest.
        sampled = sum_by(self._hold, blame.duration, len(self._process.holds))
        first, same = group(group_of_piece[blamed], self._hold[blamed])
        owner, rows = group_of_piece[blamed][first], self._hold[blamed][first]
        holds = self._process.holds[rows]
        held = holds.held * sum_by(same, blame.duration[blamed], len(first)) / sampled[rows]
        middles = (blame.start + blame.duration // 2)[blamed][first]
        columns: list[Floats] = [
            sum_by(owner, held, count),
            max_by(owner, held / np.maximum(holds.count, 1), count),
            sum_by(owner, holds.count, count),
            *(sum_by(owner, some.level[some.stretch(middles)], count) for some in self._waiting),
        ]
        return np.stack(columns, axis=1)


def _folded(blame: FoldedBlame, holder: Ints, count: int) -> Floats:
    """Several victims may have sat through the same holds, so those of the victim
    that sat through the most are counted."""
    first, same = group(holder, blame.thread)
    held, holds = (
        max_by(holder[first], sum_by(same, column, len(first)), count)
        for column in (blame.caused, blame.holds)
    )
    waits, prompt = (sum_by(holder, c, count) for c in (blame.waits, blame.waits_of_one_interval))
    return np.stack((held, max_by(holder, blame.longest, count), holds, waits, prompt), axis=1)
