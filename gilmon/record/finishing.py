"""Turns a finished recording into its trace."""

import contextlib
from pathlib import Path

from gilmon.errors import reason_of
from gilmon.formats.spool_folder import SpoolFolder
from gilmon.messages import notify


def finish(folder: SpoolFolder, path: Path, whole: bool) -> bytes | None:
    """The trace's summary, or None if the recording had to stay where it is.

    `whole` is false if the disk cut the recording short, of which the user has been warned.
    """
    if not folder.main.exists():
        notify(
            f"{path} was not written: its recording, in {folder.path}, was deleted during the run."
        )
        return None
    with contextlib.suppress(OSError):
        folder.update(target=path.name)
    if not whole and path.exists():
        _keep(folder)
        return None
    try:
        from gilmon.formats.contents import read_recording
        from gilmon.merging import write_recording

        contents = read_recording(folder, folder.torch_traces())
        summary = write_recording(contents, path)
    except BaseException as error:
        kept = _keep(folder)
        if whole:
            notify(
                f"{path.name} was not written ({reason_of(error)}). The recording and torch's "
                f"events are in {kept}; `gilmon report` and `gilmon merge` read that folder."
            )
        if isinstance(error, Exception):
            return None
        raise
    if len(contents.files) < len(folder.torch_traces()):
        notify(f"some of torch's events could not be merged; they are in {_keep(folder)}.")
        return summary
    folder.remove()
    # What killed runs left behind has now been replaced, like the trace before it.
    with contextlib.suppress(OSError):
        for earlier in SpoolFolder.all_in(path.parent, path.name.partition(".")[0]):
            if earlier.target == path and earlier.is_abandoned():
                earlier.remove()
    return summary


def _keep(folder: SpoolFolder) -> Path:
    """Renames the folder, which tells the children that still run to stop writing into it."""
    with contextlib.suppress(OSError):
        return folder.path.rename(f"{folder.path}-kept")
    return folder.path
