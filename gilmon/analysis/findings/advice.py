"""What to change, given what a holder was doing. The tests follow each piece of advice."""

import re
import sys

from gilmon.analysis import heuristics as guess
from gilmon.analysis.findings import words
from gilmon.analysis.findings.libraries import remedy_for
from gilmon.model import ProcessFacts
from gilmon.sites import FORKS, Frame, NativeFrame, Site, entry_point, last_name

# By package and function: a call that does the same job without keeping the GIL.
SIBLINGS = {
    ("tokenizers", "encode"): "`Tokenizer.encode_batch([text])` releases the GIL.",
    ("tokenizers", "decode"): "`Tokenizer.decode_batch([ids])` releases the GIL.",
    ("torch", "tolist"): "`.numpy()` gives the values without making an object of each.",
    ("numpy", "tobytes"): "`.data` gives the bytes with no copy, and `.copy()` releases the GIL.",
    ("numpy", "loadtxt"): "`pandas.read_csv` releases the GIL while it parses.",
    (None, "sorted"): "If the items are numbers, `numpy.sort` releases the GIL.",
}
ON_ANY_CALL = "Make the call from another process, or give it less to do."
ON_A_LARGE_RESULT = (
    "Its time goes into making the objects that it returns. Another process helps only if it sends "
    "back much less than that, since its result is unpickled here under the GIL."
)
_MAKERS_OF_OBJECTS = re.compile(r"\b(json|pickle|marshal|yaml|msgpack|orjson)\.\w*(load|unpack)")
ON_SPLITTING = "If you split it into short calls, the stalls get shorter but their total may not."
ON_CTYPES = "Through ctypes, use `CDLL`, which releases the GIL, and not `PyDLL`."
ON_A_FORK = (
    "A fork copies the page tables, so its time grows with the process's memory. Keep the children "
    "instead of making new ones; for a DataLoader, `persistent_workers=True`."
)
ON_A_LARGE_HEAP = (
    "The time goes into walking the live objects. If most date from set-up, call `gc.freeze()` "
    "after it. If they are made later, `gc.set_threshold({})` makes such collections rarer."
)
ON_A_FROZEN_HEAP = (
    "The time goes into walking the objects that were made after the program froze its heap. "
    "`gc.set_threshold({})` makes such collections rarer."
)
ON_BRIEF_COLLECTIONS = (
    "They are of new objects, so the program makes many lists, dicts, tuples or instances. Make "
    "fewer."
)
ON_FREEING_GARBAGE = (
    "The time goes into freeing what reference cycles kept alive, and not into the size of the "
    "heap. Break the cycles, or reuse what they hold."
)
ON_PAGE_FAULTS = (
    "It touches memory that has to come from a disk: a mapped file, or swap. Read the file with "
    "`os.pread`, which releases the GIL, or read the pages in that way before they are touched."
)
ON_A_BUSY_DEVICE = (
    "Quicker Python will not help. To find the slow kernels, give `gilmon.trace` a "
    "`torch.profiler.profile`."
)
ON_A_DEVICE_WAIT = (
    "That call waits for the GPU without releasing the GIL. Call `.cpu()` on the tensors first, or "
    "`.item()` on one that stands for a number: those wait with the GIL released."
)
ON_MAKING_GARBAGE = (
    "The objects that {} makes set off nearly all of those collections. If it builds the same "
    "thing each time, such as a client or a session, build that once and keep it."
)
ON_PINNING_MANY_OBJECTS = (
    "It visits every list, dict and number of a batch in Python. Have `collate_fn` pack them into "
    "a few tensors, or wrap what needs no pinning in an object of your own, which it skips."
)
ON_POLLING = "Block instead, as `queue.get()` and `Event.wait()` do, or sleep between the checks."
ON_THE_INTERVAL = (
    "If the training does not need that thread's results, `sys.setswitchinterval(0.0002)` helps "
    "until then: it shortens each wait and slows that thread."
)
ON_A_WORKERS_BATCHES = (
    "A worker sends its batches from another thread, which needs that worker's GIL, so batches "
    "that are ready stay in the worker meanwhile. Spread the work over the batches, or use a call "
    "that releases the GIL."
)
ON_A_FEEDER = (
    "A `multiprocessing.Queue` sends from a thread of its own, which needs the GIL, so what was "
    "put leaves only after that work. A `multiprocessing.Pipe` sends at once."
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
_ON_FREEZING = (
    " If most live objects date from set-up, `gc.freeze()` after it makes each call shorter."
)
ON_A_HEAP_WITHOUT_GENERATIONS = (
    "On a free-threaded build each collection walks the whole heap, even what is frozen. "
    "`gc.set_threshold(10_000_000)` makes them rare, and keeps garbage for longer."
)
ON_A_LAGGARD = (
    "A thread cannot be stopped inside a native call, unless that is one that would release the "
    "GIL. Split the call into short ones, make it from another process, or have fewer stops."
)
ON_A_LAGGARD_WITHOUT_A_CORE = (
    "Python code stops as soon as it runs, so that thread had no core. Run fewer threads at once."
)
ON_STOPPING_THE_WORLD = (
    "A fork stops the world, and so do `sys._current_frames()`, a change of tracing or profiling, "
    "and some changes to classes. Do that less often, or before the loop starts."
)
ON_A_LOCK = "Do less under that lock."
ON_AN_OBJECTS_LOCK = (
    "If the program takes none there, it is an object's own, which a call such as `list.sort` "
    "keeps until it returns: let that thread work on a copy."
)
ON_SHARED_OBJECTS = (
    "Each list, dict and set has a lock, so threads that change the same one take turns. Give each "
    "thread its own, and join them afterwards."
)
ON_THE_GILS_RETURN = (
    "That module has not declared that it is safe without the GIL. Use a release of it that has, "
    "or do without it. If no two threads use it at once, `PYTHON_GIL=0` keeps the GIL off."
)


def on_a_helper(name: str) -> str:
    return (
        f"That keeps {name} from the work that is then waited for, so the two take turns. Do that "
        "work in another process."
    )


def on_an_import(site: Site) -> str:
    if site.own_frame and re.search(r"import(?![a-z])", site.own_frame.source or "import"):
        return "Import it before the loop starts."
    return (
        "That call imports modules the first time it is made. Make it once before the loop starts."
    )


def on_a_collector(site: Site, longest_ns: float, facts: ProcessFacts) -> str:
    if site.is_finalizing and site.frame:
        return on_a_finalizer(site.frame)
    if site.native:
        return ON_FREEING_GARBAGE
    is_long = bool(site.generation) and longest_ns >= guess.LONG_COLLECTION_NS
    return on_collections(next(iter(site.stack), None), is_long, facts)


def on_collections(at: Frame | None, walks_the_heap: bool, facts: ProcessFacts) -> str:
    is_free_threaded = facts.gil_disabled or facts.gil_import is not None
    if at and "gc.collect(" in at.source:
        is_of_no_use = is_free_threaded or facts.has_frozen_objects
        fact = f"The program calls `gc.collect()` at {words.place(at)}."
        return f"{fact} Call it less often.{'' if is_of_no_use else _ON_FREEZING}"
    if is_free_threaded and walks_the_heap:
        return ON_A_HEAP_WITHOUT_GENERATIONS
    if not walks_the_heap:
        return ON_BRIEF_COLLECTIONS
    remedy = ON_A_FROZEN_HEAP if facts.has_frozen_objects else ON_A_LARGE_HEAP
    return remedy.format(_thresholds_for(facts.python))


def _thresholds_for(python: tuple[int, ...]) -> str:
    """Raising the third leaves the brief collections as they are, but the first must stay at that
    version's default. An incremental collector ignores the third. Raising the first helps on
    all."""
    if not python or (3, 14) <= python < (3, 14, 5):
        return "50_000"
    return f"{700 if python < (3, 13) else 2000}, 10, 1000"


def on_a_finalizer(frame: Frame) -> str:
    return (
        f"The time goes into `{words.brief(frame.function)}` at {words.place(frame)}, which the "
        "collector calls, and not into the size of the heap. Do less in that finalizer."
    )


def on_a_known_call(site: Site) -> str:
    """Returns a way to do the same without the GIL, or nothing if there is none."""
    if site.is_generated and site.package == "numba":
        name = f"`{words.brief(site.python_call)}`" if site.python_call else "The function"
        return f"{name} is compiled by numba, which keeps the GIL unless it is given `nogil=True`."
    entry = site.native_entry
    if entry and entry.is_cython and not entry.package:
        return f"{words.brief(entry.function)} is Cython: put its loop in a `with nogil:` block."
    # A C function has its type's name in front, as array_tobytes has.
    called = [f"_{last_name(name)}" for name in (site.python_call, entry.function if entry else "")]
    fits = (
        text
        for (package, name), text in SIBLINGS.items()
        if site.native and package == site.package and any(c.endswith(f"_{name}") for c in called)
    )
    return next(fits, "")


def on_a_large_result(site: Site) -> str:
    return ON_A_LARGE_RESULT if _MAKERS_OF_OBJECTS.search(words.native_call(site)) else ""


def on_a_call_that_keeps_it(site: Site) -> str:
    known = remedy_for(site.stack) or on_a_known_call(site)
    return known or f"{ON_ANY_CALL} {on_a_large_result(site)}".strip()


def on_busy_code(site: Site) -> str:
    if remedy := remedy_for(site.stack):
        return remedy
    entry = None if site.own_frame else entry_point(site.stack)
    if entry and entry.package:
        return (
            f"No line there is yours, so give {words.brief(entry.package)} less to do, or have "
            "another process do that work."
        )
    return f"{on_a_known_call(site)} Do less there, or move that work to another process.".strip()


def on_a_long_call(site: Site) -> list[str]:
    """Returns sentences, so that one that an earlier finding has had can be left out."""
    if site.syscall in FORKS:
        return [ON_A_FORK]
    if remedy := remedy_for(site.stack):
        return [remedy]
    if known := on_a_known_call(site):
        return [known, ON_ANY_CALL] if known.startswith("If ") else [known]
    general = [ON_ANY_CALL, *([ON_SPLITTING] if site.cause != "blocked" else [])]
    general[1:1] = filter(None, [on_a_large_result(site)])
    call = words.brief(site.native_call.partition(" > ")[0])
    if not site.native or not (outermost := site.native[-1]).library:
        return general
    if outermost.library.startswith(("libc.", "libc-")):
        return general if site.hides_entry else [ON_CTYPES]
    if not call:
        return general
    if _is_pythons(outermost):
        # Without a name, the call on the user's line may be a package's that only leads there.
        is_sure = site.native_entry is not None or not site.package
        call = call if site.package else words.brief(site.sure_call) or call
        return [
            (
                f"That part of {call} is C code inside Python itself, which keeps the GIL."
                if is_sure
                else ""
            ),
            *general,
        ]
    # In Python's own functions its authors could not release the GIL.
    if any(map(_is_pythons, site.native)) or not (site.native_entry or site.sure_call):
        return general
    how = " with `with nogil:`" if outermost.is_cython else ""
    # The library's authors know it by their own name, and not by the variable that holds it.
    call = words.brief(site.native_entry.function) if site.native_entry else call
    return [
        *general,
        f'For a bug report: "{call} in {words.brief(site.package or outermost.library)} keeps the '
        f'GIL. It should release it{how} around any part that touches no Python objects."',
    ]


def _is_pythons(frame: NativeFrame) -> bool:
    in_python = frame.library.startswith(("python", "libpython"))
    return in_python or frame.library.partition(".")[0] in sys.stdlib_module_names
