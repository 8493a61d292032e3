"""Watch the GIL of a running process and its Python descendants, live."""

import argparse
import sys
import tempfile
from pathlib import Path

from gilmon.cli import interruption
from gilmon.cli.options import add_pid
from gilmon.record.extension import native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pid(parser)
    parser.add_argument("--once", action="store_true", help="look for a second, and print")
    parser.add_argument("--json", action="store_true", help="the same, as the report's JSON")


def main(arguments: argparse.Namespace) -> int:
    native.capabilities()  # This fails where there is no native core.
    from gilmon.attach.following import Follower
    from gilmon.cli import top_views

    with tempfile.TemporaryDirectory(prefix="gilmon-") as folder, interruption.noted() as signals:
        follower = Follower(arguments.pid, Path(folder), arguments.words)
        if arguments.once or arguments.json:
            top_views.once(follower, signals, arguments.json)
        elif sys.stdout.isatty():
            top_views.on_a_terminal(follower, signals)
        else:
            top_views.on_a_pipe(follower, signals)
    return 0
