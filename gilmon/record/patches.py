"""Reversible changes to other modules. docs/limits.md lists them all."""

import contextlib
import functools
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gilmon.record.faults import contained

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any], loss: str) -> Iterator[bool]:
    """Replaces an attribute with wrap(attribute). If it cannot, the report names the `loss`, and
    this yields False.

    If someone has wrapped our wrapper by the end, it stays, so wrappers must be harmless then.
    """
    original = replacement = _ABSENT
    try:
        with contained(loss):
            original = vars(owner).get(name, _ABSENT)
            replacement = wrap(getattr(owner, name))
            setattr(owner, name, replacement)
        yield replacement is not _ABSENT and vars(owner).get(name) is replacement
    finally:
        if replacement is not _ABSENT and vars(owner).get(name) is replacement:
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class _StandIn(functools.partial[Any]):
    """Replaces a built-in function. Like one, and unlike a Python function, it does not become a
    bound method when it is stored in a class."""

    def __get__(self, *_: object) -> Any:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self.args, 0)  # It is pickled as the function that it wraps.


def preceded(hook: Callable[..., None], loss: str) -> Callable[[Any], Any]:
    """Returns a `wrap` for a built-in function that shows `hook` each call's arguments first."""

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with contained(loss):
            hook(*args)
        return function(*args, **kwargs)

    return passed_to(call)


def passed_to(caller: Callable[..., Any], *more: object) -> Callable[[Any], Any]:
    """Returns a `wrap` for a built-in function that hands each call to `caller`, which gets the
    function, then `more`, and then the call's arguments."""
    return lambda function: functools.update_wrapper(_StandIn(caller, function, *more), function)


class _ImportWatcher:
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False
        self.active = True

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        # A loader that serves many modules, as for a zip file, is left alone.
        if spec is not None and getattr(spec.loader, "name", None) == fullname:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call_back(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                if self.active:
                    with contained(f"what {fullname} does"):
                        self._callback()

            loader.exec_module = execute_then_call_back
        return spec


@contextlib.contextmanager
def when_imported(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Calls back now if the module is there, and otherwise as soon as the program imports it."""
    if sys.modules.get(name) is not None:
        callback()
        yield
        return
    watcher = _ImportWatcher(name, callback)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        watcher.active = False
        # The list is None by the time that Python collects a patch which lasted until exit.
        if watcher in (sys.meta_path or ()):
            sys.meta_path.remove(watcher)
