"""What to change, given what a holder was doing. The tests follow each piece of advice."""

import sys

from gilmon.analysis.findings import words
from gilmon.sites import Frame, Site, last_name

FORKS = ("clone", "fork")
# By package and function: a call that does the same job without keeping the GIL.
SIBLINGS = {
    ("tokenizers", "encode"): "`Tokenizer.encode_batch([text])` releases the GIL.",
    ("tokenizers", "decode"): "`Tokenizer.decode_batch([ids])` releases the GIL.",
    ("torch", "tolist"): "`.numpy()` gives the values without making an object of each.",
    ("numpy", "tobytes"): "`.data` gives the bytes with no copy, and `.copy()` releases the GIL.",
    ("numpy", "loadtxt"): "`pandas.read_csv` releases the GIL while it parses.",
    (None, "sorted"): "If the items are numbers, `numpy.sort` releases the GIL.",
}
ON_A_LARGE_HEAP = (
    "The time goes into walking the live objects. If most date from set-up, call `gc.freeze()` "
    "after it. If they are made later, `gc.set_threshold(700, 10, 1000)` makes full collections "
    "rare."
)
ON_BRIEF_COLLECTIONS = (
    "They are of new objects, so the program makes many lists, dicts, tuples or instances. Make "
    "fewer."
)
ON_FREEING_GARBAGE = (
    "The time goes into freeing what reference cycles kept alive, and not into the size of the "
    "heap. Break the cycles, or reuse what they hold."
)
ON_AN_IMPORT = "Import it before the loop starts."
ON_PAGE_FAULTS = (
    "It touches memory that has to come from a disk: a mapped file, or swap. Read the file with "
    "`os.pread`, which releases the GIL, or read the pages in that way before they are touched."
)
ON_POLLING = (
    "Most of that thread's Python time only checks whether something has happened, so the loop "
    "polls. Block instead, as `queue.get()` and `Event.wait()` do, or sleep between the checks."
)
ON_A_WORKERS_BATCHES = (
    "A worker sends its batches from another thread, which needs that worker's GIL, so batches "
    "that are ready stay in the worker meanwhile. Spread the work over the batches, or use a call "
    "that releases the GIL."
)
ON_THE_DESCRIPTOR_TABLE = (
    "The kernel stalls the call each time the process's table of file descriptors doubles. Grow it "
    "once, before training: `os.close(fcntl.fcntl(2, fcntl.F_DUPFD, N))`, with N above the number "
    "of files and shared tensors that will be open and below `ulimit -n`."
)
ON_UNMAPPING_BATCHES = (
    "It unmaps each batch that a worker sent, and the time grows with the batch's bytes. Send "
    "fewer: have the dataset return a narrow type (uint8 for images) and convert after the copy to "
    "the device."
)
ON_FREEING = (
    "The last reference to something large goes away there, and the time grows with its size. Keep "
    "the buffer and reuse it, or make it smaller."
)


def on_a_finalizer(frame: Frame) -> str:
    return (
        f"The time goes into `{words.brief(frame.function)}` at {words.place(frame)}, which the "
        "collector calls, and not into the size of the heap. Do less in that finalizer."
    )


def on_a_known_call(site: Site) -> str:
    """Empty unless there is a way to do the same without the GIL."""
    if site.is_generated and site.package == "numba":
        name = f"`{words.brief(site.python_call)}`" if site.python_call else "The function"
        return f"{name} is compiled by numba, which keeps the GIL unless it is given `nogil=True`."
    entry = site.native_entry
    if entry and entry.is_cython and not entry.package:
        return f"{words.brief(entry.function)} is Cython: put its loop in a `with nogil:` block."
    names = {last_name(site.python_call), last_name(entry.function) if entry else ""}
    fits = (SIBLINGS.get((site.package, name.rpartition("Variable_")[2])) for name in names)
    return next(filter(None, fits), "") if site.native else ""


def on_a_long_call(site: Site) -> str:
    if site.syscall in FORKS:
        return (
            "A fork copies the page tables, so its time grows with the process's memory. Keep the "
            "children instead of making new ones; for a DataLoader, `persistent_workers=True`."
        )
    known = on_a_known_call(site)
    if known and not known.startswith("If "):
        return known
    outermost = site.native[-1] if site.native else None
    if outermost and outermost.library.startswith(("libc.", "libc-")) and not site.hides_entry:
        return "Through ctypes, use `CDLL`, which releases the GIL, and not `PyDLL`."
    advice = "Make the call from another process, or give it less to do."
    if site.cause != "blocked":
        advice += (
            " If you split it into short calls, the stalls get shorter but their total may not."
        )
    call = words.brief(site.native_call.partition(" > ")[0])
    if outermost is None or not outermost.library or not call:
        return advice
    in_python = outermost.library.startswith(("python", "libpython"))
    if in_python or outermost.library.partition(".")[0] in sys.stdlib_module_names:
        # What `sorted` or `map` calls may be a package's, and a package may call either.
        is_pythons = site.native_entry is not None or not site.package
        fact = f"{call} is part of Python and does not release the GIL." * is_pythons
        return " ".join(filter(None, (fact, known, advice)))
    how = " with `with nogil:`" * outermost.is_cython
    return (
        f'{advice} For a bug report: "{call} in {words.brief(site.package or outermost.library)} '
        f'keeps the GIL. It should release it{how} around any part that touches no Python objects."'
    )
