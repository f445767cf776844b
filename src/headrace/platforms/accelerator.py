"""Whatever device `torch.accelerator` finds, with nothing assumed that PyTorch does not promise."""

import logging
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.ops.contracts import Ops
from headrace.platforms.base import Platform
from headrace.platforms.gpu.toolchain import check_toolchain

logger = logging.getLogger(__name__)

GIB = 1 << 30
DRIVER_MEMORY = GIB  # the most that we take the driver and its libraries to hold on our behalf
GRAPH_MEMORY = GIB // 4  # the graphs themselves; their activations are counted apart
SMALL_BLOCKS = GIB // 32  # which the allocator keeps apart, and every step would ask for again
LARGE_DEVICE = 60 * GIB


class AcceleratorPlatform(Platform):
    """Triton's kernels if Triton drives the device, and the references if not."""

    memory_remedy = "raise gpu_memory_utilization or stop other programs on the GPU"

    def __init__(self, config: EngineConfig) -> None:
        self.device = self._find_device()
        self._module: Any = torch.get_device_module(self.device)
        # Vendors' modules are older than torch.accelerator's memory calls, and more often whole.
        self._allocator = (
            self._module if hasattr(self._module, "mem_get_info") else torch.accelerator
        )
        named = hasattr(self._module, "get_device_name")
        self.description = self._module.get_device_name(self.device) if named else str(self.device)
        try:
            total = self._free_and_total()[1]
        except (AttributeError, RuntimeError) as error:
            raise StartupError(
                f"{self.description} does not report its memory ({error}). If it is neither full "
                "nor faulty, it needs a platform plugin. Or set device to cpu."
            ) from None
        self.default_max_num_seqs = 512 if total >= LARGE_DEVICE else 128
        self.default_max_num_batched_tokens = 8192 if total >= LARGE_DEVICE else 2048
        self._allowance = int(total * config.gpu_memory_utilization)
        if (most := config.memory_for_each_rank) and most < self._allowance:
            self._allowance, self.memory_remedy = most, "raise max_memory_bytes"
        self._working_memory = self._step_memory = self._settled = 0
        if not self._has_bfloat16():
            self.dtypes = (torch.float32, torch.float16)
        self.ops = Ops() if config.kernels == "reference" else self._kernels(config)

    def preferred_dtype(self, stored: torch.dtype) -> torch.dtype:
        wide = torch.bfloat16 in self.dtypes and stored != torch.float16
        return torch.bfloat16 if wide else torch.float16

    def free_memory(self) -> int:
        self._allocator.empty_cache()
        free, total = self._free_and_total()
        tensors = self._allocator.memory_reserved()
        held = tensors + min(total - free - tensors, DRIVER_MEMORY)
        return min(free, self._allowance - held) - self._working_memory

    def cache_memory(self, rehearse: Callable[[], None], one_request: int) -> int:
        allocator = self._allocator
        allocator.empty_cache()
        allocator.reset_peak_memory_stats()
        rehearse()
        allocator.empty_cache()
        self._step_memory = allocator.max_memory_reserved() - allocator.memory_reserved()
        # Graphs keep activations of their own. Without graphs, the same margin is for the
        # references, whose temporaries grow with the context.
        self._working_memory = 2 * self._step_memory + GRAPH_MEMORY
        return self.free_memory()

    def settle_memory(self) -> None:
        """Leave the allocator one free block, which every step's tensors are then cut from.

        It never joins blocks that it took one by one, nor frees any while the device has room. So a
        step with more logits than any before would add blocks of its own, beyond our allowance.
        """
        reserved = self._allocator.memory_reserved
        if not self._step_memory or (self._settled and reserved() <= self._settled + SMALL_BLOCKS):
            return
        room = self.free_memory() + self._working_memory  # which gives the free blocks back
        self._settled = self._settled or reserved() + min(self._step_memory, max(room, 0))
        if (size := min(self._settled - reserved(), room)) > 0:
            with suppress(torch.OutOfMemoryError):  # another program has just taken it
                torch.empty(size, dtype=torch.uint8, device=self.device)

    def _find_device(self) -> torch.device:
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None:
            raise StartupError(
                f"torch {torch.__version__} finds no accelerator. Set device to cpu."
            )
        return torch.device(found.type, torch.accelerator.current_device_index())

    def _free_and_total(self) -> tuple[int, int]:
        return (getattr(self._module, "mem_get_info", None) or torch.accelerator.get_memory_info)()

    def _has_bfloat16(self) -> bool:
        if hasattr(self._module, "is_bf16_supported"):
            return self._module.is_bf16_supported()
        try:
            square = torch.ones(2, 2, dtype=torch.bfloat16, device=self.device)
            return (square @ square).sum().item() == 8
        except (RuntimeError, TypeError):
            return False

    def _kernels(self, config: EngineConfig) -> Ops:
        if not _triton_drives(self.device):
            logger.warning("Triton has no backend for %s: running the slow references", self.device)
            return Ops()
        check_toolchain()
        from headrace.platforms.gpu.ops import TritonOps

        return TritonOps()


def _triton_drives(device: torch.device) -> bool:
    if find_spec("triton") is None:
        return False
    try:
        from triton.runtime import driver

        return driver.active.get_active_torch_device().type == device.type
    except Exception:  # each vendor's driver fails in its own way when its device is absent
        logger.debug("Triton found no driver", exc_info=True)
        return False
