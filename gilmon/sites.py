"""Places in a program, and which of a stack's frames and names a person would look at."""

import builtins
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

Cause = Literal["python", "native", "blocked", "dealloc", "gc", "unknown"]
# In a pause of a free-threaded interpreter: how a thread is in the way, and how one waits.
Role = Literal["requester", "laggard", "owner"]
Manner = Literal["stopped", "stopping", "parked", "spinning"]

FORKS = ("clone", "fork")
# What a JIT compiler has made has no file and no name.
GENERATED_CODE = "(generated code)"

_LIBRARY_PATH = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]lib(64)?[/\\]python3\.\d+t?[/\\]|^<frozen "
)
_PACKAGE = re.compile(r".*[/\\](?:site|dist)-packages[/\\](\w+)")
# The standard library's ways to start a thread, a task or a process.
_STARTERS = re.compile(r"/(threading\.py|concurrent/futures/|asyncio/|multiprocessing/process\.py)")
_EVENT_LOOPS = {
    ("runners.py", "run"), ("base_events.py", "run_forever"), ("socketserver.py", "serve_forever"),
}  # fmt: skip
_RUNS_THE_PROGRAM = re.compile(r"(run|serve|main|fit|train|launch)(_\w+)?")
_SAYS_NOTHING = re.compile(r"[_<]|wrap|decorate|inner$")
_CALL = re.compile(r"(?<![\w.])\.?([A-Za-z_][\w.]*)\(|[)\]]\.([A-Za-z_][\w.]*)\(")


@functools.lru_cache(4096)
def _is_library(file: str) -> bool:
    return _LIBRARY_PATH.search(file) is not None


@functools.lru_cache(4096)
def package_of(file: str) -> str:
    """Returns the installed package that has this file, if any."""
    return found[1] if (found := _PACKAGE.match(file)) else ""


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    file: str
    line: int
    function: str
    source: str = ""

    @property
    def in_library(self) -> bool:
        # Dataclasses and named tuples compile their methods from text.
        return _is_library(self.file) or (self.file == "<string>" and self.function[:2] == "__")

    @property
    def is_importer(self) -> bool:
        return self.file.startswith("<frozen importlib.")

    @property
    def package(self) -> str:
        return package_of(self.file)

    @property
    def file_name(self) -> str:
        return "/".join(self.file.split("/")[-2 if self.file.endswith("/__init__.py") else -1 :])

    @property
    def place(self) -> str:
        return f"{self.file_name}:{self.line}"


class NativeFrame(Struct, frozen=True, omit_defaults=True, gc=False):
    function: str
    library: str
    package: str = ""

    @property
    def is_named(self) -> bool:
        return not self.function.startswith((f"{self.library}+0x", GENERATED_CODE))

    @property
    def is_destructor(self) -> bool:
        """Tells whether it is named as a Python type's tp_dealloc is."""
        return re.search("dealloc(?!at)", self.function.lower()) is not None

    @property
    def is_cython(self) -> bool:
        """No other compiler's names have dots in them."""
        return re.fullmatch(r"\w+(\.\w+)+", self.function) is not None and bool(self.library)


def library_frames(stack: Sequence[Frame]) -> list[Frame]:
    """Returns the frames inside the innermost frame of the user's."""
    return list(itertools.takewhile(lambda frame: frame.in_library, stack))


def _is_event_loop(frame: Frame) -> bool:
    return (frame.file.rpartition("/")[2], frame.function) in _EVENT_LOOPS


def framework_call(stack: Sequence[Frame]) -> Frame | None:
    """Returns the user's innermost line, if it only hands the thread over, as `uvicorn.run(app)`
    does."""
    inner = library_frames(stack)
    if not inner or len(inner) == len(stack):
        return None
    outer = [frame for frame in stack[len(inner) :] if not frame.in_library]
    starts_the_program = len(outer) <= 2 and outer[-1].function == "<module>"
    is_named_so = inner[-1].package and _RUNS_THE_PROGRAM.fullmatch(inner[-1].function)
    if (starts_the_program and is_named_so) or any(map(_is_event_loop, inner)):
        return outer[0]
    return None


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """Returns the innermost frame outside the standard library and installed packages, unless it is
    a `framework_call`, which would stand for everything."""
    own = next((frame for frame in stack if not frame.in_library), None)
    return own if own is None or own is stack[0] or not framework_call(stack) else None


