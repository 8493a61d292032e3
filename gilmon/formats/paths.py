"""The names of trace files, and writing them so that a failure loses nothing."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gilmon.errors import GilmonError, reason_of

SUFFIXES = (".json.gz", ".json", ".pftrace")
_RANK = re.compile(r"\.rank(\d+)\.")


def split_suffix(path: Path) -> tuple[str, str]:
    suffix = next((suffix for suffix in SUFFIXES if path.name.endswith(suffix)), "")
    return path.name.removesuffix(suffix), suffix


def tagged(path: Path, tag: str) -> Path:
    """trace.json becomes trace.TAG.json."""
    stem, suffix = split_suffix(path)
    return path if stem.endswith(f".{tag}") else path.with_name(f"{stem}.{tag}{suffix}")


def rank_in_name(path: Path) -> int | None:
    match = _RANK.search(path.name)
    return int(match[1]) if match else None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into a sentence."""
    try:
        yield
    except OSError as error:
        raise GilmonError(f"cannot write {path}: {reason_of(error)}.") from error


def prepare_output(path: str | os.PathLike[str], suffixes: tuple[str, ...] = SUFFIXES) -> Path:
    """The absolute path, once its name is known to be usable and its folder exists."""
    target = Path(os.path.abspath(os.path.expanduser(path)))
    if not target.name.endswith(suffixes):
        raise GilmonError(f"cannot write {path}: the name must end in {' or '.join(suffixes)}.")
    with writing(target):
        if target.exists() and not target.is_file():
            raise GilmonError(f"cannot write {path}: it is not a regular file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise GilmonError(f"cannot write {path}: it is read-only.")
        if target.parent.exists() and not target.parent.is_dir():
            raise GilmonError(f"cannot write {path}: {target.parent} is not a folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a private place to write, which takes the place of `path` if all goes well."""
    final = Path(os.path.realpath(path))
    with writing(path), tempfile.TemporaryDirectory(prefix=".gilmon-", dir=final.parent) as folder:
        draft = Path(folder, "draft")
        yield draft
        draft.replace(final)
