"""What one sample's stacks show: the frames that matter, and the kind of work.

A monitor uses this inside the traced program, so it must not load numpy.
"""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gilmon.blame.instructions import Instruction
from gilmon.blame.names import UNKNOWN_CALLERS, is_pyo3_method, readable
from gilmon.sites import Cause, Frame, NativeFrame, Site, package_of
from gilmon.spool import layout

# An instruction is one long call if at least this share of the samples that follow one of its
# own, in the same hold, are still on it. Bytecode in a loop has moved on by then.
_STUCK_SHARE = 0.7
_MOVES, _UNTESTED, _STUCK = range(3)
_C_API = re.compile(r"_?Py[A-Z_]")

# Where Python code is being run. The frames outside belong to an outer Python frame.
_INTERPRETER_LOOP = re.compile(r"_PyEval_EvalFrame|_PyEval_Vector$|_TAIL_CALL_|PyEval_EvalCode")
# How the interpreter gets from a bytecode to the function that does the work.
_INTERPRETER_PLUMBING = re.compile(
    r"_?Py(Object|Vectorcall|CFunction|Method)_\w*(Call|Vectorcall)|_Py_\w*Call|_Py_Vectorcall"
    r"|_PyCall|_PyMethodDescr|cfunction_|method_vectorcall|method_call|object_vacall|do_call_core"
    r"|call_function|trace_call_function|type_call$|slot_|wrap_|wrapper(descr)?_(raw_)?call"
    r"|vectorcall_|_Py_Dealloc$|_?Py_X?DECREF|_?Py_DecRef|PyStackRef_|_PyEval_"
)
# One of these serves all of a module's functions, and may have the function inlined in it.
_DISPATCHERS = re.compile(
    r"pybind11::(cpp_function::|detail::(?!\w+_caster))|nanobind::detail::(nb_|func_create)"
    r"|pyo3::impl_::|[\w:]+::trampoline$"
)
_BINDING_PLUMBING = re.compile(
    rf"{_DISPATCHERS.pattern}|ffi_call|_ctypes_callproc|_call_function_pointer|PyCFuncPtr_call"
    r"|__Pyx_|__pyx_FusedFunction_|std::_Function_handler|std::panic|core::ops::function::|__rust_try"
    r"|std::_Sp_counted|c10::intrusive_ptr|c10::impl::wrap_kernel|_*(internal_)?syscall_cancel"
    r"|[\w.]+\.wrapper$"  # A decorator written in Cython.
)
_SYSTEM_LIBRARIES = ("libc.", "libc-", "libm.", "libm-", "libpthread", "ld-", "[vdso]")
# A hold begins and ends inside these, where it is nobody's work.
_GIL_ITSELF = re.compile(r"(take|drop)_gil|PyEval_(Save|Restore|Acquire)Thread|_PyThreadState_[AD]")
_FREEING = ("munmap", "free")
# The destructors of bytes and the like jump to the allocator, and leave no frame of their own.
_ALLOCATORS_FREE = re.compile(r"_?Py(Object|Mem)_(Raw)?Free|PyObject_GC_Del|(__libc_|c)?free$")


@dataclass(frozen=True)
class NativeStack:
    frames: tuple[NativeFrame, ...] = ()
    syscall: str | None = None
    frees: bool = False
    leaves_interpreter: bool = False
    # `frames` and, outside them, the interpreter's functions that called the extension.
    with_callers: tuple[NativeFrame, ...] = ()
    hides_entry: bool = False


class Symbol(NamedTuple):
    function: str
    library: str
    interpreter: bool
    path: str


def program_frames(
    places: Iterable[tuple[str, int, str]], package: str, make: Callable[[str, int, str], Frame]
) -> tuple[Frame, ...]:
    """`package` is gilmon's folder in the recorded process."""
    frames = []
    for file, line, function in places:
        if file.startswith(f"{package}/cli/"):
            break
        if not file.startswith(f"{package}/"):
            frames.append(make(file, line, function))
    while frames and frames[-1].file.endswith(("/runpy.py", "<frozen runpy>")):
        frames.pop()
    return tuple(frames)


def native_stack(seen: Iterable[Symbol | None], syscall: str, package: str) -> NativeStack:
    symbols = []
    is_cut_short = False
    for symbol in seen:
        if symbol is None or (symbol.interpreter and _INTERPRETER_LOOP.match(symbol.function)):
            break
        if symbol.interpreter and _GIL_ITSELF.match(symbol.function):
            return NativeStack()
        if is_cut_short := symbol.function == UNKNOWN_CALLERS:
            break
        # A thread that waits for a lock does so through our hook.
        if not symbol.path.startswith(f"{package}/"):
            symbols.append(symbol)
    frees = any(_frame(symbol).is_destructor for symbol in symbols)
    frees |= bool(symbols) and symbols[0].function in _FREEING
    leaves_interpreter = any(map(_is_extension, symbols))
    frames = _folded(_from_entry(symbols))
    with_callers = _folded(symbols)
    frees |= bool(frames) and _ALLOCATORS_FREE.match(frames[-1].function) is not None
    # What libffi called is the entry, whoever called libffi.
    is_cut_short = is_cut_short and not any(map(_is_ffi, symbols))
    hides_entry = is_cut_short or _is_dispatched(symbols)
    return NativeStack(
        frames, syscall or None, frees, leaves_interpreter, with_callers, hides_entry
    )


