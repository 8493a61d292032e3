"""Builds the native core. Everything else about the package is in pyproject.toml."""

import os
import platform
import sys
import sysconfig
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

CAN_RECORD = (
    sys.platform == "linux"
    and platform.python_implementation() == "CPython"
    and platform.machine() in ("x86_64", "aarch64")
    and sys.maxsize > 2**32
    and sys.version_info < (3, 16)
)


def native_core() -> Pybind11Extension:
    headers = sysconfig.get_path("include")
    # As system headers, so that the warnings are about our code alone.
    flags = ["-O2", "-fno-plt", "-Wall", "-Wextra", "-isystem", headers]
    flags += ["-isystem", os.path.join(headers, "internal")]
    if os.environ.get("GILMON_WERROR"):
        flags.append("-Werror")
    return Pybind11Extension(
        "gilmon._native",
        sorted(glob("csrc/**/*.cpp", recursive=True)),
        depends=sorted(glob("csrc/**/*.h", recursive=True)),
        include_dirs=["csrc"],
        cxx_std=17,
        libraries=["dl", "rt", "pthread"],
        extra_compile_args=flags,
    )


ParallelCompile().install()
# Elsewhere the package still installs, and reads traces.
setup(ext_modules=[native_core()] if CAN_RECORD else [])
