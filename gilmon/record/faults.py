"""Keeps gilmon's own faults away from the program, and tells the report what they cost."""

from gilmon.errors import ignoring, pass_on_interruption, reason_of
from gilmon.messages import notify
from gilmon.record.extension import native, notice

# These sentences say what the recording has lost so far. Each spool gets them, whenever it opens.
degradations: list[str] = []


def degrade(sentence: str) -> None:
    if sentence not in degradations:
        degradations.append(sentence)
        native.add_notes(notice("degraded", sentence))
        notify(sentence)


def contain(error: Exception, loss: str) -> None:
    """Keeps an error of ours from reaching the program. `loss` names what the trace then lacks."""
    pass_on_interruption(error)
    degrade(f"The trace may lack {loss}: {reason_of(error)}.")


class contained(ignoring):  # noqa: N801
    """Goes around whatever we do inside one of the program's own calls."""

    def __init__(self, loss: str) -> None:
        super().__init__(Exception)
        self._loss = loss

    def __exit__(self, kind: object, error: BaseException | None, where: object) -> bool:
        if not isinstance(error, Exception) or not super().__exit__(kind, error, where):
            return False
        contain(error, self._loss)
        return True