@functools.lru_cache(4096)
def _named(function: str, library: str, path: str) -> NativeFrame:
    return NativeFrame(readable(function), library, package_of(path))


def _frame(symbol: Symbol) -> NativeFrame:
    return _named(symbol.function, symbol.library, symbol.path)


def _is_dispatched(symbols: list[Symbol]) -> bool:
    """Tells whether a binding generator's code lies between Python and the first named function."""
    is_dispatched = False
    for symbol in reversed(_from_entry(symbols)):
        if not _BINDING_PLUMBING.match(name := _frame(symbol).function):
            return is_dispatched and not is_pyo3_method(symbol.function)
        is_dispatched |= bool(_DISPATCHERS.match(name))
    return is_dispatched


def _is_extension(symbol: Symbol) -> bool:
    """The interpreter calls libc for its own ends: malloc, memcpy, pow."""
    return not symbol.interpreter and not symbol.library.startswith(_SYSTEM_LIBRARIES)


def _is_ffi(symbol: Symbol) -> bool:
    return symbol.library.startswith("libffi")


def _from_entry(symbols: list[Symbol]) -> list[Symbol]:
    """Keeps those up to the function by which an extension or a ctypes call was entered."""
    through_ffi = [i for i, symbol in enumerate(symbols) if _is_ffi(symbol)]
    extensions = [i for i, symbol in enumerate(symbols) if _is_extension(symbol)]
    if through_ffi:
        return symbols[: through_ffi[0]]
    return symbols[: extensions[-1] + 1] if extensions else symbols


def _folded(symbols: list[Symbol]) -> tuple[NativeFrame, ...]:
    """Returns the frames that do the work, without those that only lead there."""
    frames: list[NativeFrame] = []
    for symbol in symbols:
        frame = _frame(symbol)
        if (_INTERPRETER_PLUMBING if symbol.interpreter else _BINDING_PLUMBING).match(
            frame.function
        ):
            continue
        if frame in frames:  # A recursion is shown once.
            del frames[frames.index(frame) + 1 :]
        else:
            frames.append(frame)
    return tuple(frames)


def movement_of(followed: float, stayed: float) -> int:
    if not followed:
        return _UNTESTED
    return _STUCK if stayed >= _STUCK_SHARE * followed else _MOVES


def site_of(
    stack: tuple[Frame, ...],
    evidence: NativeStack,
    kind: int,
    signs: int,
    movement: int,
    instruction: Callable[[], Instruction],
    is_driven: Callable[[], bool],
) -> Site:
    """Names what a sampled thread did, for a report and for a monitor alike. The two questions are
    asked only of native work."""
    is_faulting = bool(signs & layout.FAULTING) and evidence.syscall is None
    cause = "blocked" if is_faulting else _cause_of(evidence, kind, signs, movement)
    if cause == "python":
        return Site(stack, cause=cause) if stack else Site()
    driven = is_driven()
    # All that can take long in storing to a name is to free what it held before.
    if cause == "native" and instruction().rebinds:
        cause = "dealloc"
    return Site(
        stack,
        evidence.with_callers if driven else evidence.frames,
        cause,
        evidence.syscall,
        is_faulting=is_faulting,
        hides_entry=evidence.hides_entry and not driven,
        call=instruction().call,
    )


def in_a_collection(site: Site, signs: int, generation: int | None) -> Site:
    """The collector's own work needs no native stack, but a finalizer's and freeing do."""
    is_finalizing = bool(signs & layout.FINALIZING)
    if not is_finalizing and site.cause != "dealloc":
        site = Site(site.stack)
    return replace(site, cause="gc", generation=generation, is_finalizing=is_finalizing)


def _cause_of(evidence: NativeStack, kind: int, signs: int, movement: int) -> Cause:
    blocked = kind == layout.BLOCKED
    if signs & layout.MOVING and not blocked:
        return "python"
    # A bytecode does its own work through the C API, and calls functions with other names.
    is_call = bool(evidence.frames) and not _C_API.match(evidence.frames[-1].function)
    in_native_code = (
        movement == _STUCK
        or evidence.leaves_interpreter
        or evidence.syscall is not None
        or (movement == _UNTESTED and is_call)
    )
    if evidence.frees and (blocked or in_native_code):
        return "dealloc"
    if blocked:
        return "blocked"
    return "native" if in_native_code else "python"
