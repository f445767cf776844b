"""The GPUs behind `torch.cuda`, which add graphs and unblocked transfers to an accelerator."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from mmap import PAGESIZE
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.ops.contracts import Ops
from headrace.platforms.accelerator import AcceleratorPlatform
from headrace.platforms.gpu.toolchain import check_toolchain

logger = logging.getLogger(__name__)


class GpuPlatform(AcceleratorPlatform):
    runs_ahead = True

    def __init__(self, config: EngineConfig) -> None:
        if not torch.cuda.is_available():
            raise StartupError(
                f"torch {torch.__version__} finds no GPU. Install a GPU build of torch and a "
                "driver for it, or set device to cpu."
            )
        super().__init__(config)
        self.records_graphs = config.kernels != "reference"  # the references read from the device
        self.caches_fp8 = torch.cuda.get_device_capability() >= (8, 9)
        self._graph_pool: Any = None
        self._pinned: set[int] = set()  # addresses
        torch.backends.cudnn.allow_tf32 = False  # or an encoder's float32 convolutions keep 10 bits
        # Graphs cannot be recorded on the default stream, and cuBLAS keeps a workspace a stream.
        torch.cuda.set_stream(torch.cuda.Stream(self.device))

    def _find_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def _has_bfloat16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)  # Ampere and later

    def _kernels(self, config: EngineConfig) -> Ops:
        check_toolchain()
        hopper = torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
        if config.kernels == "auto" and hopper and find_spec("headrace.platforms.hopper"):
            from headrace.platforms.hopper.invariant import HopperInvariantOps
            from headrace.platforms.hopper.ops import PAGE_SIZE, HopperOps

            self.page_size = PAGE_SIZE
            return HopperInvariantOps() if config.deterministic else HopperOps()
        from headrace.platforms.gpu.invariant import InvariantOps
        from headrace.platforms.gpu.ops import TritonOps

        return InvariantOps() if config.deterministic else TritonOps()

    def upload(self, array: npt.NDArray[Any], into: Tensor | None = None) -> Tensor:
        pinned = torch.from_numpy(array)
        if pinned.data_ptr() not in self._pinned:
            # torch reuses a pinned buffer only once the copy from it has run.
            pinned = torch.empty_like(pinned, pin_memory=True)
            pinned.numpy()[...] = array
        if into is None:
            return pinned.to(self.device, non_blocking=True)
        return into.copy_(pinned, non_blocking=True)

    def pin(self, array: npt.NDArray[Any]) -> None:
        address = array.ctypes.data
        if error := int(torch.cuda.cudart().cudaHostRegister(address, array.nbytes, 0)):
            logger.info("Shared memory could not be pinned (error %d), so it is copied", error)
            with suppress(RuntimeError):  # the next launch reports that error, and so clears it
                torch.ones(1, device=self.device)
            return
        self._pinned.add(address)
        weakref.finalize(self, _unpin, array, address).atexit = False

    def staging(self, size: int, dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.device):  # a new thread would open the first GPU
            return torch.empty(size, dtype=dtype, pin_memory=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        done = torch.cuda.Event()
        done.record()

        def wait() -> list[Tensor]:
            done.synchronize()
            return copies

        return wait

    def host_memory(self, size: int) -> Tensor:
        # torch's own pinned memory comes in powers of two. Ours shares no page with anything.
        spread, runtime = super().host_memory(size + 2 * PAGESIZE), torch.cuda.cudart()
        first = -spread.data_ptr() % PAGESIZE
        memory, address = spread[first : first + size], spread.data_ptr() + first
        if error := int(runtime.cudaHostRegister(address, (size // PAGESIZE + 1) * PAGESIZE, 0)):
            raise StartupError(f"{size} bytes of host memory could not be pinned (error {error}).")
        weakref.finalize(memory, _unpin, spread, address).atexit = False
        return memory

    def side_queue(self) -> Callable[[], AbstractContextManager[object]]:
        stream = torch.cuda.Stream(self.device, priority=-1)  # a request may be waiting for it

        @contextmanager
        def queue() -> Iterator[None]:
            with torch.cuda.stream(stream):
                yield
                stream.synchronize()

        return queue

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator for each graph.
        graph.capture_begin(self._graph_pool)
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay


def _unpin(memory: object, address: int) -> None:
    """`memory` is kept from being freed until now."""
    torch.cuda.cudart().cudaHostUnregister(address)
