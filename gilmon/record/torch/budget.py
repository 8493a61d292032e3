"""Decides which ops torch.profiler records. It keeps them all in memory until it stops."""

from gilmon.record.extension import native
from gilmon.record.step_ends import StepEnds

# This is the limit until the first step ends, which in a program without steps is never.
SET_UP_OPS = 100_000
# After that, whole steps are recorded until both of these numbers have been reached.
_STEADY_OPS = 100_000
_STEADY_STEPS = 3
# No more ops than this are ever recorded in all.
_MOST_OPS = 400_000


class Budget:
    def __init__(self) -> None:
        self._is_spent = False
        # The ops recorded by the end of each step.
        self._ends: list[int] = []
        self._steps = StepEnds()

    @property
    def has_stepped(self) -> bool:
        return bool(self._ends)

    def on_step(self, optimizer: int | None) -> None:
        """Updates the limit after a step. `optimizer` is None if the program marked it itself."""
        if self._is_spent or not self._steps.ends_a_step(optimizer):
            return
        ends = self._ends
        if self._steps.count == 1:
            ends.clear()
        ends.append(native.ops_recorded())
        if len(ends) > 1:
            has_enough = len(ends) > _STEADY_STEPS and ends[-1] - ends[0] >= _STEADY_OPS
            next_would_be_cut = 2 * ends[-1] - ends[-2] > _MOST_OPS
            self._is_spent = has_enough or next_would_be_cut
            del ends[1:-_STEADY_STEPS]
        native.limit_ops(0 if self._is_spent else _MOST_OPS)
