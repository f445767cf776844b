"""The generic platform and old GPUs. The devices here are mocks, with their tensors on the host."""

from types import SimpleNamespace

import pytest
import torch

from headrace import StartupError
from headrace.config.engine import EngineConfig
from headrace.models.loader import choose_dtype
from headrace.ops.contracts import Ops
from headrace.platforms import select_platform
from headrace.platforms.accelerator import DRIVER_MEMORY, GIB, GRAPH_MEMORY, AcceleratorPlatform
from tests.checkpoints import random_prompts, write_checkpoint
from tests.matching import Reference, assert_matches, run, start_engine

ALLOCATOR = {
    "empty_cache": lambda: None,
    "reset_peak_memory_stats": lambda: None,
    "memory_reserved": lambda: 2 * GIB,
    "max_memory_reserved": lambda: 3 * GIB,
}


def free_and_total():
    return 12 * GIB, 16 * GIB


def platform(**settings):
    return select_platform(EngineConfig(model="", **settings))


def patch(monkeypatch, target, **attributes):
    for name, value in attributes.items():
        monkeypatch.setattr(target, name, value, raising=False)


@pytest.fixture
def find(monkeypatch):
    """Has torch.accelerator find a device of some type, with a module of these functions."""

    def find(kind, **functions):
        found = {"current_accelerator": lambda check_available=False: torch.device(kind)}
        patch(monkeypatch, torch.accelerator, current_device_index=lambda: 0, **found)
        patch(monkeypatch, torch, get_device_module=lambda device: SimpleNamespace(**functions))

    return find


@pytest.mark.parametrize("through", ["its module", "torch.accelerator"])
def test_the_memory_plan_of_an_unknown_device(find, monkeypatch, through):
    if through == "its module":
        find("xpu", mem_get_info=free_and_total, is_bf16_supported=lambda: True, **ALLOCATOR)
    else:
        find("xpu", is_bf16_supported=lambda: True)
        patch(monkeypatch, torch.accelerator, get_memory_info=free_and_total, **ALLOCATOR)
    found, rehearsals = platform(gpu_memory_utilization=0.5), []
    assert type(found) is AcceleratorPlatform and found.device == torch.device("xpu", 0)
    assert type(found.ops) is Ops
    left = 8 * GIB - 2 * GIB - DRIVER_MEMORY - (2 * GIB + GRAPH_MEMORY)
    assert found.cache_memory(lambda: rehearsals.append(1), 0) == left
    assert rehearsals


