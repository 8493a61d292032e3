"""The HTML report, in Chromium."""

import pytest
from support import made_up

import gilmon

NAME = '</title></svg><script>window.ran = true</script><img src="x" onerror="window.ran = true">'


@pytest.fixture
def page_file(box):
    for rank in range(3):
        process = made_up.stalled_loop(
            holder=NAME,
            place=made_up.site(7, NAME, function=NAME),
            rank=rank,
            world_size=3,
            recording=str(rank),
        )
        made_up.write(box / f"trace.rank{rank}.json", process)
    box.gilmon("report", ".", "--html", "report.html")
    return box / "report.html"


def test_it_has_every_part_fetches_nothing_and_keeps_names_as_text(browser, page_file):
    page, requests = browser.new_page(bypass_csp=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(page_file.as_uri())
    assert requests == [page_file.as_uri()]
    assert f"{NAME[:40]}…{NAME[-19:]}" in page.inner_text("h1")
    assert page.evaluate("[window.ran, document.querySelectorAll('script, img').length]") == [
        None,
        0,
    ]
    assert page.eval_on_selector_all("svg", "all => all.map(svg => svg.ariaLabel)") == [
        "Where a step's time goes",
        "Flame graph of caused wait",
        "Step time against GIL wait",
        "Who blocks whom",
        "GIL wait by rank and step",
    ]
    assert (
        page.locator("svg")
        .nth(1)
        .locator("rect.native title")
        .text_content()
        .startswith("crunch: 900 ms")
    )
    assert page.locator("svg").last.locator("rect.wait").count() == 30
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.close()


def test_it_follows_the_colour_scheme(browser, page_file):
    brightness = {}
    for scheme in ("light", "dark"):
        page = browser.new_page(color_scheme=scheme)
        page.goto(page_file.as_uri())
        brightness[scheme] = page.evaluate(
            "['backgroundColor', 'color']"
            ".map(name => +getComputedStyle(document.body)[name].match(/\\d+/)[0])"
        )
        page.close()
    assert brightness["light"][0] > 200 > 60 > brightness["light"][1]
    assert brightness["dark"][1] > 200 > 60 > brightness["dark"][0]


def test_in_a_notebook_the_report_shows_itself(page_file):
    from IPython.core.formatters import DisplayFormatter

    shown, _ = DisplayFormatter().format(gilmon.load(page_file.parent))
    assert shown["text/html"].count("<svg") == 5
    assert shown["text/plain"].startswith("MainThread of rank 0 lost 75%")
