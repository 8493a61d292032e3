"""Show what a change did, per holder and per step."""

import argparse
import sys

from gilmon.cli.options import add_victim_options, add_window_options, reading_cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="a trace or a folder of traces")
    parser.add_argument("after", metavar="AFTER", help="the same after the change")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_victim_options(parser)
    add_window_options(parser)


def main(arguments: argparse.Namespace) -> int:
    from gilmon.analysis.job.diff import Comparison
    from gilmon.loading import load_job
    from gilmon.render import as_json, terminal

    paths = arguments.before, arguments.after
    changes = Comparison(
        *(
            load_job(
                [path],
                arguments.victim,
                arguments.workers,
                reading_cores(),
                arguments.steps,
                arguments.between,
            )
            for path in paths
        )
    )
    if arguments.json:
        sys.stdout.buffer.write(as_json.encode(as_json.comparison_json(changes)))
    else:
        terminal.show(terminal.comparison(changes))
    return 0