class Blocks:
    """An allocator that serves a tensor from one of its free blocks, or else takes a new one."""

    def __init__(self):
        self.live, self.free, self.peak, self.others = 2 * GIB, [], 0, 0

    def tensor(self, size, **kind):
        if size > max(self.free, default=0):
            if size > self.mem_get_info()[0]:
                raise torch.OutOfMemoryError
            self.free = [*self.free, size]
        self.peak = max(self.peak, self.memory_reserved())

    def memory_reserved(self):
        return self.live + sum(self.free)

    def max_memory_reserved(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = 0

    def empty_cache(self):
        self.free = []

    def mem_get_info(self):
        return 16 * GIB - DRIVER_MEMORY - self.others - self.memory_reserved(), 16 * GIB

    def is_bf16_supported(self):
        return True


@pytest.fixture
def planned(find, monkeypatch):
    """A platform with 8 GiB, whose worst step takes 1 and whose cache has the rest."""
    find("xpu")
    blocks = Blocks()
    patch(monkeypatch, torch, get_device_module=lambda device: blocks)
    found = platform(gpu_memory_utilization=0.5, kernels="reference")
    patch(monkeypatch, torch, empty=blocks.tensor)
    blocks.live += found.cache_memory(lambda: blocks.tensor(GIB), 0)
    return found, blocks


def test_ever_larger_steps_take_no_more_memory(planned):
    found, blocks = planned
    found.settle_memory()
    for tenths in range(1, 11):
        blocks.tensor(GIB * tenths // 10)
        assert blocks.memory_reserved() == blocks.live + GIB <= 8 * GIB - DRIVER_MEMORY


def test_an_idle_device_returns_to_the_memory_that_it_began_with(planned):
    found, blocks = planned
    found.settle_memory()
    began = blocks.memory_reserved()
    blocks.free = few = [*blocks.free, 4 << 20]
    found.settle_memory()
    assert blocks.free is few
    blocks.tensor(GIB + 1)
    blocks.live += GIB // 4
    found.settle_memory()
    assert blocks.memory_reserved() == began


@pytest.mark.parametrize("left", [GIB // 2, 0])
@pytest.mark.parametrize("taker", ["live", "others"])
def test_settling_takes_only_what_the_allowance_and_the_device_have_left(planned, taker, left):
    found, blocks = planned
    limit = {"live": 8 * GIB, "others": 16 * GIB - blocks.live}[taker] - DRIVER_MEMORY
    setattr(blocks, taker, limit - left)
    found.settle_memory()
    assert sum(blocks.free) == left
    if left:  # and a step that went beyond that is undone
        blocks.free = [*blocks.free, GIB // 4]
        found.settle_memory()
        assert sum(blocks.free) == left


@pytest.mark.parametrize(("driven", "kernels"), [("xpu", "TritonOps"), ("cuda", "Ops")])
def test_triton_is_used_where_it_drives_the_device(find, monkeypatch, driven, kernels):
    runtime = pytest.importorskip("triton.runtime")
    driver = SimpleNamespace(get_active_torch_device=lambda: torch.device(driven))
    find("xpu", mem_get_info=free_and_total, is_bf16_supported=lambda: True)
    patch(monkeypatch, runtime, driver=SimpleNamespace(active=driver))
    assert type(platform().ops).__name__ == kernels
    assert type(platform(kernels="reference").ops) is Ops


def test_it_serves(find, monkeypatch, tmp_path):
    reference = Reference(write_checkpoint(tmp_path))
    find("xpu", mem_get_info=free_and_total, **ALLOCATOR)
    monkeypatch.setattr(AcceleratorPlatform, "_find_device", lambda self: torch.device("cpu"))
    engine = start_engine(tmp_path, device="xpu", dtype="float32")
    for answer in run(engine, random_prompts(70, 3), 4, logprobs=2):
        assert_matches(answer, reference)


def test_a_device_that_hides_its_memory_is_refused(find, monkeypatch):
    def refuse():
        raise RuntimeError("not implemented")

    find("xpu")
    patch(monkeypatch, torch.accelerator, get_memory_info=refuse)
    with pytest.raises(StartupError, match=r"does not report its memory.*plugin"):
        platform()


def test_apple_leaves_half_of_the_shared_memory(find, monkeypatch):
    find("mps", is_bf16_supported=lambda: True)
    sizes = {"recommended_max_memory": lambda: 16 * GIB, "driver_allocated_memory": lambda: 2 * GIB}
    patch(monkeypatch, torch.mps, empty_cache=lambda: None, **sizes)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=20 * GIB))
    assert platform(gpu_memory_utilization=0.5).cache_memory(lambda: None, 0) == 3 * GIB


@pytest.mark.parametrize("ampere", [False, True])
def test_gpus_before_ampere_compute_in_float16(find, monkeypatch, ampere):
    find("cuda", mem_get_info=free_and_total, get_device_name=lambda device: "Some GPU")
    patch(
        monkeypatch,
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: 0,
        is_bf16_supported=lambda including_emulation=True: ampere or including_emulation,
        get_device_capability=lambda: (8, 0) if ampere else (7, 5),
        Stream=lambda device: None,
        set_stream=lambda stream: None,
    )
    gpu, stored = platform(kernels="reference"), {"dtype": "bfloat16"}
    automatic = choose_dtype(EngineConfig(model=""), stored, gpu)
    assert automatic == (torch.bfloat16 if ampere else torch.float16)
    assert not gpu.caches_fp8
    if not ampere:
        with pytest.raises(StartupError, match=r"'bfloat16' is not supported on Some GPU.*float16"):
            choose_dtype(EngineConfig(model="", dtype="bfloat16"), stored, gpu)
