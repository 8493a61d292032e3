import os

import pytest
from support import browser as browsers


@pytest.fixture(scope="session")
def browser():
    if browsers.find_chromium() is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH")
    with browsers.chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def site():
    with browsers.perfetto_site() as address:
        yield address


@pytest.fixture(scope="module")
def ui(browser, site):
    perfetto = browsers.Perfetto(browser, site)
    yield perfetto
    perfetto.close()
