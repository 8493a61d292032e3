"""Trace an unchanged program, and pass on its exit status."""

import argparse
import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import shlex
import sys
import types
from collections.abc import Callable
from pathlib import Path

from gilmon.cli.options import at_least
from gilmon.errors import GilmonError, UnreadableError, ignoring, reason_of
from gilmon.messages import notify
from gilmon.record.arming import arm
from gilmon.record.extension import native
from gilmon.record.session import Options, Session

_displaced: list[types.ModuleType] = []


class _WholeProgram(Session):
    """A trace that is stopped at exit, after the program's threads have been joined."""

    first_folder = ""

    def stop(self, is_exiting: bool = False) -> None:
        was_running = self.is_running
        super().stop(is_exiting)
        if was_running and self.summary is not None:
            shown = str(self.path)
            if self.first_folder:
                shown = min(shown, os.path.relpath(shown, self.first_folder), key=len)
            notify(f"wrote {shown}; see `gilmon report {shlex.quote(shown)}`.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "gilmon run [-o PATH] [--no-profiler] [--experiments] [--hang-after S]\n"
        "                  (SCRIPT | -m MODULE) [ARG ...]\n"
        "       gilmon run --armed (SCRIPT | -m MODULE) [ARG ...]"
    )
    parser.add_argument("-o", "--output", metavar="PATH", help="default: trace.json")
    parser.add_argument("--no-profiler", action="store_true", help="record the GIL alone")
    parser.add_argument(
        "--experiments", action="store_true", help="try fixes, and measure what they gain"
    )
    parser.add_argument(
        "--hang-after",
        type=at_least(float, 0.001),
        metavar="S",
        help="print a diagnosis after a stall of S seconds",
    )
    parser.add_argument(
        "--armed", action="store_true", help="record nothing until `gilmon attach` or `top` asks"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments"
    )


def main(arguments: argparse.Namespace) -> int:
    try:
        program = _prepare(arguments)
        tracing = _start(arguments)
    except GilmonError as error:
        notify(str(error))
        return 2
    try:
        program()
    except SystemExit as leaving:
        if tracing is not None:
            tracing.note_ending(leaving)
        raise
    except BaseException as error:
        uncaught = error
    else:
        return 0
    frames = uncaught.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    if tracing is not None:
        tracing.note_error(type(uncaught), frames)
    native.print_uncaught(uncaught.with_traceback(frames))
    if isinstance(uncaught, KeyboardInterrupt):
        # Python ends by SIGINT only if no code is compiled after this, as a stop at exit would.
        if tracing is not None:
            tracing.stop(is_exiting=True)
        sys.excepthook = lambda *_: None  # It has been shown.
        raise uncaught
    return 1


def _start(arguments: argparse.Namespace) -> _WholeProgram | None:
    if arguments.armed:
        flags = arguments.no_profiler, arguments.experiments, arguments.hang_after
        if arguments.output is not None or any(flags):
            raise GilmonError("--armed takes no other option; give the path to `gilmon attach`.")
        arm()
        return None
    path = Path("trace.json" if arguments.output is None else arguments.output)
    profiler = None if arguments.no_profiler else "auto"
    tracing = _WholeProgram(
        Options(
            path,
            profiler,
            hang_after=arguments.hang_after,
            experiments=arguments.experiments,
            is_whole_program=True,
        )
    )
    with ignoring(OSError):  # It may have been deleted.
        tracing.first_folder = os.getcwd()
    tracing.start()
    return tracing


def _prepare(arguments: argparse.Namespace) -> Callable[[], object]:
    """Makes the interpreter look as it would to the program run directly."""
    is_module = arguments.module is not None
    words = [*(arguments.module or []), *arguments.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise GilmonError("name a script to run, or a module with -m.")
    sys.argv[:] = words
    # The real __main__ must be kept alive, since it is running. Spawned children look up the new
    # one.
    main_module = types.ModuleType("__main__")
    vars(main_module)["__builtins__"] = builtins
    _displaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main_module
    name = words[0]
    if is_module or os.path.isdir(name) or name.endswith((".zip", ".pyz")):
        _put_first_on_path(os.getcwd() if is_module else os.path.abspath(name))
        run_as_main = vars(runpy)["_run_module_as_main"]
        if is_module and importlib.util.find_spec(name.partition(".")[0] or "-") is None:
            raise GilmonError(f"there is no module named {name}.")
        return lambda: run_as_main(name) if is_module else run_as_main("__main__", alter_argv=False)

    path = os.path.abspath(name)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise UnreadableError(name, reason_of(error)) from error
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))
    main_module.__file__ = path
    main_module.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(main_module))


def _put_first_on_path(folder: str) -> None:
    """Puts `folder` in the place of the entry that Python made in sys.path for gilmon itself."""
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return
    sys.path[0] = folder
    # What gilmon has imported must not stand in for the program's file of the same name. gilmon
    # keeps its own references. The modules up to `site` are there in any program.
    names = list(sys.modules)
    since_start = names[names.index("site") + 1 :] if "site" in names else names
    packages = {name.partition(".")[0] for name in since_start} - {"gilmon", "__main__"}
    shadowed = {name for name in packages if _is_found_in(folder, name)}
    for name in since_start:
        if name.partition(".")[0] in shadowed:
            _displaced.append(sys.modules.pop(name))


def _is_found_in(folder: str, name: str) -> bool:
    """Whether a first import would take the module from there."""
    machinery = importlib.machinery
    if machinery.BuiltinImporter.find_spec(name) or machinery.FrozenImporter.find_spec(name):
        return False
    spec = machinery.PathFinder.find_spec(name, [folder])
    return spec is not None and spec.origin is not None  # A bare folder yields to any module.
