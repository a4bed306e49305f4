"""A smoke test of this checkout on Windows and on Arm Linux, by emulation on x86-64 Linux.

    python tests/emulated.py [windows] [arm]

It needs uv, micromamba, and Debian's wine, wine64, binutils, qemu-user and libc6-arm64-cross. Each
platform's Python and packages are fetched once, into `.venv-emulated` (3 GB).
"""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import adaptivectl as ac

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / ".venv-emulated"
VERSION = (ROOT / ".python-version").read_text().strip()
MAP = ["-m", "adaptivectl", "roa", "chain", "--quiet", "--overwrite"]
MAP += ["--set", "starts.x1.num=16", "--set", "starts.x2.num=16"]
TESTS = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_platforms.py"]
TESTS += [
    f"tests/compiler/test_kernel.py::test_{name}"
    for name in (
        "function_of_two_arguments_is_close_to_numpy",
        "code_compiles_for_other_processors",
    )
]


def run(command, **environment):
    """Python under Wine does not start if a standard stream is a file, so all are pipes."""
    words = list(map(str, command))
    pipes = {"input": b"", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(words, cwd=ROOT, env=os.environ | environment, **pipes)
    print(done.stdout.decode(errors="replace"), end="", flush=True)
    if done.returncode:
        sys.exit(f"Failed with code {done.returncode}: {' '.join(words)}")


def on_windows(prefix, arguments):
    # Wine 8 lacks parts of the C runtime, so Microsoft's is used, which comes with Python. Its WMI
    # crashes Python's `platform`, which does without.
    runtime = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,concrt140"
    environment = {
        "WINEPREFIX": str(WORK / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": f"{runtime}=n,b;wbemprox,winedbg.exe=d",
        # Temporary files are on C:, and Wine shows the host's as Z:.
        "ADAPTIVECTL_TEST_OTHER_DRIVE": f"Z:{WORK}",
    }
    # It also lacks the source of random bytes that pydantic imports, so an older one stands in.
    exports = prefix / "bcryptprimitives.def"
    exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    run(["ld", "-m", "i386pep", "--shared", "-e", "0", exports, "-o", exports.with_suffix(".dll")])
    run(["wine", "winecfg", "-v", "win10"], **environment)
    run(["wine", prefix / "python.exe", *arguments], **environment)


def on_arm(prefix, arguments):
    # The script becomes `sys.executable`, so that a child Python is emulated too. On QEMU 7.2's
    # default processor NumPy's matrix products are wrong, and XLA's crash without this flag.
    python = prefix / "bin" / "python-qemu"
    emulator = "qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
    python.write_text(f'#!/bin/sh\nexec {emulator} -0 "$0" "${{0%/*}}/python{VERSION}" "$@"\n')
    python.chmod(0o755)
    run([python, *arguments], XLA_FLAGS="--xla_cpu_experimental_ynn_fusion_type=")


class Platform(NamedTuple):
    """Its names to conda and to uv, its folder of packages, and the programs that it needs."""

    conda: str
    uv: str
    packages: str
    programs: tuple[str, ...]
    python: Callable


PLATFORMS = {
    "windows": Platform(
        "win-64", "x86_64-pc-windows-msvc", "Lib/site-packages", ("wine", "ld"), on_windows
    ),
    "arm": Platform(
        "linux-aarch64",
        "aarch64-manylinux_2_28",
        f"lib/python{VERSION}/site-packages",
        ("qemu-aarch64",),
        on_arm,
    ),
}


def install(platform, prefix):
    if not (prefix / "conda-meta").is_dir():
        create = ["micromamba", "create", "--yes", "--quiet", "--root-prefix", WORK / "mamba"]
        where = ["--platform", platform.conda, "--prefix", prefix]
        run([*create, *where, "-c", "conda-forge", f"python={VERSION}"], CONDA_OVERRIDE_WIN="10")
    target = ["--python-version", VERSION, "--python-platform", platform.uv]
    target += ["--target", prefix / platform.packages, "--reinstall-package", "adaptivectl"]
    run(["uv", "pip", "install", "--quiet", *target, ROOT, "pytest", "hypothesis"])


def labels(name, python):
    out = WORK / f"{name}-map"
    python([*MAP, "--out", out.relative_to(ROOT)])
    result = ac.load(out / "chain-roa.nc")
    if result.attrs["path"] != "native":
        sys.exit(f"{name} did not run native code: {result.attrs['path_reason']}")
    return result["outcome"].values


def main(names):
    if not PLATFORMS.keys() >= set(names):
        sys.exit(__doc__)
    for program in {"uv", "micromamba"}.union(*(PLATFORMS[name].programs for name in names)):
        if not shutil.which(program):
            sys.exit(f"{program} is not installed.\n{__doc__}")
    expected = labels("host", lambda arguments: run([sys.executable, *arguments]))
    for name in names:
        platform, prefix = PLATFORMS[name], WORK / name
        install(platform, prefix)
        found = labels(name, functools.partial(platform.python, prefix))
        if not np.array_equal(found, expected):
            sys.exit(f"{name}: {np.sum(found != expected)} labels differ from the host's")
        platform.python(prefix, TESTS)
        print(f"{name}: native code gave the host's {found.size} labels, and the tests passed")


if __name__ == "__main__":
    main(sys.argv[1:] or list(PLATFORMS))
