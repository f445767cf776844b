"""Outside `platforms/`, no code knows a device."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "headrace"
NAMES = (
    "cuda cudnn cublas nccl nvidia nvrtc triton gluon warps? wavefront hopper ampere blackwell "
    "rocm hip amd xpu mps hpu gaudi npu tpu xla ascend spyre rbln metax mkldnn onednn"
)
# Letters may not touch a name, but underscores and capitals may: `is_cuda`, `CUDAGraph`.
DEVICE_CODE = re.compile(
    rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{NAMES.replace(' ', '|')}|sm_\d+|gfx\d+)(?![a-z])"
    r"|torch\.accelerator"
)
REFUSED_FLAG = "disable-nccl-for-dp-synchronization"  # vLLM's, named only to say what replaces it


def offences(root):
    files = (path for path in root.rglob("*") if path.suffix in (".py", ".c", ".h", ".cu"))
    return [
        f"{path.relative_to(root)}:{number}: {line.strip()}"
        for path in sorted(files)
        if path.relative_to(root).parts[0] != "platforms"
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if DEVICE_CODE.search(line.replace(REFUSED_FLAG, ""))
    ]


def test_no_device_code_is_outside_platforms():
    assert (SOURCE / "platforms").is_dir()
    assert offences(SOURCE) == []


@pytest.mark.parametrize(
    "line",
    [
        "x = x.cuda()",
        "if x.is_cuda:",
        "import triton.language as tl",
        "WARP_SIZE = 32",
        "graph = CUDAGraph()",
        "class FastTritonNorm:",
        'torch.device("xpu")',
        'if arch == "sm_90":',
        "torch.accelerator.synchronize()",
    ],
)
def test_device_code_is_found_outside_platforms_only(tmp_path, line):
    for folder in ("layers", "platforms"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "new.py").write_text(f"chip = dumps(inputs)\n{line}\n")
    assert offences(tmp_path) == [f"layers/new.py:2: {line}"]
