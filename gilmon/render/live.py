"""The screen of `gilmon top`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from gilmon.analysis.findings import words
from gilmon.analysis.findings.headline import headline
from gilmon.analysis.findings.terms import Terms
from gilmon.analysis.findings.words import duration, percent
from gilmon.analysis.job.job import Job
from gilmon.analysis.job.thread_roles import Member
from gilmon.analysis.views.long_waits import LongWait
from gilmon.messages import printable
from gilmon.sites import Site

ORDERS: dict[str, Callable[[Member], Any]] = {
    "busiest": lambda member: (
        -member.thread.held_ns - member.thread.waited_ns,
        -member.thread.cpu_ns,
    ),
    "waited": lambda member: -member.thread.waited_ns,
    "held": lambda member: -member.thread.held_ns,
    "name": lambda member: (member.rank or 0, member.worker, member.thread.name),
}
_TROUBLE = ("hang", "standstill", "rank_stopped")
_GAPS = ("incomplete", "unrecorded_workers", "dropped_events")
_BAR_CELLS = 8
_ROWS_ON_A_PIPE = 10


@dataclass
class Screen:
    pid: int
    job: Job
    stalls: list[LongWait]
    order: str = "busiest"
    is_paused: bool = False
    message: str = ""

    def plain(self) -> RenderableType:
        """The screen has whole diagnoses, and is as long as it needs to be."""
        findings = [f.message for f in self.job.findings if f.kind in (*_TROUBLE, *_GAPS)]
        lines = [_text(line) for message in findings for line in ["", *message.splitlines()]]
        tables = [part for t in self._tables([_ROWS_ON_A_PIPE] * 3) for part in (Text(), t)]
        return Group(self._title(), self._verdict(), *tables, *lines)

    def fitted(self, console: Console) -> RenderableType:
        """The screen is exactly as high as the terminal, with the keys on the last line."""
        head = [self._title(), *self._verdict().wrap(console, console.width)[: console.height // 5]]
        # The verdict tells of a standstill.
        kinds = {*_TROUBLE, *_GAPS} - {"standstill"}
        for finding in [f for f in self.job.findings if f.kind in kinds][:1]:
            first = _text(finding.message.partition("\n")[0], "red")
            head += first.wrap(console, console.width)[: console.height // 8]
        wanted = [len(self._members()), len(self._holders()), len(self.stalls)]
        # Each table has a blank line and its headings.
        rows = _shared_out(console.height - len(head) - 1 - 2 * sum(map(bool, wanted)), wanted)
        tables = self._tables(rows)
        spare = console.height - len(head) - 1 - sum(2 + table.row_count for table in tables)
        body = [part for table in tables for part in (Text(), table)]
        return Group(*head, *body, *[Text()] * spare, self._keys())

    def _title(self) -> Text:
        job = self.job
        processes = sum(len(rank.processes) for rank in self.job.ranks)
        parts = [
            f"gilmon top {self.pid}",
            words.counted(job.size, "rank") if job.is_distributed else "",
            (f"{processes} processes" if processes > 1 else ""),
            "sampled" if job.is_sampled else "exact",
            f"last {job.counted_ns / 1e9:.0f} s",
            f"step {duration(job.steps.mean.total)}" if job.steps else "",
            ("paused" if self.is_paused else ""),
        ]
        return _line(", ".join(filter(None, parts)), "bold")

    def _verdict(self) -> Text:
        return _text(headline(self.job), "bold yellow" if self.job.is_contended else "bold green")

    def _keys(self) -> Text:
        if self.message:
            return _line(self.message, "reverse")
        keys = {"p": "resume" if self.is_paused else "pause", "o": f"sort ({self.order})"}
        keys |= {"s": "save a trace", "q": "quit"}
        pairs = (Text.assemble((f" {key} ", "reverse"), f" {what}") for key, what in keys.items())
        return Text("  ", no_wrap=True, overflow="crop").join(pairs)

    def _members(self) -> list[Member]:
        members = [member for role in self.job.roles for member in role.members]
        by_holding = sorted(members, key=ORDERS["held"])
        return sorted(by_holding, key=ORDERS[self.order])

    def _holders(self) -> list[list[str]]:
        job = self.job
        return [
            [
                duration(culprit.cost_ns),
                percent(job.share_of_wait(culprit.cost_ns)),
                self._of_ranks(culprit.ranks) + words.holder(culprit),
                _place(culprit.site),
            ]
            for culprit in job.culprits
            if job.is_contended and job.is_notable(culprit)
        ]

    def _of_ranks(self, ranks: list[int | None]) -> str:
        return f"{words.ranks(ranks, 2)}: " if self.job.is_distributed else ""

    def _tables(self, rows: list[int]) -> list[Table]:
        members = self._members()
        busy = Terms(self.job).fields[0]
        threads = [
            [
                self._of_ranks([member.rank]) + words.thread_in(member.worker, member.thread.name),
                _gauge(self.job.share_of_time(getattr(member.thread, busy))),
                _gauge(self.job.share_of_time(member.thread.waited_ns)),
                duration(member.thread.max_wait_ns),
            ]
            for member in members[: rows[0]]
        ]
        stalls = [
            [
                "now" if s.goes_on else time.strftime("%H:%M:%S", time.localtime(s.end // 10**9)),
                duration(s.end - s.start),
                self._of_ranks([s.rank]) + words.thread_in(s.process.worker, s.thread.name),
                f"{words.thread(s.cause.thread)} {_whereabouts(s.cause.site)}",
            ]
            for s in self.stalls[: rows[2]]
        ]
        title = "Thread" + (
            f" ({len(threads)} of {len(members)})" if len(threads) < len(members) else ""
        )
        gauge = 6 + _BAR_CELLS
        tables = [
            _table(
                {
                    title: -1,
                    f"{Terms(self.job).columns[0]:>5}": gauge,
                    "Waited": gauge,
                    "Longest wait": 12,
                },
                threads,
            ),
            _table(
                {"Caused": 8, "Share": 6, "Top holder": -3, "Where": -5}, self._holders()[: rows[1]]
            ),
            _table({"Stall": 8, "Lasted": 6, "Who waited": -3, "Behind": -5}, stalls),
        ]
        return [table for table in tables if table.row_count]


def _gauge(share: float) -> str:
    return f"{percent(share):>5} {'█' * round(share * _BAR_CELLS):<{_BAR_CELLS}}"


def _place(site: Site) -> str:
    if site.is_collector or site.frame is None:
        return words.doing(site)
    return f"{words.place(site.frame)}  {site.frame.source or words.brief(site.frame.function)}"


def _whereabouts(site: Site) -> str:
    if site.is_collector or site.frame is None:
        return words.doing(site)
    return f"at {words.place(site.frame)}, {words.native_call(site) or words.doing(site)}"


def _shared_out(total: int, wanted: list[int]) -> list[int]:
    """Gives a row to each in turn."""
    given = [0] * len(wanted)
    while sum(given) < total and given != wanted:
        index = min((i for i, most in enumerate(wanted) if given[i] < most), key=given.__getitem__)
        given[index] += 1
    return given


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _table(columns: dict[str, int], rows: list[list[str]]) -> Table:
    """A column has its width or, negated, its share of what is left. Fixed widths keep the screen
    from jumping."""
    table = Table(box=None, expand=True, header_style="bold underline", padding=(0, 1, 0, 0))
    for heading, width in columns.items():
        if width < 0:
            table.add_column(heading, ratio=-width, no_wrap=True)
        else:
            is_gauge = width > 12
            table.add_column(heading, width=width, justify="left" if is_gauge else "right")
    for row in rows:
        table.add_row(*map(_line, row))
    return table
