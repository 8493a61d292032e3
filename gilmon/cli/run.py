"""Trace an unchanged program, and pass on its exit status."""

import argparse
import atexit
import builtins
import glob
import importlib.machinery
import importlib.util
import os
import runpy
import shlex
import shutil
import sys
import time
import types
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from gilmon.cli.options import at_least
from gilmon.errors import GilmonError, UnreadableError, ignoring, reason_of
from gilmon.messages import notify
from gilmon.paths import absolute_output, split_suffix
from gilmon.record import job_monitor
from gilmon.record.arming import arm
from gilmon.record.children import family
from gilmon.record.extension import native
from gilmon.record.launching import Launches, is_launcher
from gilmon.record.recorder import recorder
from gilmon.record.session import Options, Session

_displaced: list[types.ModuleType] = []
_FIRST_FOLDER: list[str] = []
# What is patched for the whole life of the program is kept here.
_until_exit = ExitStack()


class _WholeProgram(Session):
    """A trace that is stopped at exit, after the program's threads have been joined."""

    def __init__(self, options: Options, launches: Launches, is_a_copy: bool) -> None:
        super().__init__(options)
        self._launches = launches
        self._is_a_copy = is_a_copy
        self._began_ns = time.time_ns()

    def stop(self, is_exiting: bool = False) -> None:
        was_running = self.is_running
        super().stop(is_exiting)
        if was_running and self.summary is not None:
            if not self._has_failed:
                self._launches.await_traces()
            if not (self.job_rank and self.job_rank.rank and self._launches.is_started):
                _say_where(self.path, self.target if self.job_rank else self.path)

    def _write(self, ended_ns: int, is_exiting: bool) -> None:
        """A process that only started ranks, or only might have been one, leaves no trace."""
        if self.job_rank or recorder.has_stepped or not (self._is_a_copy or self._launches.count):
            super()._write(ended_ns, is_exiting)
        elif self._is_a_copy:
            self._folder().remove()
        elif _has_ranks(self.target, self._began_ns):
            self._folder().remove()
            _say_where(self.target, self.target, "the ranks' traces")
        else:
            super()._write(ended_ns, is_exiting)


def _has_ranks(target: Path, since_ns: int) -> bool:
    stem, suffix = split_suffix(target)
    with ignoring(OSError):
        files = target.parent.glob(f"{glob.escape(stem)}.rank*{suffix}")
        return any(file.stat().st_mtime_ns > since_ns for file in files)
    return False


def _shown(path: Path) -> str:
    return (
        min(str(path), os.path.relpath(path, _FIRST_FOLDER[0]), key=len)
        if _FIRST_FOLDER
        else str(path)
    )


def _say_where(path: Path, job: Path, what: str = "") -> None:
    notify(f"wrote {what or _shown(path)}; see `gilmon report {shlex.quote(_shown(job))}`.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "gilmon run [-o PATH] [--no-profiler] [--experiments] [--hang-after S]\n"
        "                  (SCRIPT | -m MODULE) [ARG ...]\n"
        "       gilmon run --monitor [-o FOLDER] [--slow-step TIMES] [--hang-after S]\n"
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
        "--monitor", action="store_true", help="leave a monitor on, which dumps into gilmon-dumps"
    )
    parser.add_argument(
        "--slow-step",
        type=at_least(float, 1.01),
        metavar="TIMES",
        help="with --monitor, also dump a step that takes this many times the usual",
    )
    parser.add_argument("--started-as", choices=("rank", "copy"), help=argparse.SUPPRESS)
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
    of_a_trace = {"--no-profiler": arguments.no_profiler, "--experiments": arguments.experiments}
    values = {"--hang-after": arguments.hang_after, "--slow-step": arguments.slow_step}
    if arguments.armed and any(
        [arguments.output is not None, arguments.monitor, *of_a_trace.values(), *values.values()]
    ):
        raise GilmonError("--armed takes no other option; give the path to `gilmon attach`.")
    if arguments.monitor and any(of_a_trace.values()):
        raise GilmonError("--monitor runs neither torch.profiler nor experiments.")
    if arguments.slow_step and not arguments.monitor:
        raise GilmonError("--slow-step needs --monitor.")
    with ignoring(OSError):  # It may have been deleted.
        _FIRST_FOLDER.append(os.getcwd())
    default = "gilmon-dumps" if arguments.monitor else "trace.json"
    given = Path(default if arguments.output is None else arguments.output)
    flags = of_a_trace | {"--monitor": arguments.monitor, "--armed": arguments.armed}
    options = [flag for flag, is_set in flags.items() if is_set]
    options += (f"{flag}={value}" for flag, value in values.items() if value)
    options += [f"--output={absolute_output(given)}"] * (not arguments.armed)
    launches = Launches(sys.argv[0], options, bool(arguments.started_as))
    _until_exit.enter_context(launches.followed())
    is_a_copy = arguments.started_as == "copy"
    if is_launcher(sys.argv[0]):
        atexit.register(_after_a_launcher, launches, os.getpid(), sys.argv[:], arguments.words)
    elif arguments.armed:
        arm()
    elif arguments.monitor:
        job_monitor.start(
            absolute_output(given), arguments.slow_step, arguments.hang_after, not is_a_copy
        )
    else:
        if is_a_copy:  # Until it turns out to be a rank, the path is its parent's.
            family.ancestors_targets.add(absolute_output(given))
        profiler = None if arguments.no_profiler or is_a_copy else "auto"
        tracing = _WholeProgram(
            Options(
                given,
                profiler,
                hang_after=arguments.hang_after,
                experiments=arguments.experiments,
                is_whole_program=True,
            ),
            launches,
            is_a_copy,
        )
        tracing.start()
        return tracing
    return None


def _after_a_launcher(launches: Launches, pid: int, command: list[str], words: list[str]) -> None:
    if pid == os.getpid() and not launches.count:
        script = next((word for word in command[1:] if word.endswith(".py")), "SCRIPT")
        ours = ["-m", "gilmon", *words[: len(words) - len(command)]]
        ours = ours[:-1] if ours[-1] == "-m" else ours
        at = command.index(script) if script in command else len(command)
        line = [os.path.basename(command[0]), *command[1:at], *ours, script, *command[at + 1 :]]
        notify(f"nothing was recorded, since no rank started here. Try `{shlex.join(line)}`.")


def _prepare(arguments: argparse.Namespace) -> Callable[[], object]:
    """Makes the interpreter look as it would to the program run directly."""
    is_module = arguments.module is not None
    words = [*(arguments.module or []), *arguments.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise GilmonError("name a script to run, or a module with -m.")
    words[1:1] = arguments.launchers_words
    if not is_module and is_launcher(words[0]) and not os.path.exists(words[0]):
        beside_python = os.path.dirname(sys.executable)
        words[0] = shutil.which(words[0]) or shutil.which(words[0], path=beside_python) or words[0]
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
