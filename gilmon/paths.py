"""The names of trace files, and writing them so that a failure loses nothing."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, reason_of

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
        pass_on_interruption(error)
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


def file_identity(path: Path) -> list[int] | None:
    """What tells a file from one that has taken its place."""
    with ignoring(OSError):
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a private place to write, from which `put_in_place` can move a file to `path`."""
    import tempfile

    beside = Path(os.path.realpath(path)).parent
    with writing(path), tempfile.TemporaryDirectory(prefix=".gilmon-", dir=beside) as folder:
        yield Path(folder, "draft")


def put_in_place(draft: Path, path: Path, unless_newer: tuple[int, Path] | None = None) -> Path:
    """With `unless_newer`, a file written since that time stays, and the draft takes that path."""
    with contextlib.ExitStack() as stack:
        if unless_newer is not None:
            import fcntl

            # Against two jobs that end together. Some network file systems have no locks.
            with contextlib.suppress(OSError):
                folder = os.open(draft.parent.parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
            # Containers that share a folder may all have the same pid.
            since, other = unless_newer
            numbered = (tagged(other, str(number)) for number in itertools.count(2))
            choices = itertools.chain((path, other), numbered)
            path = next(p for p in choices if not p.is_file() or p.stat().st_ctime_ns <= since)
        draft.replace(os.path.realpath(path))
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a private place to write, which takes the place of `path` if all goes well."""
    with drafting(path) as draft:
        yield draft
        put_in_place(draft, path)
