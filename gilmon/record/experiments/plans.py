"""Lays out a round of experiments: a block of plain steps, and then one block for each trial."""

import math
import random
from dataclasses import asdict, dataclass
from typing import Any

from gilmon.record.experiments.survey import Seen
from gilmon.record.experiments.trials import Trial

_USUAL_STEPS = 10
_FEWEST_STEPS = 4
# A block of slow steps has fewer of them. A thread is held back for no longer than the second
# figure, or than four steps.
_USUAL_NS = 1e9
_LONGEST_HOLD_NS = 2e9
# Nor is it held at all where a step may take longer than this.
LONGEST_STEP_NS = 10e9
# With quick and even steps, a survey and the rounds of one trial take so many.
FEWEST_IN_ALL = 120
# The other ranks have this long to hear of a round, while they take its plain steps.
_NOTICE_STEPS = 12
_NOTICE_NS = 150e6


@dataclass(frozen=True)
class Block:
    """It has the steps before `end`. Those before `timed_from` let the last change wear off."""

    trial: Trial | None
    timed_from: int
    end: int

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Block":
        return cls(
            fields["trial"] and Trial(**fields["trial"]), fields["timed_from"], fields["end"]
        )

    def fields(self) -> dict[str, Any]:
        return asdict(self)


def lay_out(
    first: int, trials: list[Trial], ranks: list[Seen], follows: list[Trial]
) -> list[Block]:
    """`follows` has the trials of the round before. The lengths are random, so that the blocks
    cannot keep time with a logger or a collector."""
    chance = random.Random(first)
    step_ns = max(seen.step_ns for seen in ranks)
    rhythm = math.ceil(max(seen.rhythm for seen in ranks))
    lag = math.ceil(max(seen.device_lag for seen in ranks))
    gc_period = math.ceil(max(seen.gc_period for seen in ranks))
    usual = min(max(round(_USUAL_NS / step_ns), _FEWEST_STEPS), _USUAL_STEPS)
    blocks: list[Block] = []

    def add(trial: Trial | None, settling: int, timed: int) -> None:
        start = blocks[-1].end if blocks else first
        blocks.append(Block(trial, start + settling, start + settling + timed))

    def add_plain(after: list[Trial], fewest: int) -> None:
        timed = max(usual, 2 * rhythm + chance.randrange(rhythm), 3 * lag, fewest)
        settling = bool(after) * (1 + chance.randrange(2 * rhythm - 1))
        if any(trial.kind.startswith("gc") for trial in after):
            settling += gc_period
        add(
            None,
            settling,
            timed * (1 + (len(ranks) > 1 and any(t.kind == "hold_back" for t in after))),
        )

    notice = max(_NOTICE_STEPS, math.ceil(_NOTICE_NS / step_ns)) if len(ranks) > 1 else 0
    add_plain(follows, notice)
    for trial in trials:
        timed = max(usual - 1, rhythm, 3 * lag)
        if trial.kind == "hold_back":
            # The work of the thread before has piled up, and would land in this block.
            if (before := blocks[-1].trial) and before.kind != "switch_interval":
                add_plain([before], 0)
            timed = min(timed, max(int(_LONGEST_HOLD_NS / step_ns), _FEWEST_STEPS) - 1)
        elif trial.kind == "gc_in_step":
            timed = math.ceil(timed / trial.value) * int(trial.value)
        add(trial, 1 + (trial.kind == "gc_in_step"), timed)
    return blocks