def stage_frame(stack: Sequence[Frame]) -> Frame | None:
    """Returns the user's function that is running. A comprehension is part of the function around
    it."""
    named = [frame for frame in stack if not frame.function.startswith("<")]
    return user_frame(named) or user_frame(stack) or entry_point(stack)


def entry_point(stack: Sequence[Frame]) -> Frame | None:
    """For work with no line of the user's, this returns the function by which its library was
    entered. A thread has one. Under a framework each package has its own."""
    frames = library_frames(stack)
    loop = next((index for index, frame in enumerate(frames) if _is_event_loop(frame)), None)
    is_under_framework = loop is not None or len(frames) < len(stack)
    frames = frames if loop is None else frames[: loop + 1]
    packaged = [frame for frame in frames if frame.package]
    if packaged and is_under_framework:
        packaged = list(itertools.takewhile(lambda f: f.package == packaged[0].package, packaged))
    working = packaged or [frame for frame in frames if not _STARTERS.search(frame.file)]
    working = working or [frame for frame in frames if frame.file_name != "threading.py"] or frames
    return working[-1] if working else next(iter(stack), None)


def telling_calls(stack: Sequence[Frame]) -> list[Frame]:
    """Returns the frames whose names say what the work is, outermost first. Those of helpers and
    decorators do not, nor those that only run the program."""
    named = {
        frame.function: frame
        for frame in reversed(stack)
        if not (_SAYS_NOTHING.match(frame.function) or _RUNS_THE_PROGRAM.fullmatch(frame.function))
    }
    return [frame for frame in named.values() if not _STARTERS.search(frame.file)]


def user_calls(stack: Sequence[Frame]) -> tuple[list[Frame], bool]:
    """Returns the user's frames since the thread, task or process began, outermost first. Also
    tells whether the first was called by a library's loop, and so is one task of many."""
    frames: list[Frame] = []
    callers: list[Frame] = []
    for frame in stack:
        if frames and frame.in_library:
            callers.append(frame)
            if _STARTERS.search(frame.file):
                break
        # A comprehension or a lambda is a part of the function around it.
        elif not frame.in_library and (frame.function == "<module>" or frame.function[:1] != "<"):
            frames.insert(0, frame)
            callers.clear()
    return frames, any(frame.file_name not in ("threading.py", "process.py") for frame in callers)


def _import_frame(stack: Sequence[Frame]) -> Frame | None:
    """Returns the user's line that began the import that is running. It may go through their
    modules."""
    found = None
    is_importing = False
    for frame in stack:
        if frame.in_library:
            is_importing |= frame.is_importer
            continue
        if is_importing:
            found = frame
            is_importing = False
        elif found:
            break
        if frame.function not in ("<module>", "<listcomp>", "<dictcomp>", "<genexpr>"):
            break
    return found


