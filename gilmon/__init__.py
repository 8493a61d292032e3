"""gilmon, the GIL-contention profiler for PyTorch training.

The names in `__all__` are the whole public API. Every submodule is internal.
"""

from gilmon.version import VERSION as __version__  # noqa: F401, N811

__all__ = ["GilmonError", "arm", "expect", "listen", "load", "monitor", "trace"]

# Nothing else is imported yet, not even typing: under `python -m gilmon` the program's folder
# still leads the path, and a file in it may have the name of a standard module.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gilmon.errors import GilmonError
    from gilmon.record.arming import arm
    from gilmon.record.expecting import expect
    from gilmon.record.listening import listen
    from gilmon.record.monitoring import monitor
    from gilmon.record.tracing import trace
    from gilmon.report import load
else:
    _HOMES = {
        "GilmonError": "errors",
        "arm": "record.arming",
        "expect": "record.expecting",
        "listen": "record.listening",
        "load": "report",
        "monitor": "record.monitoring",
        "trace": "record.tracing",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gilmon' has no attribute {name!r}")
        value = globals()[name] = getattr(
            __import__(f"gilmon.{_HOMES[name]}", fromlist=[name]), name
        )
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


del TYPE_CHECKING
