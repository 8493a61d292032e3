"""Repairs the invalid JSON that Kineto writes, which does not escape the strings it is given."""

import json
import math
import re
from typing import Any


def _finite(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text


_DECODER = json.JSONDecoder(strict=False, parse_constant=str, parse_float=_finite)
# A name is always followed by one of these keys, so it may hold anything else.
_NAME = re.compile(
    r'("name"\s*:\s*")(.*?)("\s*,\s*"(?:pid|tid|ts|cat|ph|id|dur|args|s)"\s*:)', re.S
)
# Any other string ends at the first quote that is followed by what can follow a string.
_STRING = re.compile(
    r'"(.*?)"(?=\s*(?::\s*["\[{\dtfn-]|,\s*["\[{\d-]|[}\]]\s*(?:[,}\]]|\Z)|\Z))', re.S
)
_VALID_CONTENT = re.compile(r'(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*')
_MASKED_QUOTE = "\\u0022"


def decode_at(text: str, position: int) -> tuple[Any, int] | None:
    """Returns the value that starts at `position` and its end, or None if it is invalid.

    Control characters are allowed in strings.
    """
    try:
        return _DECODER.raw_decode(text, position)
    except ValueError:
        return None


def repaired(text: str) -> dict[str, Any] | None:
    """Returns the object that `text` was meant to be, or None if that cannot be told."""
    named = _NAME.sub(lambda match: match[1] + _escaped(match[2]) + match[3], text, count=1)
    for attempt in (text, named):
        if result := _whole_object(attempt):
            return result
    return _whole_object(_STRING.sub(lambda match: f'"{_escaped(match[1])}"', named))


def _whole_object(text: str) -> dict[str, Any] | None:
    value, end = decode_at(text, 0) or (None, 0)
    return value if isinstance(value, dict) and not text[end:].strip() else None


def _escaped(content: str) -> str:
    if not _VALID_CONTENT.fullmatch(content):
        content = content.replace("\\", "\\\\").replace('"', _MASKED_QUOTE)
    return content
