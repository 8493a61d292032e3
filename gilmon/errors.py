"""The errors that gilmon raises."""


class GilmonError(Exception):
    """The base of every error that gilmon raises. Its message is one sentence for the user."""


class UnreadableError(GilmonError):
    """A file is not a trace, or is beyond repair."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}.")


class NoGilDataError(GilmonError):
    """A file is a valid trace, but gilmon did not record it."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} has no GIL data; record some with `with gilmon.trace():` or `gilmon run`."
        )


def reason_of(error: BaseException) -> str:
    """What went wrong, as a clause that fits into a sentence."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split()).rstrip(".") or type(error).__name__
