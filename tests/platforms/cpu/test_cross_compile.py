"""The kernels compile, with no warning, for CPUs other than this one."""

import shutil
import subprocess

import pytest

from headrace.platforms.cpu.native.build import FLAGS, SOURCES

TARGETS = [
    ("aarch64", "-mcpu=neoverse-n1", ["bfloat16", "float16", "float32"]),
    ("powerpc64le", "-mcpu=power9", ["bfloat16", "float32"]),  # GCC has no _Float16 there
    ("x86_64", "-march=cooperlake", ["bfloat16"]),  # AVX-512 BF16
    ("x86_64", "-march=alderlake", ["bfloat16"]),  # AVX-VNNI
    ("x86_64", "-march=skylake-avx512", ["bfloat16"]),  # AVX-512 without VNNI
]


@pytest.mark.parametrize(("machine", "cpu", "elements"), TARGETS, ids=[t[1] for t in TARGETS])
def test_the_kernels_compile_and_link(request, tmp_path, machine, cpu, elements):
    if not (compiler := shutil.which(f"{machine}-linux-gnu-gcc")):
        pytest.skip(f"needs Debian's gcc-{machine}-linux-gnu")
    flags = [flag for flag in FLAGS if "native" not in flag] + [cpu, "-Wall", "-Werror"]
    if request.config.getoption("--all-targets"):
        flags += ["-shared", "-Wl,--no-undefined", "-o", tmp_path / "kernels.so"]
    elif machine == "x86_64":
        pytest.skip("x86's headers are slow to read; `make cross-compile` runs this")
    else:  # generating the code takes ten times as long
        flags, elements = [*flags, "-fsyntax-only"], elements[:1]
    for element in elements:
        command = [compiler, *flags, f"-DELEMENT_{element}", *SOURCES.glob("*.c"), "-lm"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
