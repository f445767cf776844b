import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from headrace.platforms.cpu.native.library import kernels
from headrace.platforms.cpu.ops import NativeOps
from tests.ops.conftest import assert_close  # noqa: F401


@pytest.fixture(scope="session")
def compiler():
    found = os.environ.get("CC") or next(filter(None, map(shutil.which, ["cc", "clang"])), None)
    return found or pytest.skip("needs a C compiler")


@pytest.fixture
def environment(monkeypatch):
    """Sets variables for the builds of one test, whose libraries no other test then sees."""

    def change(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        kernels.cache_clear()

    yield change
    kernels.cache_clear()


@pytest.fixture
def build_as(compiler, environment):
    """Builds as for another CPU. Skips if this one cannot run that, or does anyway."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    emulation = f"-include {shlex.quote(str(Path(__file__).with_name('emulated_bf16.h')))}"
    # Of the two ways to multiply bfloat16 with AVX-512, the one that is not this CPU's default.
    other_dot = "-mno-avx512bf16" if torch.cpu._is_avx512_bf16_supported() else emulation
    flags = {
        "4 lanes": "-DLANES=4",
        "16 lanes": None if wide else "-DLANES=16 -DONE_STREAM",
        "avx2": "-mno-avx512f" if wide else None,
        "other dot": f"{other_dot} -DONE_STREAM" if wide else None,
    }

    def choose(name):
        environment(CC=f"{compiler} {flags[name] or pytest.skip('not a variant of this CPU')}")

    return choose


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def c_ops(compiler, monkeypatch):
    """C for everything, even on a CPU where oneDNN would get the linear layers."""
    monkeypatch.setattr("headrace.platforms.cpu.matmul.has_instructions", lambda dtype: False)
    return NativeOps()
