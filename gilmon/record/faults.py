"""Keeps gilmon's own faults away from the program, and tells the report what they cost."""

from gilmon.errors import ignoring, reason_of
from gilmon.messages import notify
from gilmon.record.extension import native, notice

# These sentences say what the recording has lost so far. Each spool gets them, whenever it opens.
degradations: list[str] = []


def degrade(sentence: str) -> None:
    if sentence not in degradations:
        degradations.append(sentence)
        native.add_notes(notice("degraded", sentence))
        notify(sentence)


class contained(ignoring):  # noqa: N801
    """Keeps an error of ours from reaching the program. It goes around whatever we do inside one of
    the program's own calls. `loss` names what is missing from the trace if that fails."""

    def __init__(self, loss: str) -> None:
        super().__init__(Exception)
        self._loss = loss

    def __exit__(self, kind: object, error: BaseException | None, where: object) -> bool:
        if error is None or not super().__exit__(kind, error, where):
            return False
        degrade(f"The trace may lack {self._loss}: {reason_of(error)}.")
        return True


# This is made once, because after a step's work the caches are cold and each call costs
# microseconds.
MARKING_STEP = contained("steps")