class Site(Struct, frozen=True, omit_defaults=True):
    """Where a thread stood and what it was doing. Stacks are innermost first."""

    stack: tuple[Frame, ...] = ()
    native: tuple[NativeFrame, ...] = ()
    cause: Cause = "unknown"
    syscall: str | None = None
    generation: int | None = None
    # It is waiting for pages from a disk.
    is_faulting: bool = False
    # It runs Python code that a collection has called.
    is_finalizing: bool = False
    # The outermost of `native` may be a helper: what Python called was inlined or not reached.
    hides_entry: bool = False
    # What the innermost frame's instruction calls, as its source has it. Empty if it is no call.
    call: str | None = None
    # Only in a pause.
    pause: Role | Manner | None = None

    @property
    def own_frame(self) -> Frame | None:
        """Returns the user's line that stands for it."""
        own = user_frame(self.stack)
        return (_import_frame(self.stack) or own) if own else None

    @property
    def frame(self) -> Frame | None:
        """Returns the line that a user would look at first."""
        innermost = next(iter(self.stack), None)
        # Every queue, event and future waits on the same line of threading.py.
        if innermost and innermost.file_name == "threading.py":
            innermost = next((frame for frame in self.stack if frame.package), innermost)
        return self.own_frame or innermost

    @property
    def line(self) -> tuple[str, int] | None:
        return (frame.file, frame.line) if (frame := self.frame) else None

    @property
    def is_known(self) -> bool:
        return self.cause != "unknown" or bool(self.stack)

    @property
    def is_import(self) -> bool:
        inner = library_frames(self.stack)
        return any(frame.is_importer for frame in inner) or bool(_import_frame(self.stack))

    @property
    def is_collector(self) -> bool:
        """Tells whether it is the collector's own work, for which the line that set it off is not
        to blame."""
        return self.cause == "gc" and not self.is_finalizing

    @property
    def package(self) -> str | None:
        """Returns the installed package that does the work, or that is being imported."""
        packages = [frame.package for frame in library_frames(self.stack)]
        if self.is_import:
            packages.reverse()
        elif self.is_collector:
            return None
        else:
            packages[:0] = [frame.package for frame in self.native[::-1]]
        # A package may keep its compiled half in a private one.
        return min(filter(None, packages), key=lambda name: name[0] == "_", default=None)

    @property
    def is_generated(self) -> bool:
        return any(frame.function == GENERATED_CODE for frame in self.native)

    @property
    def native_path(self) -> list[NativeFrame]:
        """Lists the outermost first. Freeing begins at the destructor nearest to the work."""
        path = list(self.native[::-1])
        destructors = [i for i, frame in enumerate(path) if frame.is_destructor]
        return path[destructors[-1] :] if destructors and self.cause in ("dealloc", "gc") else path

    @property
    def native_entry(self) -> NativeFrame | None:
        """Returns the native function that Python called, if its name is known."""
        entry = next(iter(self.native_path), None)
        if entry is None or not entry.is_named or self.is_generated:
            return None
        is_sure = not self.hides_entry or entry.is_destructor
        return entry if is_sure or last_name(entry.function) in self._called_names() else None

    @property
    def sure_call(self) -> str:
        """Returns the call on its line that led to the work, as written there, if that is
        certain."""
        if self.stack[:1] == (self.frame,):
            return self.call or ""
        inside = {frame.function for frame in library_frames(self.stack)}
        fitting = [call for call in self._calls() if last_name(call) in inside]
        return fitting[0] if len(fitting) == 1 else ""

    @property
    def python_call(self) -> str:
        """Returns the sure call, or else the only call on the line that is likely."""
        if self.sure_call or (self.call is not None and self.stack[:1] == (self.frame,)):
            return self.sure_call
        calls = self._calls()
        entry = {last_name(frame.function) for frame in self.native_path[:1]}
        for fitting in (
            [call for call in calls if last_name(call) in entry],
            [call for call in calls if call.partition(".")[0] == self.package],
            [call for call in calls if not hasattr(builtins, call)],
            calls,
        ):
            if len(fitting) == 1:
                return fitting[0]
        return ""

    @property
    def native_call(self) -> str:
        """Returns the native stack in a few words, as in "THPStorage_dealloc > munmap". It is never
        an offset, nor a helper of the function that was called."""
        if not self.native:
            return ""
        entry = self.native_entry
        innermost = self.native[0]
        # A destructor runs on lines that call something else.
        called = "" if self.cause in ("dealloc", "gc") else self.python_call
        names = [entry.function if entry else called]
        names.append(innermost.function if self.syscall and innermost.is_named else "")
        return " > ".join(dict.fromkeys(filter(None, names)))

    def _calls(self) -> list[str]:
        code = re.sub(r"""(["']).*?\1|#.*""", "", self.frame.source if self.frame else "")
        return list(dict.fromkeys(first or second for first, second in _CALL.findall(code)))

    def _called_names(self) -> set[str]:
        inner = Site(self.stack[:1])
        return set(map(last_name, [*self._calls(), *inner._calls()]))


def last_name(name: str) -> str:
    return re.split(r"\.|::", name)[-1]


def frames_json(stack: Sequence[Frame]) -> list[dict[str, Any]]:
    return [{"file": frame.file, "line": frame.line, "function": frame.function} for frame in stack]


def place_json(site: Site, stack: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    """Returns the public keys for a site. `stack` is its `frames_json`, if the caller has that
    already."""
    return {
        "cause": site.cause,
        "syscall": site.syscall,
        "generation": site.generation,
        "stack": stack or frames_json(site.stack),
        "native": [{"function": frame.function, "library": frame.library} for frame in site.native],
    }
