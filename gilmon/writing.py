"""The process that writes a recording's trace. record/writer_process.py starts it.

It answers on stdout, in lines of JSON: any notices, and then a result or an error.
"""

import base64
import contextlib
import gc
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gilmon.errors import GilmonError, reason_of
from gilmon.paths import Rivalry, file_identity, tagged
from gilmon.spool.folder import SpoolFolder, is_alive
from gilmon.traces.earlier_runs import set_aside

# A child writes every 50 ms.
_CATCH_UP_SECONDS = 0.25


def _say(**reply: object) -> None:
    with contextlib.suppress(OSError):  # The program has stopped waiting.
        print(json.dumps(reply), flush=True)


def finish(
    folder: str,
    path: str,
    ended_ns: int,
    is_whole: bool = True,
    is_exiting: bool = True,
    has_failed: bool = False,
    children: int = 0,
) -> dict[str, Any]:
    """Turns a finished recording into its trace, or else says where it is `kept`.

    `is_whole` is false if the disk cut the recording short, of which the user has been warned.
    `children` is how many child processes were asked to record.
    """
    from gilmon.merging import write_recording
    from gilmon.traces.contents import read_recording

    spool = SpoolFolder(Path(folder))
    target = Path(path)
    if not spool.main.exists():
        _say(notice=f"{path} was not written: its recording, in {folder}, was deleted.")
        return {"kept": folder}
    with contextlib.suppress(OSError):
        spool.update(target=target.name, has_failed=has_failed)
    if not is_whole and target.exists():
        return {"kept": str(spool.kept().path)}
    _wait_for_children(spool, ended_ns)
    try:
        target = spool.destination(target)
        contents = read_recording(spool, spool.torch_traces())
        facts = contents.ranks[0].processes[0].facts
        facts.is_partial |= not is_whole
        deleted = children - len(spool.children()) if spool.manifest().get("is_remade") else 0
        facts.is_partial |= deleted > 0
        for message in _unrecorded_children(spool, is_exiting, deleted):
            facts.notices.append(("unrecorded_workers", message))
            _say(notice=message)
        for notice in set_aside(target, with_the_file=False, own=spool):
            _say(notice=notice)
        elsewhere = tagged(target, f"pid{spool.manifest().get('pid', 0)}")
        summary, written = write_recording(
            contents, target, Rivalry(spool.began_ns, elsewhere), "failed" if has_failed else None
        )
    except Exception as error:
        kept = spool.kept().path
        _say(
            notice=f"{target.name} was not written ({reason_of(error)}). The recording and "
            f"torch's events are in {kept}; `gilmon report` and `gilmon merge` read that folder."
        )
        return {"kept": str(kept)}
    identity = file_identity(written)
    if written != target:
        _say(notice=f"another run wrote {target} meanwhile, so this trace is {written}.")
    elif written != Path(path):
        _say(notice=f"{Path(path).parent} has been renamed, so the trace is {written}.")
    if is_exiting and (forks := spool.running_forks()):
        spool.update(target=written.name, began_ns=written.stat().st_ctime_ns, is_orphaned=True)
        _say(
            notice=f"the recording goes on in the forked {_processes(forks)}; {written} is written "
            "again at its end."
        )
    elif len(contents.files) < len(spool.torch_traces()):
        kept = spool.kept().path
        _say(notice=f"some of torch's events could not be merged; they are in {kept}.")
    else:
        spool.remove()
    return {
        "path": str(written),
        "identity": identity,
        "summary": base64.b64encode(summary).decode(),
    }


def finish_if_last(
    beside: str, pid: int, folder: str = "", has_failed: bool = False
) -> dict[str, Any]:
    """Writes the trace if the process `pid` is the last to leave a recording whose owner has gone,
    as a daemon is. The trace was meant for the folder `beside`."""
    folder = folder or os.environ["GILMON_SPOOL_FOLDER"]
    spool = SpoolFolder(Path(folder))
    # An owner that never said how it ended was killed.
    has_failed = has_failed or spool.manifest().get("has_failed", True)
    if not spool.is_orphaned() or set(spool.running_forks()) - {pid}:
        return {}
    with contextlib.suppress(OSError):
        spool.update(is_orphaned=True, last_pid=pid)
    return finish(
        folder, str(Path(beside, spool.target.name)), time.time_ns(), has_failed=has_failed
    )


def _unrecorded_children(spool: SpoolFolder, is_exiting: bool, deleted: int) -> Iterator[str]:
    if not is_exiting and (forks := spool.running_forks()):
        yield (
            f"The forked {_processes(forks)} outlived the trace, and went on unrecorded. To "
            "follow a daemon, use `gilmon run`, or start the trace after the fork."
        )
    if deleted > 0:
        yield (
            f"The recording's folder was deleted during the run, and what {deleted} of its child "
            "processes had recorded went with it."
        )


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


def export_cycle(folder: str, torch_trace: str, began_ns: int, ended_ns: int, path: str) -> None:
    """Writes one cycle of a profiler's schedule as a trace, from a recording that goes on."""
    from gilmon.blame.recording import Window
    from gilmon.merging import write_recording
    from gilmon.traces.contents import read_recording

    spool = SpoolFolder(Path(folder))
    window = Window(began_ns, ended_ns)
    write_recording(read_recording(spool, [Path(torch_trace)], window), Path(path))


def convert(source: str, path: str) -> None:
    from gilmon.merging import write_recording
    from gilmon.traces.contents import read_contents
    from gilmon.traces.sources import find_sources

    write_recording(read_contents(find_sources([source])[0].location), Path(path))


def main(request: str) -> None:
    gc.disable()  # Writing a trace makes millions of objects, and hardly a cycle.
    name, arguments = json.loads(request)
    jobs: list[Any] = [finish, finish_if_last, export_cycle, convert]
    try:
        _say(result=next(job for job in jobs if job.__name__ == name)(**arguments))
    except Exception as error:
        _say(error=str(error) if isinstance(error, GilmonError) else f"{reason_of(error)}.")
    os._exit(0)  # The program is waiting, and freeing those objects would only take time.
