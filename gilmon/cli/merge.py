"""Put GIL recordings, torch traces and ranks on one timeline."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a trace, a folder of traces, or the output path of a killed run",
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="ends in .json, .json.gz or .pftrace"
    )


def main(arguments: argparse.Namespace) -> int:
    from gilmon.merging import merge

    merge(arguments.paths, arguments.output)
    return 0
