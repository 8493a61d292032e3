"""The process that writes a recording's trace. record/writer_process.py starts it.

It answers on stdout, in lines of JSON: any notices, and then a result or an error.
"""

import base64
import contextlib
import gc
import json
import os
import time
from pathlib import Path
from typing import Any

from gilmon.errors import GilmonError, reason_of
from gilmon.paths import file_identity, tagged
from gilmon.spool.folder import SpoolFolder, is_alive

# A child writes every 50 ms.
_CATCH_UP_SECONDS = 0.25


def _say(**reply: object) -> None:
    with contextlib.suppress(OSError):  # The program has stopped waiting.
        print(json.dumps(reply), flush=True)


def finish(
    folder: str, path: str, ended_ns: int, is_whole: bool, is_exiting: bool
) -> dict[str, Any]:
    """Turns a finished recording into its trace, or else says where it is `kept`.

    `is_whole` is false if the disk cut it short, of which the user has been warned.
    """
    from gilmon.merging import write_recording
    from gilmon.traces.contents import read_recording

    spool, target = SpoolFolder(Path(folder)), Path(path)
    if not spool.main.exists():
        _say(
            notice=f"{path} was not written: its recording, in {folder}, was deleted during the "
            "run."
        )
        return {"kept": folder}
    with contextlib.suppress(OSError):
        spool.update(target=target.name)
    if not is_whole and target.exists():
        return {"kept": str(_keep(spool))}
    _wait_for_children(spool, ended_ns)
    began_ns = spool.began_ns
    elsewhere = tagged(target, f"pid{spool.manifest().get('pid', os.getppid())}")
    try:
        contents = read_recording(spool, spool.torch_traces())
        if not is_exiting and (forks := spool.running_forks()):
            message = (
                f"The forked {_processes(forks)} outlived the trace, and went on unrecorded. To "
                "follow a daemon, use `gilmon run`, or start the trace after the fork."
            )
            contents.ranks[0].processes[0].facts.notices.append(("unrecorded_workers", message))
            _say(notice=message)
        summary, written = write_recording(contents, target, unless_newer=(began_ns, elsewhere))
    except Exception as error:
        kept = _keep(spool)
        if is_whole:
            _say(
                notice=f"{target.name} was not written ({reason_of(error)}). The recording and "
                f"torch's events are in {kept}; `gilmon report` and `gilmon merge` read that "
                "folder."
            )
        return {"kept": str(kept)}
    identity = file_identity(written)
    if written != target:
        _say(notice=f"another run wrote {target} meanwhile, so this trace is {written}.")
    if is_exiting and (forks := spool.running_forks()):
        spool.update(target=written.name, began_ns=written.stat().st_ctime_ns, is_orphaned=True)
        _say(
            notice=f"the recording goes on in the forked {_processes(forks)}; {written} is written "
            "again at its end."
        )
    elif len(contents.files) < len(spool.torch_traces()):
        _say(notice=f"some of torch's events could not be merged; they are in {_keep(spool)}.")
    else:
        spool.remove()
    _clear_killed_runs(target, began_ns, spool)
    return {
        "path": str(written),
        "identity": identity,
        "summary": base64.b64encode(summary).decode(),
    }


def _processes(pids: list[int]) -> str:
    return f"process{'es' if len(pids) > 1 else ''} {', '.join(map(str, pids))}"


def _wait_for_children(spool: SpoolFolder, ended_ns: int) -> None:
    """Lets the children that still run write out what happened before `ended_ns`."""
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    for path in spool.children():
        with contextlib.suppress(OSError):
            while (
                path.stat().st_mtime_ns < ended_ns
                and is_alive(spool.pid_of(path))
                and time.monotonic() < deadline
            ):
                time.sleep(0.005)


def _keep(spool: SpoolFolder) -> Path:
    """Renames the folder, which tells the children that still run to stop writing into it."""
    with contextlib.suppress(OSError):
        return spool.path.rename(f"{spool.path}-kept")
    return spool.path


def _clear_killed_runs(target: Path, began_ns: int, own: SpoolFolder) -> None:
    """What earlier runs left behind has been replaced, like the trace before it."""
    with contextlib.suppress(OSError):
        for other in SpoolFolder.all_in(target.parent, target.name.partition(".")[0]):
            if other == own or other.target != target or not other.is_abandoned():
                continue
            if other.modified_ns <= began_ns:
                other.remove()
            else:
                _say(notice=f"another run to {target.name} was cut short; it is in {other.path}.")


def export_cycle(folder: str, torch_trace: str, began_ns: int, ended_ns: int, path: str) -> None:
    """One cycle of a profiler's schedule, from a recording that goes on."""
    from gilmon.blame.recording import Window
    from gilmon.merging import write_recording
    from gilmon.traces.contents import read_recording

    spool, window = SpoolFolder(Path(folder)), Window(began_ns, ended_ns)
    write_recording(read_recording(spool, [Path(torch_trace)], window), Path(path))


def convert(source: str, path: str) -> None:
    from gilmon.merging import write_recording
    from gilmon.traces.contents import read_contents
    from gilmon.traces.sources import find_sources

    write_recording(read_contents(find_sources([source])[0].location), Path(path))


def main(request: str) -> None:
    gc.disable()  # It makes millions of objects, and hardly a cycle.
    name, arguments = json.loads(request)
    jobs: dict[str, Any] = {job.__name__: job for job in (finish, export_cycle, convert)}
    try:
        _say(result=jobs[name](**arguments))
    except Exception as error:
        _say(error=str(error) if isinstance(error, GilmonError) else f"{reason_of(error)}.")
