"""Put GIL recordings, torch traces and ranks on one timeline."""

import argparse

from gilmon.cli.options import add_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="ends in .json, .json.gz or .pftrace"
    )


def main(arguments: argparse.Namespace) -> int:
    from gilmon.merging import merge

    merge(arguments.paths, arguments.output)
    return 0
