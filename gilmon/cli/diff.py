"""Show what a change did, per holder and per step."""

import argparse
import sys

from gilmon.cli.options import (
    add_formats,
    add_victim_options,
    add_window_options,
    percentage,
    reading_cores,
)
from gilmon.messages import notify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="a trace or a folder of traces")
    parser.add_argument("after", metavar="AFTER", help="the same after the change")
    add_formats(parser)
    parser.add_argument(
        "--fail-over",
        type=percentage(),
        metavar="PERCENT",
        help="exit with status 1 if the step grew by more than this, beyond the noise",
    )
    add_victim_options(parser)
    add_window_options(parser)


def main(arguments: argparse.Namespace) -> int:
    from gilmon.analysis.job.diff import Comparison
    from gilmon.loading import load_job
    from gilmon.render import as_json, as_markdown, terminal
    from gilmon.render.comparison import comparison_headline, comparison_sections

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
    elif arguments.markdown:
        print(as_markdown.page(comparison_headline(changes), comparison_sections(changes)))
    else:
        terminal.show(terminal.comparison(changes))
    if arguments.fail_over is not None and changes.sure_growth > arguments.fail_over:
        what, unit = ("step", "%") if changes.unit == "step" else ("share lost", " points")
        notify(
            f"the {what} grew by {changes.growth:.1f}{unit}, over the limit of "
            f"{arguments.fail_over:g}{unit}."
        )
        return 1
    return 0
