"""The names of trace files, and writing them so that a failure loses nothing."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gilmon.errors import GilmonError, ignoring, pass_on_interruption, reason_of

SUFFIXES = (".json.gz", ".json", ".pftrace")
# A claim lasts for a few system calls, so an older one is that of a run that was killed.
_STALE_CLAIM_SECONDS = 60
_RANK = re.compile(r"\.rank(\d+)\.")
_EARLIER = re.compile(r"\.earlier(\d{1,9})(?=(\.rank\d+)?\.(json|json\.gz|pftrace)$)")


def split_suffix(path: Path) -> tuple[str, str]:
    suffix = next((suffix for suffix in SUFFIXES if path.name.endswith(suffix)), "")
    return path.name.removesuffix(suffix), suffix


def tagged(path: Path, tag: str) -> Path:
    """Adds a tag to a file's name, so that trace.json becomes trace.TAG.json."""
    stem, suffix = split_suffix(path)
    return path if stem.endswith(f".{tag}") else path.with_name(f"{stem}.{tag}{suffix}")


def rank_in_name(path: Path) -> int | None:
    match = _RANK.search(path.name)
    return int(match[1]) if match else None


def as_earlier(path: Path, number: int) -> Path:
    """Returns the name of an earlier run's file. trace.rank3.json becomes
    trace.earlier1.rank3.json, so that a job's files stay one job."""
    stem, suffix = split_suffix(path)
    stem = re.sub(r"(\.rank\d+)?$", rf".earlier{number}\1", stem, count=1)
    return path.with_name(stem + suffix)


def split_earlier(name: str) -> tuple[str, int]:
    """Undoes `as_earlier`. The number is 0 for any other name."""
    match = _EARLIER.search(name)
    return (_EARLIER.sub("", name), int(match[1])) if match else (name, 0)


def earlier_runs(path: Path) -> dict[int, list[Path]]:
    """Returns, by number, the traces and recordings set aside for any rank of this path."""
    found: dict[int, list[Path]] = {}
    for entry in os.listdir(path.parent):
        name, number = split_earlier(entry.partition(".spool-")[0])
        if number and without_rank(name) == without_rank(path.name):
            found.setdefault(number, []).append(path.with_name(entry))
    return found


def without_rank(name: str) -> str:
    return _RANK.sub(".", name, count=1)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into a GilmonError that names the path."""
    try:
        yield
    except OSError as error:
        pass_on_interruption(error)
        raise GilmonError(f"cannot write {path}: {reason_of(error)}.") from error


def absolute_output(path: str | os.PathLike[str]) -> Path:
    with writing(Path(path)):  # The working folder may have been deleted.
        return Path(os.path.abspath(os.path.expanduser(path)))


def prepare_output(path: str | os.PathLike[str], suffixes: tuple[str, ...] = SUFFIXES) -> Path:
    """Returns the absolute path, after checking that it can be written and making its folder."""
    target = absolute_output(path)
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
    """Returns what tells a file from one that has taken its place, or None if there is no file."""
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


class Rivalry(NamedTuple):
    """Says what to do if other runs write to the same path. A file that one of them wrote stays."""

    # This is on the file system's clock. An older file is an earlier run's, and is replaced.
    since_ns: int
    # The file goes here if its own path is taken. A number is added if this one is taken too.
    elsewhere: Path
    is_path_taken: bool = False


def put_in_place(draft: Path, path: Path, rivalry: Rivalry | None = None) -> Path:
    """Moves the draft to `path`, or elsewhere if a rival has that. Returns where it has gone."""
    _copy_permissions(path, draft)
    if rivalry is None:
        draft.replace(os.path.realpath(path))
        return path
    # Containers that share a folder may all have the same pid.
    numbered = (tagged(rivalry.elsewhere, str(number)) for number in itertools.count(2))
    choices = itertools.chain(
        [] if rivalry.is_path_taken else [path], [rivalry.elsewhere], numbered
    )
    return next(c for c in choices if _replace_if_older(draft, c, rivalry.since_ns))


def _replace_if_older(draft: Path, path: Path, since_ns: int) -> bool:
    """Moves the draft to `path` unless a newer file is there, and returns whether it did.

    Two runs may end together, so each first makes a claim. That works on NFS too, and unlike a lock
    it never waits: whoever has the claim is about to write a newer file.
    """
    path = Path(os.path.realpath(path))
    claim = path.with_name(f".{path.name}.claim")
    with contextlib.suppress(FileNotFoundError):
        if draft.stat().st_mtime - claim.stat().st_mtime > _STALE_CLAIM_SECONDS:
            claim.unlink()
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        if path.is_file() and (status := path.stat()).st_size and status.st_ctime_ns > since_ns:
            return False
        draft.replace(path)
        return True
    finally:
        claim.unlink(missing_ok=True)


def _copy_permissions(path: Path, draft: Path) -> None:
    """Gives the draft the permissions of the last file at this path, so that nobody who could not
    read that one can read the next."""
    import shutil

    real = Path(os.path.realpath(path)).with_name(path.name)
    numbers = [] if path.exists() else sorted(earlier_runs(real), reverse=True)
    models = (path, *(as_earlier(real, number) for number in numbers))
    if (model := next(filter(Path.is_file, models), None)) is None:
        return
    status = model.stat()
    # Some file systems have no permissions to copy.
    with contextlib.suppress(OSError):
        shutil.copystat(model, draft)  # This includes an access control list.
        os.utime(draft)
        draft.chmod(status.st_mode | stat.S_IWUSR)
    if draft.stat().st_gid != status.st_gid:
        try:
            os.chown(draft, -1, status.st_gid)
        except OSError:
            draft.chmod(draft.stat().st_mode & ~stat.S_IRWXG)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a private place to write, which takes the place of `path` if all goes well."""
    with drafting(path) as draft:
        yield draft
        put_in_place(draft, path)
