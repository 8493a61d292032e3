"""Record a running process and its Python descendants, and write a trace."""

import argparse
import math
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path

from gilmon.cli import interruption
from gilmon.cli.options import add_pid, at_least
from gilmon.messages import notify, printable
from gilmon.record.extension import native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pid(parser)
    parser.add_argument(
        "-o", "--output", default="trace.json", metavar="PATH", help="default: trace.json"
    )
    parser.add_argument(
        "--seconds",
        type=at_least(float, 0.001),
        default=math.inf,
        metavar="S",
        help="default: until Ctrl-C, or until the process ends",
    )


def main(arguments: argparse.Namespace) -> int:
    native.capabilities()  # This fails where there is no native core.
    from gilmon.attach.following import Follower
    from gilmon.paths import drafting, prepare_output

    target = prepare_output(arguments.output)
    began_ns = time.time_ns()
    with drafting(target):
        pass  # A folder that cannot be written should fail now, and not after the recording.
    # The spools do not go beside the trace, where the job could rename or delete them.
    with tempfile.TemporaryDirectory(prefix="gilmon-") as folder, interruption.noted() as signals:
        with Follower(arguments.pid, Path(folder), arguments.words) as follower:
            seconds = arguments.seconds
            until = "Ctrl-C" if math.isinf(seconds) else f"{seconds:g} s are over"
            notify(f"recording {follower.describe()} until {until}.")
            follower.follow(seconds, signals)
        # This is imported only now, so that the recording need not wait for numpy to load.
        from gilmon.attach.saving import save

        job, written = save(follower, target, began_ns)
    for facts in (process.facts for rank in job for process in rank.processes):
        for text in facts.hangs:
            first, *rest = text.splitlines()
            notify(f"process {facts.pid}: {first}")
            print(*map(printable, rest), sep="\n", file=sys.stderr)
    shown = arguments.output
    if written != target:
        shown = os.path.join(os.path.dirname(shown), written.name)
        notify(f"{arguments.output} is another run's.")
    notify(f"wrote {shown}; see `gilmon report {shlex.quote(shown)}`.")
    return 0
