"""What the manual shows really runs, and what it lists is what there is."""

import inspect
import re
import shutil
import subprocess

import pytest
from support import made_up
from support.sandbox import PROGRAMS, ROOT

import gilmon

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
REFERENCE = PAGES["reference.md"].read_text()


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


@pytest.mark.parametrize(
    ("page", "index"), [(page, i) for page in PAGES for i in range(len(blocks(page, "python")))]
)
def test_python_blocks(box, page, index):
    given = "" if page == "frameworks.md" else "from docs_training import loader, train_step\n"
    (box / "example.py").write_text(given + blocks(page, "python")[index])
    result = box.python("example.py", timeout=600)
    assert result.notices == []
    if "gilmon.trace" in blocks(page, "python")[index]:
        assert len(box.report()["steps"]) == 20
    else:
        assert list((box / "runs").iterdir())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_shell_blocks(box, page):
    shutil.copy(PROGRAMS / "docs_training.py", box / "train.py")
    for line in "".join(blocks(page, "sh")).splitlines():
        command = line.partition("#")[0].strip()
        if command.startswith("make"):  # These set up and run the very tests.
            subprocess.run(
                [*command.split(), "--dry-run"], cwd=ROOT, check=True, capture_output=True
            )
        elif not command.startswith(("pip install", "gilmon open")):  # Each has tests of its own.
            result = box.shell(
                command.replace("--standalone", "--standalone --local-addr 127.0.0.1")
            )
            assert "Traceback" not in result.err


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_has_every_public_name_and_argument():
    assert sorted(gilmon.__all__) == ["GilmonError", "arm", "listen", "load", "monitor", "trace"]
    for name in ("arm", "listen", "load", "monitor", "trace"):
        value = getattr(gilmon, name)
        members = [member for member in vars(value) if not member.startswith("_")]
        for word in (f"gilmon.{name}", *inspect.signature(value).parameters, *members):
            assert word in REFERENCE


def test_the_reference_has_every_flag(box):
    for command in re.findall(r"^    (\w+) ", box.gilmon("--help").out, re.M):
        row = next(
            line for line in REFERENCE.splitlines() if line.startswith(f"| `gilmon {command}")
        )
        flags = set(re.findall(r"--[a-z-]+", box.gilmon(command, "--help").out))
        assert all(flag in row for flag in flags - {"--help", "--output"})


def test_the_reference_has_every_json_key(tmp_path):
    def keys(value):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [key] * isinstance(key, str)
            yield from keys(inner) if isinstance(inner, dict | list) else ()

    for rank in (0, 1):
        process = made_up.stalled_loop(rank=rank, world_size=2, recording=str(rank))
        made_up.write(tmp_path / f"t.rank{rank}.json", process)
    for key in set(keys(gilmon.load(tmp_path).to_dict())):
        assert re.search(rf"`{key}(\[\])?`", REFERENCE), key


def test_all_that_is_patched_is_listed_and_is_put_back(box):
    during, after = box.python(PROGRAMS / "portrait.py", "torch").json
    listed = PAGES["limits.md"].read_text().partition("## What gilmon patches")[2]
    patched = set(during) - {"threads", "descriptors", "timers"}
    assert len(patched) > 15
    assert [name for name in patched if name.rpartition(".")[2] not in listed] == []
    assert after == []
