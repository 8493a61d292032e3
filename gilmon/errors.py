"""The errors that gilmon raises, and how it tells the program's own from them."""

import functools
import opcode
import signal
import traceback
from types import FrameType


class GilmonError(Exception):
    """The base of every error that gilmon raises. Its message is one sentence for the user."""


class UnreadableError(GilmonError):
    """A file is not a trace, or is beyond repair."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}.")
        self._parts = str(path), reason

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._parts


class NoGilDataError(GilmonError):
    """A file is a valid trace, but gilmon did not record it."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} has no GIL data; record some with `with gilmon.trace():` or `gilmon run`."
        )


def positive(name: str, value: object) -> float:
    """Checks that an argument of a public function is a positive number, and returns it capped."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise GilmonError(f"{name} must be a positive number, not {value!r}.")
    # In seconds this is thirty years, and still fits the native core's nanoseconds.
    return min(value, 1e9)


def reason_of(error: BaseException) -> str:
    """Returns what went wrong, as a clause that fits into a sentence."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split()).rstrip(".") or type(error).__name__


def pass_on_interruption(error: BaseException) -> None:
    """Raises `error` again if it comes from a signal handler or another thread of the program's.

    Those come between any two bytecodes, ours too, and may be of any type. So whatever
    catches an exception inside the program calls this first.
    """
    if is_interruption(error):
        raise error


def is_interruption(error: BaseException) -> bool:
    codes = [_code_of(signal.getsignal(number)) for number in signal.valid_signals()]
    return _was_sent(error) or any(
        any(frame.f_code is code for code in codes) or _was_given_its_caller(frame)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _was_sent(error: BaseException) -> bool:
    """Returns whether PyThreadState_SetAsyncExc sent the error, as it does for timeouts. Such an
    error has no arguments, and comes from a place where no `raise` stands."""
    innermost = error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    if error.args or innermost is None or isinstance(error, MemoryError):
        return False
    return innermost.tb_frame.f_code.co_code[innermost.tb_lasti] != opcode.opmap["RAISE_VARARGS"]


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Returns whether the frame was passed its caller's frame, as a signal handler is. This finds a
    handler that removed itself before it raised."""
    if str(frame.f_globals.get("__name__")).startswith("gilmon."):
        return False  # Its locals hold the error, and a copy of them would keep every frame alive.
    values = [v for x in frame.f_locals.values() for v in (x if type(x) is tuple else (x,))]
    return frame.f_back is not None and any(value is frame.f_back for value in values)


class ignoring:  # noqa: N801
    """Stands in for contextlib.suppress in code that runs inside the program.

    It is not a generator: from Python 3.12, an error caught in one is part of a reference cycle,
    which keeps the program's frames and their tensors alive until the next collection.
    """

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _where: object) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)
