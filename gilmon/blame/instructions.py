"""Tells what an instruction does from the piece of source that it was compiled from."""

import ast
import re
import warnings
from typing import NamedTuple


class Instruction(NamedTuple):
    # This is what it calls, such as "model.encode". It is empty if the instruction is not a call,
    # and None if that is not known.
    call: str | None = None
    # An instruction rebinds if it assigns to a name, or deletes one.
    rebinds: bool = False


def instruction_of(before: bytes, own: bytes, after: bytes) -> Instruction:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expression = ast.parse(b"(" + own + b")", mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return Instruction()
    if isinstance(expression, ast.Name):
        return Instruction("", bool(re.match(rb" *=[^=]", after) or re.search(rb"del +$", before)))
    parts = []
    node = expression.func if isinstance(expression, ast.Call) else None
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        parts.append(node.id)
    return Instruction(".".join(reversed(parts)))
