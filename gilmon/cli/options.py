"""Options that several commands share."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import TypeVar

PATH_HELP = "a trace, a folder of traces, or the output path of a killed run"
Number = TypeVar("Number", int, float)


def reading_cores() -> int:
    """Returns how many processes should read a trace. Each also passes over the others' share of a
    file, so more than four gain little."""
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


def percentage(highest: float = float("inf")) -> Callable[[str], float]:
    def number(text: str) -> float:
        return at_least(float, 0, highest)(text.removesuffix("%"))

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


def _range_of(kind: type[Number], example: str) -> Callable[[str], tuple[Number | None, ...]]:
    def ends(text: str) -> tuple[Number | None, ...]:
        try:
            first, after = (kind(end) if end else None for end in text.split(":"))
        except ValueError:
            raise argparse.ArgumentTypeError(
                f"must be a range such as {example}, not {text}"
            ) from None
        return first, after

    return ends


def add_window_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=_range_of(int, "100:120, or 7:8 for step 7"),
        metavar="A:B",
        help="only the steps from A up to, but not including, B; either may be left out",
    )
    parser.add_argument(
        "--between",
        type=_range_of(float, "5:20.5"),
        metavar="A:B",
        help="only from A to B seconds after the recording began; either may be left out",
    )


def add_victim_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--victim",
        metavar="NAME",
        help="count the waits of threads whose name contains NAME "
        "(default: the training threads, or all threads if there are no steps)",
    )
    parser.add_argument("--workers", action="store_true", help="count child workers' waits too")


def add_formats(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown")
