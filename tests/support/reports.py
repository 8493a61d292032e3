"""Questions to ask of a report's JSON."""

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
