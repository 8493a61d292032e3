"""Builds the small native programs that the tests need."""

import os
import shlex
import subprocess

from support.sandbox import ROOT, TIMEOUT

NATIVE = ROOT / "tests" / "native"


def build(output, *arguments):
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    command = [*compiler, "-std=c++17", "-O2", "-pthread", "-o", output, *arguments, "-ldl"]
    subprocess.run(command, check=True, timeout=TIMEOUT)
    return output


def build_library(output, source, *flags):
    return build(output, "-shared", "-fPIC", *flags, NATIVE / source)
