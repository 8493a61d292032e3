"""Builds the stand-ins and puts them in place of NVIDIA's libraries in the rig's environment.

torch loads those libraries by their paths, so no search path or preload would keep them out.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ENVIRONMENT = HERE.parents[1] / ".envs" / "rig"
SITE = Path(sysconfig.get_path("purelib"))
CUDA = SITE / "nvidia" / "cu13"
DRIVER = CUDA / "lib" / "libcuda.so.1"
# The tests look for this file. It also holds the digest of the sources that were built.
MARKER = SITE / "gilmon_rig.pth"

# Each library has its sources, and a pattern for the names of its functions.
LIBRARIES = {
    DRIVER: (["device.cpp", "driver.cpp"], r"cu(?!File)[A-Z]\w+"),
    CUDA / "lib/libcudart.so.13": (["runtime.cpp"], r"(__)?cuda[A-Z]\w+"),
    CUDA / "lib/libcupti.so.13": (["cupti.cpp"], r"cupti[A-Z]\w+"),
    CUDA / "lib/libcublas.so.13": (["products.cpp"], r"cublas(?!Lt)[A-Z]\w+"),
    CUDA / "lib/libcublasLt.so.13": (["products.cpp"], r"cublasLt\w+"),
    # The real one needs more of cuBLAS than torch does, and would not load.
    CUDA / "lib/libcusolver.so.12": ([], r"cusolver[A-Z]\w+"),
    SITE / "nvidia/cudnn/lib/libcudnn.so.9": (["products.cpp"], r"cudnn[A-Z]\w+"),
    SITE / "nvidia/nccl/lib/libnccl.so.2": (["nccl.cpp"], r"nccl[A-Z]\w+"),
}
# The runtime's wheel lacks the folder `crt`, which its headers need and Triton has.
HEADERS = [
    CUDA / "include",
    SITE / "nvidia/cudnn/include",
    SITE / "nvidia/nccl/include",
    SITE / "triton/backends/nvidia/include",
]


def compiler(*arguments):
    command = shlex.split(os.environ.get("CXX", "g++"))
    subprocess.run([*command, "-fPIC", "-pthread", *arguments], check=True)


def wanted_names():
    """What torch imports. The driver's functions are looked up later, so its header names those."""
    command = ["nm", "--dynamic", "--undefined-only", *SITE.glob("torch/lib/*.so")]
    imports = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    header = (CUDA / "include/cuda.h").read_text()
    return {*re.findall(r" U (\w+)", imports), *re.findall(r"\bcu[A-Z]\w+", header)}


def stubs(names):
    """They report success, and are weak so that a function that is written out takes over."""
    stub = '__attribute__((weak)) long {0}(void) {{ rig_count("{0}"); return 0; }}\n'
    return "void rig_count(const char*);\n" + "".join(map(stub.format, names))


def build(folder):
    names = sorted(wanted_names())
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", *(f"-isystem{path}" for path in HEADERS)]
    if os.environ.get("GILMON_WERROR"):
        flags.append("-Werror")
    for source in HERE.glob("*.cpp"):
        compiler(*flags, "-c", source, "-o", folder / f"{source.name}.o")
    for library, (sources, pattern) in LIBRARIES.items():
        own = list(filter(re.compile(pattern).fullmatch, names))
        (folder / "stubs.c").write_text(stubs(own))
        # torch asks for each function under a version, which is the name of its library.
        exports = f"{library.name} {{ global: {'; '.join(own)}; local: *; }};"
        (folder / "exports").write_text(exports)
        if library == DRIVER:
            linking = []
        else:
            linking = [DRIVER, f"-Wl,-rpath,{DRIVER.parent},--version-script,{folder}/exports"]
        # A program that is running keeps the old file, since the new one is renamed over it.
        fresh = library.with_name("rig.new")
        compiler(
            *("-shared", "-o", fresh, f"-Wl,-soname,{library.name},-Bsymbolic-functions,-z,defs"),
            *("-xc", folder / "stubs.c", "-xnone"),
            *(folder / f"{source}.o" for source in sources),
            *linking,
            *("-ldl", "-lrt"),
        )
        fresh.replace(library)


def main():
    if Path(sys.prefix).resolve() != ENVIRONMENT.resolve():
        sys.exit(f"This overwrites NVIDIA's libraries, so it runs only in {ENVIRONMENT}.")
    shutil.copy(HERE / "start_up.py", SITE / "gilmon_rig.py")
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h"), Path(__file__).resolve()])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    marker = f"# {digest}\nimport gilmon_rig\n"
    if MARKER.exists() and MARKER.read_text() == marker:
        return
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
    MARKER.write_text(marker)


if __name__ == "__main__":
    main()
