"""Runs the ranks that a program starts with `subprocess` under `gilmon run` too."""

import contextlib
import functools
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gilmon.record import ranks
from gilmon.record.extension import PACKAGE
from gilmon.record.faults import contained
from gilmon.record.patches import patched, when_imported
from gilmon.spool.folder import is_alive

# These programs do nothing but start others, so every Python that they start is recorded.
_LAUNCHERS = re.compile(
    r"torchrun|accelerate(-launch)?|deepspeed|torch\.distributed\.(run|launch)"
    r"|accelerate\.commands\.\w+|deepspeed\.launcher\.\w+"
)
_RANK_VARIABLES = ("LOCAL_RANK", *(rank for rank, _ in ranks.ENVIRONMENTS))
# Python's options that take no value and leave gilmon importable, and those that take one.
_FLAGS = re.compile(r"-[BOPbqsuv]+|-[WX].+")
_FLAGS_WITH_A_VALUE = ("-W", "-X")
# The child may have another PYTHONPATH, and must find this very gilmon all the same.
_BOOTSTRAP = (
    f"import sys; sys.path.insert(1, {os.path.dirname(PACKAGE)!r}); "
    "from gilmon.cli import main; del sys.path[1]; sys.exit(main())"
)
_LOSS = "the ranks that the program starts"
_WRITING_SECONDS = 15


def is_launcher(name: str) -> bool:
    return _LAUNCHERS.fullmatch(os.path.basename(name)) is not None


class Launches:
    def __init__(self, program: str, options: list[str], is_started: bool) -> None:
        """`options` are those of `gilmon run` for each rank. This process `is_started` so too."""
        self.is_started = is_started
        self.count = 0
        self.pids: list[int] = []
        self._is_launcher = is_launcher(program)
        self._program = os.path.abspath(program)
        self._options = options

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def patch() -> None:
                popen = sys.modules["subprocess"].Popen
                stack.enter_context(patched(popen, "_execute_child", self._wrapping, _LOSS))

            stack.enter_context(when_imported("subprocess", patch))
            yield

    def await_traces(self) -> None:
        """Lightning's first rank does not wait for the others, which may still be writing."""
        deadline = time.monotonic() + _WRITING_SECONDS
        while any(map(is_alive, self.pids)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _wrapping(self, execute: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(execute)
        def wrapper(popen: Any, words: Any, executable: Any, *rest: Any) -> None:
            wrapped, is_sure = None, False
            with contained(_LOSS):
                *_, folder, environment, _, _, uses_a_shell = rest[:8]
                if executable is None and not uses_a_shell and isinstance(words, list | tuple):
                    wrapped, is_sure = self._wrapped(
                        list(map(os.fsdecode, words)), folder, environment
                    )
            execute(popen, wrapped or words, executable, *rest)
            self.count += bool(wrapped)
            if is_sure:
                self.pids.append(popen.pid)

        return wrapper

    def _wrapped(
        self, words: list[str], folder: Any, environment: Mapping[Any, Any] | None
    ) -> tuple[list[str] | None, bool]:
        """Returns the command under gilmon if it may be a rank's, and whether it surely is."""
        python = (
            shutil.which(words[0], path=os.pathsep.join(os.get_exec_path(environment)))
            if words
            else None
        )
        if python is None or os.path.dirname(python) != os.path.dirname(sys.executable):
            return None, False
        if not os.path.samefile(python, sys.executable):
            return None, False
        first = 1
        while first < len(words) and (
            _FLAGS.fullmatch(words[first]) or words[first] in _FLAGS_WITH_A_VALUE
        ):
            first += 1 + (words[first] in _FLAGS_WITH_A_VALUE)
        program = words[first:]
        is_module = program[:1] == ["-m"] and program[1:2] not in ([], ["gilmon"])
        if not is_module and (not program or program[0].startswith("-")):
            return None, False
        given = os.environ if environment is None else environment
        is_sure = self._is_launcher or any(
            name in given and given[name] != os.environ.get(name) for name in _RANK_VARIABLES
        )
        is_itself = (
            os.path.abspath(os.path.join(os.fsdecode(folder or ""), program[0])) == self._program
        )
        if not is_sure and not is_itself:
            return None, False
        how = ["run", *self._options, "--started-as", "rank" if is_sure else "copy"]
        return [*words[:first], "-c", _BOOTSTRAP, *how, *program], is_sure
