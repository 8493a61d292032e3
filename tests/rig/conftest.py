import sysconfig
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def rig():
    if not Path(sysconfig.get_path("purelib"), "gilmon_rig.pth").exists():
        pytest.skip("needs the stand-in GPU: run `bash .ci/rig`")
