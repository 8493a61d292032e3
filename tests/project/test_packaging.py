"""gilmon installs and runs outside the checkout."""

import re
import shutil
import subprocess
import sys
import tarfile

import pytest
import tomllib
from support.sandbox import ROOT

BUILD_SECONDS = 900


def run(*command, **options):
    done = subprocess.run(
        command, check=False, capture_output=True, text=True, timeout=BUILD_SECONDS, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, with nothing that git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    """`build` makes the wheel from the sdist, so this installs the sdist as pip would."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return folder


def install_and_use(box, requirement, has_a_compiler=True):
    run(sys.executable, "-m", "venv", box / "env")
    if not has_a_compiler:
        box.env["PATH"] = str(box / "env/bin")
        assert shutil.which("g++", path=box.env["PATH"]) is None
    box.finish(box.start("install", requirement, command=(box / "env/bin/pip",)), timeout=600)
    program = box.write("from staging import holding, stall; stall(lambda: holding.usleep(30_000))")
    gilmon = (box / "env/bin/gilmon",)
    box.finish(box.start("run", "-o", "trace.pftrace", program, command=gilmon))
    report = box.finish(box.start("report", "trace.pftrace", "--html", "page.html", command=gilmon))
    assert "worker blocked in" in " ".join(report.out.split())
    assert "<style>" in (box / "page.html").read_text()


@pytest.mark.thorough
def test_from_a_git_url(box, repository):
    install_and_use(box, f"git+file://{repository}")


@pytest.mark.thorough
def test_a_wheel_that_auditwheel_has_passed_needs_no_compiler(box, repository):
    (repository / ".venv").symlink_to(sys.prefix)
    run("make", "--old-file=.venv/tools", "wheels", f"PYTHON={sys.executable}", cwd=repository)
    (wheel,) = (repository / "dist").glob("*manylinux*.whl")
    install_and_use(box, wheel, has_a_compiler=False)


@pytest.mark.thorough
def test_from_an_sdist(box, dist):
    install_and_use(box, next(dist.glob("*.whl")))


@pytest.mark.thorough
def test_where_it_cannot_record_it_installs_without_a_compiler(box, repository):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", box / "dist", repository)
    with tarfile.open(next((box / "dist").glob("*.tar.gz"))) as archive:
        archive.extractall(box.folder, filter="data")
    (source,) = box.folder.glob("gilmon-*")
    pretend = (
        "import platform, runpy; platform.machine = lambda: 'mips'; runpy.run_path('setup.py')"
    )
    run(sys.executable, "-c", pretend, "build", "--build-lib", box / "built", cwd=source)
    assert (box / "built/gilmon/cli/report.py").exists()
    assert not list((box / "built").rglob("*.so"))


def test_cibuildwheel_covers_every_supported_interpreter():
    builds = run(
        sys.executable,
        "-m",
        "cibuildwheel",
        "--print-build-identifiers",
        "--platform",
        "linux",
        "--archs",
        "x86_64,aarch64",
        cwd=ROOT,
    )
    wanted = {
        f"cp3{minor}-manylinux_{cpu}" for minor in range(10, 16) for cpu in ("x86_64", "aarch64")
    }
    assert wanted <= set(builds.split())


def test_the_oldest_releases_that_are_tested_are_the_oldest_that_are_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["torch"]]
    allowed = dict(re.match(r"([\w-]+)>=([\d.]+)", entry).groups() for entry in declared)
    tested = re.findall(
        r"^([\w-]+)==(.*?)(?:\.0)?(?:\.\*)?$", (ROOT / "requirements/oldest.txt").read_text(), re.M
    )
    assert dict(tested) == allowed
