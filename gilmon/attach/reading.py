"""Reads the spools of a followed job, and tells its ranks from their workers and its launcher."""

import contextlib
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gilmon.attach.following import Follower, Member
from gilmon.attach.refusals import UnknownError
from gilmon.blame.recording import Window, read_process
from gilmon.errors import GilmonError, UnreadableError
from gilmon.model import Process, ProcessFacts, Rank
from gilmon.record import ranks
from gilmon.spool.reader import Spool
from gilmon.traces.contents import ranks_of

_RANK_VARIABLES = [rank for rank, _ in ranks.ENVIRONMENTS]
# A launcher that does as much as this is more than a launcher.
_BUSY_SHARE = 0.1
_REFUSALS_SHOWN = 3


class NothingRecordedError(GilmonError):
    pass


def read_job(follower: Follower, window: Window | None = None) -> list[Rank]:
    """Returns the job's ranks. A `window` is given when the recording is still going on."""
    job = ranks_of(list(_read_members(follower, window).values()))
    job.sort(key=lambda rank: (rank.number is None, rank.number or 0))
    has_ranks = job[0].number is not None
    refused = [
        error
        for process, error in follower.refused.items()
        if not isinstance(error, UnknownError) and not (has_ranks and process == follower.root)
    ]
    notices = [f"Left out: {error}" for error in refused[:_REFUSALS_SHOWN]]
    if len(refused) > _REFUSALS_SHOWN:
        notices.append(f"In all, {len(refused)} Python processes are left out.")
    kind = "incomplete" if follower.root in follower.refused else "unrecorded_workers"
    job[0].processes[0].facts.notices += [(kind, notice) for notice in notices]
    return job


def _read_members(follower: Follower, window: Window | None) -> dict[Member, Process]:
    """Reads the spool of each member, and leaves out an idle launcher."""
    processes: dict[Member, Process] = {}
    first_clock = None
    for member in follower.members:
        with contextlib.suppress(UnreadableError, FileNotFoundError):
            spool = Spool(member.spools[0], first_clock)
            first_clock = first_clock or spool.clock
            process = _read(member, spool, follower.recording, window)
            if process.end > process.start:
                processes[member] = process
    if not processes:
        raise NothingRecordedError(
            f"process {follower.root.pid} ended before anything was recorded."
        )
    launchers = _assign_roles(processes)
    return {m: p for m, p in processes.items() if m not in launchers or _is_busy(p)}


def described_spools(follower: Follower) -> dict[Path, dict[str, Any]]:
    """Returns, for each spool, what a later reader cannot find in the spool itself.
    blame/recording.py reads this from the manifest."""
    roles: dict[Member, ProcessFacts | None] = dict.fromkeys(follower.members)
    # Reading may be the very thing that failed.
    with contextlib.suppress(Exception):
        roles = {m: process.facts for m, process in _read_members(follower, Window()).items()}
    described = {}
    for member, facts in roles.items():
        process = _identity(member, follower.recording)
        rank = None
        if facts is not None:
            process |= {key: getattr(facts, key) for key in ("name", "is_worker", "parent_pid")}
        if facts is not None and facts.rank is not None:
            rank = {key: getattr(facts, key) for key in ("rank", "world_size", "backend")}
        described[member.spools[0]] = {"process": process, "rank": rank}
    return described


def _identity(member: Member, recording: str) -> dict[str, Any]:
    return {
        "recording": recording,
        "is_whole_program": False,
        "is_attached": True,
        "is_sampled": member.source.is_sampled,
        "started_ns": member.started_ns,
        "root": member.root,
    }


def _read(member: Member, spool: Spool, recording: str, window: Window | None) -> Process:
    spool.identity = replace(spool.identity, **_identity(member, recording))
    process = read_process(spool, window)
    facts = process.facts
    facts.terminated = not facts.complete and not member.process.is_alive
    if member.has_execed or (member.has_outlived_it and not facts.complete):
        why = "ran another program" if member.has_execed else "dropped gilmon, which fell behind"
        if member.parent is None or not member.has_execed:
            message = f"The recording of process {member.process.pid} ends early: it {why}."
            facts.notices.append(("incomplete", message))
        facts.complete = True
        facts.terminated = False
    return process


def _assign_roles(processes: dict[Member, Process]) -> set[Member]:
    """Makes each process a worker of its parent's unless it has been given a rank of its own.
    Returns the launchers, which are the processes that have handed out ranks."""
    launchers = set()
    for member in sorted(processes, key=_depth):
        facts = processes[member].facts
        parent = member.parent
        while parent is not None and parent not in processes:
            parent = parent.parent
        if parent is not None and not _has_own_rank(member, facts, parent, processes[parent].facts):
            _make_worker(member, facts, processes[parent].facts)
            continue
        facts.is_worker = False
        if facts.rank is None and (info := _rank_of(member)):
            facts.rank, facts.world_size = info.rank, info.world_size
        if parent is not None and (facts.rank is not None or _differs(member, parent, "RANK")):
            launchers.add(parent)
    return {member for member in launchers if not processes[member].facts.backend}


def _make_worker(member: Member, facts: ProcessFacts, parent: ProcessFacts) -> None:
    if member.worker_number is not None:
        facts.name = f"DataLoader worker {member.worker_number}"
    elif not facts.is_worker:  # It has no name from multiprocessing.
        facts.name = f"{facts.name} (process {facts.pid})"
    facts.is_worker = True
    facts.parent_pid = parent.pid
    facts.rank = None
    facts.world_size = None


def _depth(member: Member) -> int:
    return 0 if member.parent is None else 1 + _depth(member.parent)


def _rank_of(member: Member) -> ranks.RankInfo | None:
    info = ranks.from_environment(member.environment)
    is_own = member.parent is None or _differs(member, member.parent, *_RANK_VARIABLES)
    if member.spawn_index is not None and not (info and is_own):
        return ranks.RankInfo(member.spawn_index, None)
    return info


def _differs(member: Member, parent: Member, *names: str) -> bool:
    own, inherited = member.environment, parent.environment
    return any(name in own and own[name] != inherited.get(name) for name in names)


def _has_own_rank(
    member: Member, facts: ProcessFacts, parent: Member, of_parent: ProcessFacts
) -> bool:
    if member.worker_number is not None:
        return False
    if facts.backend:  # It has joined a process group.
        return True
    if member.spawn_index not in (None, parent.spawn_index):
        return True
    # A rank may set the variables itself, and then only its children are seen to have them.
    is_set_by_parent = bool(of_parent.backend) or parent.spawn_index is not None
    if is_set_by_parent and (info := _rank_of(member)) and info.rank == of_parent.rank:
        return False
    return _differs(member, parent, "LOCAL_RANK", *_RANK_VARIABLES)


def _is_busy(process: Process) -> bool:
    spent_ns = process.holds.held.sum() + process.waits.duration.sum()
    return len(process.steps) > 0 or bool(spent_ns > _BUSY_SHARE * (process.end - process.start))
