"""Options that several commands share."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import TypeVar

PATH_HELP = "a trace, a folder of traces, or the output path of a killed run"
Number = TypeVar("Number", int, float)


def reading_cores() -> int:
    """Each reader also passes over the others' share of a file, so more than four gain little."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(usable or 1, 4)


def at_least(
    kind: type[Number], lowest: Number, highest: float = float("inf")
) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        value = kind(text)
        if not lowest <= value <= highest:
            bounds = (
                f"at least {lowest}" if highest == float("inf") else f"from {lowest} to {highest}"
            )
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=PATH_HELP)


def add_pid(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid",
        type=at_least(int, 1, 2**31 - 1),
        metavar="PID",
        help="a Python process, or a launcher such as torchrun",
    )


def add_victim_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--victim",
        metavar="NAME",
        help="count the waits of threads whose name contains NAME "
        "(default: the training threads, or all threads if there are no steps)",
    )
    parser.add_argument("--workers", action="store_true", help="count child workers' waits too")
