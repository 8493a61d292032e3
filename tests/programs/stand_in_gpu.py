"""Builds the stand-in GPU in the working folder. As with torch's ops, its calls release the GIL."""

import ctypes
import os
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).parents[1] / "native" / "stand_in_gpu.cpp"


def build(hip=False):
    runtime = "libamdhip64.so.7" if hip else "libcudart.so.13"
    command = ["g++", "-O2", "-shared", "-fPIC", *["-DHIP"] * hip, _SOURCE, "-o"]
    for rest in (
        [runtime, "-DRUNTIME", f"-Wl,-soname,{runtime}"],
        ["libops.so", runtime, "-Wl,-rpath,$ORIGIN", "-ldl", "-pthread"],
    ):
        # A sanitizer that is preloaded is not meant for the compiler.
        subprocess.run(command + rest, check=True, env={"PATH": os.environ["PATH"]})


def load(kind=ctypes.CDLL):
    ops = kind(os.path.abspath("libops.so"), use_errno=True)
    ops.launch.argtypes = ops.launch_unseen.argtypes = ops.copy.argtypes = [ctypes.c_int64]
    return ops
