"""Threads that do the same job, such as a pool's, differ only in the numbers in their names."""

import re
from collections.abc import Iterable

_NUMBER = re.compile(r"(\d+)")


def thread_role(name: str) -> str:
    return _NUMBER.sub("N", name)


def role_key(worker: str, thread: str) -> tuple[str, str]:
    return thread_role(worker), thread_role(thread)


def common_name(names: Iterable[str]) -> str:
    """Names threads of one role, with N for each number that is not the same in all."""
    parts = [_NUMBER.split(name) for name in set(names)]
    if len(set(map(len, parts))) > 1:
        return thread_role("".join(parts[0]))
    return "".join(same[0] if len(set(same)) == 1 else "N" for same in zip(*parts, strict=True))
