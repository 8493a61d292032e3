"""Say whether the GIL is the problem, who holds it and what to change."""

import argparse
import sys

from gilmon.cli.options import (
    add_formats,
    add_paths,
    add_victim_options,
    add_window_options,
    at_least,
    percentage,
    reading_cores,
)
from gilmon.errors import GilmonError
from gilmon.messages import notify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument("--all", action="store_true", help="print every section")
    add_formats(parser)
    add_victim_options(parser)
    add_window_options(parser)
    parser.add_argument(
        "--top",
        type=at_least(int, 1),
        metavar="N",
        help="print every section, with N rows in each table (in JSON, N holders)",
    )
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    parser.add_argument(
        "--collapsed", metavar="FILE", help="also write the blame as stacks for a flame graph"
    )
    parser.add_argument(
        "--fail-over",
        type=percentage(100),
        metavar="PERCENT",
        help="exit with status 1 if the headline's figure for the time lost is higher",
    )


def main(arguments: argparse.Namespace) -> int:
    from gilmon.analysis.findings.terms import Terms
    from gilmon.loading import load_job
    from gilmon.paths import prepare_output, replacing

    job = load_job(
        arguments.paths,
        arguments.victim,
        arguments.workers,
        reading_cores(),
        arguments.steps,
        arguments.between,
    )
    if arguments.html:
        from gilmon.render import as_html

        # The ending is checked so that `--html trace.json` cannot overwrite a trace.
        with replacing(prepare_output(arguments.html, (".html", ".htm"))) as draft:
            draft.write_text(as_html.page(job, arguments.top), "utf-8")
    if arguments.collapsed:
        from gilmon.render import as_collapsed

        if arguments.collapsed.endswith((".json", ".gz", ".pftrace")):
            raise GilmonError(f"{arguments.collapsed} is named like a trace; try stacks.txt.")
        with replacing(prepare_output(arguments.collapsed, ("",))) as draft:
            draft.write_text(as_collapsed.stacks(job), "utf-8")
    if arguments.json:
        from gilmon.render import as_json

        sys.stdout.buffer.write(as_json.encode(as_json.report_json(job, arguments.top)))
    else:
        from gilmon.analysis.findings.headline import headline
        from gilmon.render import as_markdown, terminal

        choices = job, arguments.top, arguments.all
        if arguments.markdown:
            print(as_markdown.page(headline(job), terminal.sections_of(*choices)))
        else:
            terminal.show(terminal.report(*choices))
    if arguments.fail_over is not None and job.lost_percent > arguments.fail_over:
        notify(
            f"up to {job.lost_percent:.2f}% of the time was lost to {Terms(job).obstacle}, "
            f"over the limit of {arguments.fail_over:g}%."
        )
        return 1
    if arguments.fail_over is not None and job.most_lost_percent > arguments.fail_over:
        notify(
            f"too much of the recording is missing to show that the limit of "
            f"{arguments.fail_over:g}% was kept."
        )
        return 1
    if arguments.fail_over is not None and job.is_incomplete:
        notify("the limit is kept, but part of the run is not in the trace; see the findings.")
    return 0
