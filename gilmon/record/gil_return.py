"""Notes the import that turns a free-threaded interpreter's GIL on for good."""

import _imp
import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader

from gilmon.record.extension import native, note, places
from gilmon.record.faults import contained
from gilmon.record.patches import patched

_LOSS = "the import that turned the GIL on"


class _Watch:
    def __init__(self) -> None:
        self._is_noted = False

    def on_extension(self, module: object) -> None:
        with contained(_LOSS):
            if native.needs_gil(module) and self._is_news():
                self._note(_name_of(module), places(traceback.walk_stack(sys._getframe(1))))

    def look_back(self) -> None:
        """Notes the import that turned the GIL on before the recording began, if one did. It takes
        the first candidate, since sys.modules is in the order in which the imports ended."""
        with contained(_LOSS):
            if not self._is_news():
                return
            needing_gil = (
                name
                for name, module in sys.modules.copy().items()
                if native.needs_gil(module) and _is_extension(module)
            )
            self._note(next(needing_gil, ""), [])

    def _is_news(self) -> bool:
        return not self._is_noted and not native.capabilities()["gil_disabled"]

    def _note(self, module: str, stack: list[tuple[str, int, str]]) -> None:
        self._is_noted = True
        native.add_lasting_notes(
            note("gilimport", ticks=native.ticks(), module=module, stack=stack)
        )


def _own_attributes(module: object) -> dict[str, object]:
    """Returns the module's dictionary. Asking a lazy module for an attribute would load it."""
    attributes: dict[str, object] = object.__getattribute__(module, "__dict__")
    return attributes


def _name_of(module: object) -> str:
    return str(_own_attributes(module).get("__name__", ""))


def _is_extension(module: object) -> bool:
    return isinstance(_own_attributes(module).get("__loader__"), ExtensionFileLoader)


@contextlib.contextmanager
def watched() -> Iterator[None]:
    # With PYTHON_GIL or -X gil the user has decided, and an ordinary build has no choice.
    if "t" not in sys.abiflags or getattr(sys.flags, "gil", None) is not None:
        yield
        return
    watch = _Watch()
    watch.look_back()

    def noting(create: Callable[..., object]) -> object:
        return functools.partial(native.call_then, watch.on_extension, create)

    with patched(_imp, "create_dynamic", noting, _LOSS):
        yield
