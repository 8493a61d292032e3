"""Prove on this interpreter that capture works, and say what is unavailable and why."""

import argparse
import platform
import sys

from gilmon.messages import printable
from gilmon.version import VERSION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since this command takes no arguments."""


def main(arguments: argparse.Namespace) -> int:
    from gilmon.attach.checkup import check_attaching
    from gilmon.record.checkup import check_everything

    print(
        f"gilmon {VERSION}, Python {platform.python_version()}, {sys.platform} {platform.machine()}"
    )
    checks = check_everything()
    if checks[0].passed:
        checks += check_attaching()
    for check in checks:
        print(printable(f"{'ok' if check.passed else 'no':>4}  {check.subject}: {check.detail}"))
    return 0 if checks[0].passed else 2
