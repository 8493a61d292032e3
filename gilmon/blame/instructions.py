"""Tells what an instruction does from the piece of source that it was compiled from."""

import ast
import contextlib
import re
import tokenize
import warnings
from pathlib import Path
from typing import NamedTuple

_MAX_SOURCE_BYTES = 4 << 20


class Instruction(NamedTuple):
    # This is what it calls, such as "model.encode". It is empty if the instruction is not a call,
    # and None if that is not known.
    call: str | None = None
    # An instruction rebinds if it assigns to a name, or deletes one.
    rebinds: bool = False


def source_lines(path: Path, started_ns: int) -> list[str]:
    """Returns no lines if the file was edited after the start, because they would mislead."""
    with contextlib.suppress(OSError, ValueError, SyntaxError):
        status = path.stat()
        usable = path.suffix == ".py" and path.is_file() and status.st_size < _MAX_SOURCE_BYTES
        if usable and status.st_mtime_ns <= started_ns:
            with tokenize.open(path) as source:
                return source.readlines()
    return []


def source_around(lines: list[str], line: int, start: int, more: int, end: int) -> list[bytes]:
    """Cuts an instruction's lines into what stands before it, its own text and what follows."""
    lines = lines[line - 1 : line + more]
    text = "".join(lines).encode()
    end += len("".join(lines[:-1]).encode())
    return [text[:start], text[start:end], text[end:]]


def rebinds(before: bytes, own: bytes, after: bytes) -> bool:
    is_name = own.decode(errors="replace").isidentifier()
    return is_name and bool(re.match(rb" *=[^=]", after) or re.search(rb"del +$", before))


def instruction_of(before: bytes, own: bytes, after: bytes) -> Instruction:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expression = ast.parse(b"(" + own + b")", mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return Instruction()
    if isinstance(expression, ast.Name):
        return Instruction("", rebinds(before, own, after))
    parts = []
    node = expression.func if isinstance(expression, ast.Call) else None
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        parts.append(node.id)
    return Instruction(".".join(reversed(parts)))
