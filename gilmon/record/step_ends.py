"""Tells which of the program's marks end a training step."""


class StepEnds:
    """The program's own marks count if it makes any. Of several optimizers, the one before the
    first repeat is taken to be the last in a step."""

    def __init__(self) -> None:
        self.count = 0
        self._optimizers: list[int] = []
        self._last_optimizer: int | None = None
        self._has_own_marks = False
        self._usual_end: int | None = -1  # This is the quick answer, once it is settled.

    def ends_a_step(self, optimizer: int | None) -> bool:
        """`optimizer` is None for a mark of the program's own. The first such restarts `count`."""
        if optimizer == self._usual_end:
            self.count += 1
            return True
        if optimizer is None and not self._has_own_marks:
            self._has_own_marks = True
            self.count = 0
        if optimizer is not None and self._last_optimizer is None and not self._has_own_marks:
            if optimizer in self._optimizers:
                self._last_optimizer = self._optimizers[-1]
            else:
                self._optimizers.append(optimizer)
        is_last = not self.count or optimizer == self._last_optimizer
        is_end = optimizer is None or (is_last and not self._has_own_marks)
        self.count += is_end
        if is_end and (self._has_own_marks or self._last_optimizer is not None):
            self._usual_end = optimizer
        return is_end
