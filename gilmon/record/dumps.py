"""Turns the last seconds of a monitor's spool into a trace."""

import contextlib
import os
import shutil
from pathlib import Path

from gilmon.errors import ignoring
from gilmon.formats.paths import writing
from gilmon.formats.spool_folder import SpoolFolder
from gilmon.record import writer


def dump(source: SpoolFolder, path: Path, since_ns: int) -> None:
    snapshot = SpoolFolder.create(source.path / "snapshot")
    try:
        with writing(path):
            _copy_spool(source.main, snapshot.main)
            snapshot.update(since=since_ns)
            writer.write("convert", source=snapshot.path, path=path)
    finally:
        snapshot.remove()


def _copy_spool(source: Path, target: Path) -> None:
    """The writer may be rotating the two files meanwhile."""
    with contextlib.ExitStack() as stack:
        files = []
        for name in (str(source), f"{source}.old"):
            with ignoring(FileNotFoundError):
                files.append(stack.enter_context(open(name, "rb")))
        if len(files) == 2 and os.path.sameopenfile(files[0].fileno(), files[1].fileno()):
            files.pop()
        for file, name in zip(files, (str(target), f"{target}.old"), strict=False):
            with open(name, "wb") as copy:
                shutil.copyfileobj(file, copy)
