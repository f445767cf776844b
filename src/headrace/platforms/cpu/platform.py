"""The CPU platform."""

import os
from collections.abc import Callable

import psutil
import torch

from headrace.config.engine import EngineConfig
from headrace.platforms.base import Platform
from headrace.platforms.cpu.cgroups import memory_limits
from headrace.platforms.cpu.cores import allowed_cores
from headrace.platforms.cpu.matmul import has_instructions
from headrace.platforms.cpu.native.recording import Recorder
from headrace.platforms.cpu.ops import NativeOps, select_ops

USUAL_CACHE_BYTES = 4 << 30


class CpuPlatform(Platform):
    caches_fp8 = True
    default_max_num_seqs = 64
    default_max_num_batched_tokens = 1024
    memory_remedy = "free some memory"

    def __init__(self, config: EngineConfig) -> None:
        on_ray = config.distributed_executor_backend == "ray"
        self._replicas = 1 if on_ray else config.data_parallel_size  # which share this machine
        self._allowance = config.memory_for_each_rank
        if self._allowance:
            self.memory_remedy = "raise max_memory_bytes"
        if "OMP_NUM_THREADS" not in os.environ:
            share = max(1, allowed_cores() // self._replicas)
            torch.set_num_threads(min(torch.get_num_threads(), share))
        self.description = f"CPU, {torch.get_num_threads()} threads"
        self.device = torch.device("cpu")
        self.ops = select_ops(config)
        self.records_steps, self._recorder = isinstance(self.ops, NativeOps), Recorder()

    def run_and_record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        return self._recorder.run(work)

    def preferred_dtype(self, stored: torch.dtype) -> torch.dtype:
        # Our kernels widen bfloat16 as they read it. PyTorch's emulate it, far slower than float32.
        fast = isinstance(self.ops, NativeOps) or has_instructions(torch.bfloat16)
        return torch.bfloat16 if stored == torch.bfloat16 and fast else torch.float32

    def free_memory(self) -> int:
        available = psutil.virtual_memory().available
        if limits := memory_limits():
            memory = psutil.Process().memory_info()
            available = min(available, min(limits) - (memory.rss - memory.shared))
        available //= self.mesh.tenants * self._replicas
        if self._allowance:
            available = min(available, self._allowance - psutil.Process().memory_info().rss)
        return max(0, available)

    def cache_memory(self, rehearse: Callable[[], None], one_request: int) -> int:
        # The machine is shared, so half of what is free stays free, for activations too.
        return min(self.free_memory() // 2, max(USUAL_CACHE_BYTES, one_request))
