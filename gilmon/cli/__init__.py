"""The `gilmon` command. Each subcommand's module has `add_arguments` and `main`."""

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Sequence

from gilmon.cli import attach, diff, doctor, merge, open_ui, report, run, top
from gilmon.errors import GilmonError
from gilmon.messages import notify
from gilmon.version import VERSION

_COMMANDS = {
    "report": report,
    "run": run,
    "attach": attach,
    "top": top,
    "merge": merge,
    "diff": diff,
    "open": open_ui,
    "doctor": doctor,
}
_BAD_INPUT = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gilmon", description="The GIL-contention profiler for PyTorch training."
    )
    parser.add_argument("--version", action="version", version=f"gilmon {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        # Flags may not be abbreviated: one added later would make a working one ambiguous.
        subparser = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(subparser)
    words = list(sys.argv[1:] if argv is None else argv)
    # DeepSpeed and torch.distributed.launch put this first. It is meant for the program.
    launchers = words[:1] if words and re.fullmatch(r"--local[-_]rank=\d+", words[0]) else []
    words = words[len(launchers) :]
    arguments = parser.parse_args(words, argparse.Namespace(words=words, launchers_words=launchers))
    if arguments.command == "run":  # What the traced program raises is its own.
        return run.main(arguments)
    # numpy would start a thread for each core as it is imported, and we multiply no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Once glibc has freed a block this large, it stops handing each smaller one back to the kernel.
    bytes(24 << 20)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status: int = _COMMANDS[arguments.command].main(arguments)
        sys.stdout.flush()
    except GilmonError as error:
        notify(str(error))
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has gone, as in `gilmon report | head`.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
