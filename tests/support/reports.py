"""Questions to ask of a report's JSON."""

import bisect
import linecache


def source(frame):
    linecache.checkcache(frame["file"])
    return linecache.getline(frame["file"], frame["line"])


def is_culprit(holder):
    return any("# CULPRIT" in source(frame) for frame in holder["stack"])


def share(report, wanted=is_culprit):
    """How much of the blamed wait went to such holders."""
    caused = [(holder["caused_wait_ms"], wanted(holder)) for holder in report["holders"]]
    return sum(ms for ms, counts in caused if counts) / sum(ms for ms, _ in caused)


def thread(report, name):
    (found,) = (thread for thread in report["threads"] if thread["name"] == name)
    return found


def native_names(holder):
    return " ".join(frame["function"] for frame in holder["native"])


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def message(report, kind):
    return "\n".join(f["message"] for f in report["findings"] if f["kind"] == kind)


def gil_slices(events, prefix="GIL"):
    return [e for e in events if e.get("cat") == "gil" and e["name"].startswith(prefix)]


def worst_misplacement_us(trace, stamps):
    """`stamps` are the program's own readings of Unix time around each `aten::add_`.

    The op lies between them, and so do the end of the hold in which the first was read and the
    start of the hold in which the second was. Other holds prove nothing: torch takes the GIL for
    some nanoseconds inside the op, and an interrupt can make that any length.
    """
    events, base = trace["traceEvents"], trace.get("baseTimeNanoseconds", 0)
    ops = [event for event in events if event["name"] == "aten::add_"]
    own = (h for h in gil_slices(events, "GIL held") if h["args"]["tid"] == ops[0]["tid"])
    holds = sorted((hold["ts"], hold["ts"] + hold["dur"]) for hold in own)
    errors = []
    for op, stamp in zip(ops, stamps, strict=True):
        before, after = ((time - base) / 1000 for time in stamp)
        first, last = (holds[bisect.bisect(holds, (time,)) - 1] for time in (before, after))
        errors += before - first[1], first[1] - op["ts"], op["ts"] + op["dur"] - last[0]
        errors.append(after - last[1])
    return max(errors)
