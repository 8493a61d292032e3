"""Real libraries are named as their users know them, and following the advice helps."""

import subprocess
import sys
import sysconfig

import pybind11
import pytest
from support import reports
from support.compiler import NATIVE, build
from support.sandbox import PROGRAMS, TIMEOUT

from gilmon.analysis.findings import advice


def run(box, *arguments):
    box.python(PROGRAMS / "libraries.py", *arguments)
    return box.report("trace.json", "--victim", "victim")


def caused_ms(report):
    return sum(holder["caused_wait_ms"] for holder in report["holders"])


def extension(box, name, source):
    headers = ("-I", sysconfig.get_path("include"), "-I", pybind11.get_include())
    build(box / f"{name}.so", "-shared", "-fPIC", "-w", *headers, source)


CASES = [
    ("encode", "PyTokenizer::encode in tokenizers", "tokenizers", "long_hold", "encode_batch"),
    ("decode", "PyTokenizer::decode in tokenizers", "tokenizers", "long_hold", "decode_batch"),
    ("tolist", "tolist in torch", "torch", "long_hold", "`.numpy()`"),
    ("tobytes", "tobytes", "numpy", "long_hold", "`.data`"),
    ("loadtxt", "numpy", "numpy", "long_hold", "read_csv"),
    ("sort", "sorted", None, "long_hold", "numpy.sort"),
    ("numba_kernel", "JIT-compiled code (spiral by numba", "numba", "long_hold", "nogil=True"),
    ("cython_loop", "summing.roots", None, "long_hold", "`with nogil:`"),
    ("finalizer", "in a finalizer", None, "gc", "Do less in that finalizer"),
    ("late_import", "importing torch", "torch", "import", "before the loop"),
    ("mapped_file", "major page faults", None, "page_faults", "`os.pread`"),
    ("polling", "running Python code", None, "convoy", "a loop that polls"),
    ("summary_writer", "tensorboard's run in", "tensorboard", "convoy", "smaller images"),
    ("async_save", "torch's save_wrapper in", "torch", "convoy", "AsyncCheckpointerType.PROCESS"),
]


@pytest.mark.parametrize(("case", "named", "package", "kind", "said"), CASES)
@pytest.mark.thorough(after=3)
def test_the_name_and_the_advice(box, case, named, package, kind, said):
    if case == "cython_loop":
        command = [sys.executable, "-m", "cython", "--cplus", NATIVE / "summing.pyx"]
        subprocess.run([*command, "-o", box / "summing.cpp"], check=True, timeout=TIMEOUT)
        extension(box, "summing", box / "summing.cpp")
    if case == "mapped_file" and box.shell("stat -f -c %T .").out.strip() in ("tmpfs", "ramfs"):
        pytest.skip("the test's folder is not on a disk")
    report = run(box, case)
    assert named in report["headline"]
    assert report["holders"][0]["package"] == package
    assert reports.is_culprit(report["holders"][0]) == ("'s " not in named)
    assert said in reports.message(report, kind)
    if kind in ("gc", "import"):
        assert "gc.freeze" not in str(report["findings"])
    assert caused_ms(run(box, case, "fixed")) < caused_ms(report) / 2


def test_every_entry_of_the_advice_tables_has_a_case():
    for text in advice.SIBLINGS.values():
        assert any(said in text for *_, said in CASES), text


@pytest.mark.parametrize(
    ("case", "unsaid"),
    [
        ("cached_file", "disk"),
        ("work_on_a_cold_file", "disk"),
        ("counting", "polls"),
        ("draining", "polls"),
    ],
)
def test_a_look_alike_does_not_get_that_advice(box, case, unsaid):
    report = run(box, case)
    assert report["findings"]
    assert unsaid not in str(report["findings"])


@pytest.mark.thorough
def test_a_store_that_frees_is_not_the_call_beside_it(box):
    extension(box, "bound", NATIVE / "bound.cpp")
    subprocess.run(["strip", box / "bound.so"], check=True, timeout=TIMEOUT)
    report = run(box, "slow_destructor")
    assert report["holders"][0]["cause"] == "dealloc"
    assert "Sack" not in report["headline"]


def test_freeing_an_argument_is_not_the_work_of_the_call_that_took_it(box):
    holder = run(box, "freed_argument")["holders"][0]
    assert reports.is_culprit(holder)
    assert holder["cause"] == "dealloc"


@pytest.mark.thorough
def test_a_method_that_pybind11_has_inlined_is_not_named_after_its_helper(box):
    extension(box, "bound", NATIVE / "bound.cpp")
    report = run(box, "pybind11_method")
    assert "(mill.grind, " in report["headline"]
    assert "pybind11" not in reports.native_names(report["holders"][0])


@pytest.mark.thorough
def test_teams_larger_than_the_cores(box):
    def report(threads):
        box.gilmon("run", "--no-profiler", PROGRAMS / "symptoms/large_teams.py", threads)
        return box.report()

    large, small = report(8), report(1)
    assert "teams of OpenMP threads" in reports.message(large, "cpu_starved")
    assert "OpenMP" not in str(small["findings"])


@pytest.mark.parametrize(
    ("kind", "said"),
    [("finalizer", "`__del__`"), ("sleeper", "`__del__`"), ("heap", "`gc.collect()` at own_fin")],
)
def test_the_trainers_own_collections(box, kind, said):
    box.python(PROGRAMS / "symptoms/own_finalizers.py", kind)
    assert said in reports.message(box.report(), "gc")


def test_imports_are_start_up_in_a_program_without_steps(box):
    box.gilmon("run", "--no-profiler", PROGRAMS / "symptoms/no_steps.py")
    report = box.report("trace.json", "--victim", "MainThread")
    (process,) = report["processes"]
    assert process["start_up_ms"] > 0.8 * (process["duration_ms"] - 1500)
    assert (
        500
        < report["holders"][0]["caused_wait_ms"]
        < process["duration_ms"] - process["start_up_ms"]
    )
