"""What the manual shows really runs, and what it lists is what there is."""

import inspect
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import made_up
from support.sandbox import PROGRAMS, ROOT

import gilmon

PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}
REFERENCE = PAGES["reference.md"].read_text()
SCRAPING = """
import http.client, json
def scrape():
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
    connection.request("GET", "/metrics")
    return connection.getresponse().read().decode()
first = scrape()
monitor.stats()
print(json.dumps([first, scrape()]))
"""
# Their examples start torch many times over, whole frameworks or several ranks.
SLOW = dict.fromkeys(("frameworks.md", "guide.md", "ranks.md"), pytest.mark.thorough)


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


def block_with(page, text):
    return next(block for block in blocks(page, "python") if text in block)


@pytest.mark.parametrize(
    ("page", "index"),
    [
        pytest.param(page, index, marks=SLOW.get(page, ()))
        for page in PAGES
        for index, block in enumerate(blocks(page, "python"))
        if "prometheus" not in block  # It has a test of its own.
    ],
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


@pytest.mark.thorough
def test_the_recipe_finds_the_line_of_the_slowest_steps(box):
    recipe = block_with("questions.md", "tables()")
    last = "print(by_line.slow.idxmax()[1], (by_line.others * 18 + by_line.slow * 2).idxmax()[1])"
    box.write(f"from rare_and_steady import loader, train_step\n{recipe}{last}")
    lines = (PROGRAMS / "rare_and_steady.py").read_text().splitlines()
    slowest, costliest = map(int, box.python("program.py").out.split()[-2:])
    assert "# RARE" in lines[slowest - 1]
    assert "# STEADY" in lines[costliest - 1]


def test_prometheus_scrapes_the_recipe(box):
    recipe = block_with("monitoring.md", "prometheus")
    recipe = recipe.replace("start_http_server(8000", "server, _ = start_http_server(0")
    box.write(f"from rare_and_steady import loader, train_step\n{recipe}{SCRAPING}")
    scrapes = [
        {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
        for text in box.python("program.py").json
    ]
    first, second = scrapes
    # A minor line may drop out of the twenty costliest, as docs/monitoring.md says.
    kept = {key for key in first if key[0].startswith("gil_")}
    kept -= {key for key in first.keys() - second.keys() if key[0] == "gil_caused_seconds_total"}
    assert all(second[key] >= first[key] for key in kept)
    assert first["gil_waited_seconds_total", "MainThread"] > 0.5
    assert first["gil_wait_seconds_bucket", "+Inf"] >= first["gil_wait_seconds_bucket", "0.01"] + 15
    caused = {key: value for key, value in first.items() if key[0] == "gil_caused_seconds_total"}
    assert max(caused, key=caused.get) in second
    file, line = max(caused, key=caused.get)[1].split(":")
    assert "# STEADY" in Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize(
    "page", [pytest.param(p, marks=SLOW.get(p, ())) for p in PAGES if blocks(p, "sh")]
)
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


NAMES = ["arm", "expect", "listen", "load", "monitor", "trace"]


def test_the_reference_has_every_public_name_and_argument():
    assert sorted(gilmon.__all__) == ["GilmonError", *NAMES]
    for name in NAMES:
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
