"""The kernels compile for GPUs that are not here, within each one's shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import headrace
from tests.platforms.gpu.targets import ALWAYS, TARGETS

PLATFORMS = Path(headrace.__file__).parent / "platforms"
QUICK = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}  # neither moves shared memory


def kernels_in(folder):
    sources = (path.read_text() for path in (PLATFORMS / folder).rglob("*.py"))
    return {name for source in sources for name in re.findall(r"def (\w+_kernel)\(", source)}


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_fits(target, pytestconfig):
    if target not in ALWAYS and not pytestconfig.getoption("--all-targets"):
        pytest.skip("left to `make cross-compile`")
    triton = pytest.importorskip("triton")
    # In a process of its own, since this one may have told Triton to interpret.
    done = subprocess.run(
        [sys.executable, "-m", "tests.platforms.gpu.compile_for", target],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"} | QUICK,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout.splitlines()[-1])
    tuned = target == "sm_90" and triton.__version__.startswith(("3.6.", "3.7."))
    expected = kernels_in("gpu") | (kernels_in("hopper") if tuned else set())
    assert {name for name, _ in compiled} >= expected
    assert [entry for entry in compiled if entry[1] > TARGETS[target][1]] == []
