"""What the rest of Headrace may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy.typing as npt
import torch
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.ops.contracts import Ops
from headrace.ops.mesh import Mesh

if TYPE_CHECKING:
    from headrace.platforms.invariance.guard import Guard


class Platform(ABC):
    """Kernels, memory and device properties. The defaults suit a device that runs synchronously."""

    description: str
    device: torch.device
    ops: Ops
    default_max_num_seqs: int
    default_max_num_batched_tokens: int
    page_size = 16
    """Tokens in one KV page. The block_size setting replaces it."""
    runs_ahead = False
    """Launches return before their work is done, so that planning can overlap it."""
    records_graphs = False
    records_steps = False
    """It has no graphs, and pads nothing, but can replay a step of a size that it has run."""
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    """The types that it can compute in."""
    caches_fp8 = False
    """Its ops can write and read a KV cache of float8_e4m3fn."""
    compiler: str | Callable[..., Any] = "inductor"
    """Its backend for `torch.compile`."""
    compiled_only = False
    """It cannot run a model eagerly, so `compile` is always on."""
    mesh = Mesh()
    """Its collectives, if it is one of several that split a model."""
    guard: "Guard | None" = None
    """Set by the engine under `deterministic`."""
    memory_remedy: str
    """What a user can do to give the engine more memory, as the end of a sentence."""

    def __init__(self, config: EngineConfig) -> None:  # noqa: B027
        """Raises StartupError if the device is missing."""

    @classmethod
    def detect(cls) -> bool:
        """Whether device=auto should take this platform, if a plugin added it."""
        return False

    @abstractmethod
    def preferred_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The type to compute in, for a checkpoint stored in `stored`."""

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that this engine may still take."""

    @abstractmethod
    def cache_memory(self, rehearse: Callable[[], None], one_request: int) -> int:
        """The bytes to give the KV cache.

        `rehearse` runs the most demanding step. A request of full length needs `one_request`.
        """

    def settle_memory(self) -> None:  # noqa: B027
        """Called once the engine has started, and whenever it has been idle for a moment."""

    def upload(self, array: npt.NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Send an array to the device without waiting. The caller must not change it afterwards."""
        source = torch.from_numpy(array)
        return source.to(self.device) if into is None else into.copy_(source)

    def pin(self, array: npt.NDArray[Any]) -> None:  # noqa: B027
        """Steps will upload leading parts of this array, which changes only once they are done."""

    def staging(self, size: int, dtype: torch.dtype) -> Tensor:
        """An empty vector on the host, from which copies do not wait. Any thread may ask."""
        return torch.empty(size, dtype=dtype)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start fetching tensors. The returned function waits, and gives them on the host."""
        return lambda: [tensor.cpu() for tensor in tensors]

    def host_memory(self, size: int) -> Tensor:
        """So many bytes, of the kind that the device copies to and from fastest."""
        return torch.empty(size, dtype=torch.uint8)

    def side_queue(self) -> Callable[[], AbstractContextManager[object]]:
        """Makes contexts whose work runs beside the steps', and is done when they are left."""
        return nullcontext

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work`, whose inputs and outputs stay at fixed addresses, for cheap replay."""
        return work

    def run_and_record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """Do `work`, and return its replay if it has one. See `records_steps`."""
        work()
        return None
