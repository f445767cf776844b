"""The CPU's two sets of ops, and the choice between them."""

import logging
from typing import Any

import torch
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.ops.contracts import Ops
from headrace.ops.experts import ExpertWeights, Routes
from headrace.ops.matmul import LinearWeight
from headrace.platforms.cpu import attention, experts, matmul, sampling
from headrace.platforms.cpu.native import attention as native_attention
from headrace.platforms.cpu.native import experts as native_experts
from headrace.platforms.cpu.native import lora, norm, penalties, quantized, rope, slots
from headrace.platforms.cpu.native import matmul as native_matmul
from headrace.platforms.cpu.native.build import BuildError
from headrace.platforms.cpu.native.library import kernels

logger = logging.getLogger(__name__)


class TorchOps(Ops):
    """PyTorch and oneDNN, for a machine with no C compiler."""

    pack_linear = staticmethod(matmul.pack_linear)
    linear = staticmethod(matmul.linear)
    gated_linear = staticmethod(matmul.gated_linear)
    pack_experts: Any = classmethod(experts.pack_experts)
    run_experts: Any = classmethod(experts.run_experts)
    project_experts: Any = classmethod(experts.project_experts)
    plan_attention = staticmethod(attention.plan_attention)
    attend = staticmethod(attention.attend)
    constrain = staticmethod(sampling.constrain)
    penalize = staticmethod(sampling.penalize)
    sample = staticmethod(sampling.sample)


class NativeOps(TorchOps):
    """The C kernels.

    oneDNN keeps the plain linear layers of a type for which it has faster instructions, such as
    AMX's. It sums in an order that follows the number of rows, so `invariant` keeps all in C.
    """

    rms_norm = staticmethod(norm.rms_norm)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    silu_and_mul = staticmethod(native_matmul.silu_and_mul)
    plan_lora = staticmethod(lora.plan_lora)
    add_lora = staticmethod(lora.add_lora)
    pack_quantized = staticmethod(quantized.pack_quantized)
    quantized_linear = staticmethod(quantized.quantized_linear)
    pack_quantized_experts = staticmethod(quantized.pack_quantized_experts)
    run_quantized_experts = staticmethod(quantized.run_quantized_experts)
    project_quantized_experts = staticmethod(quantized.project_quantized_experts)
    route = staticmethod(native_experts.route)
    rope_and_store = staticmethod(rope.rope_and_store)
    store_kv = staticmethod(rope.store_kv)
    plan_attention = staticmethod(native_attention.plan_attention)
    attend = staticmethod(native_attention.attend)
    gather_batch = staticmethod(slots.gather_batch)
    advance = staticmethod(slots.advance)
    penalize = staticmethod(penalties.penalize)

    def __init__(self, invariant: bool = False) -> None:
        self._invariant = invariant

    def _uses_onednn(self, dtype: torch.dtype) -> bool:
        return not self._invariant and matmul.outruns_kernels(dtype)

    def pack_linear(self, matrix: Tensor, bias: Tensor | None) -> LinearWeight:
        if self._uses_onednn(matrix.dtype):
            return matmul.pack_linear(matrix, bias)
        return native_matmul.pack_linear(matrix, bias)

    @staticmethod
    def linear(x: Tensor, weight: LinearWeight) -> Tensor:
        if weight.matrix.is_mkldnn:
            return matmul.linear(x, weight)
        return native_matmul.linear(x, weight)

    @staticmethod
    def gated_linear(x: Tensor, weight: LinearWeight) -> Tensor:
        if weight.matrix.is_mkldnn:
            return matmul.gated_linear(x, weight)
        return native_matmul.gated_linear(x, weight)

    def pack_experts(self, weights: ExpertWeights) -> Any:
        if self._uses_onednn(weights.down.dtype):
            return TorchOps.pack_experts(weights)
        return native_experts.pack_experts(weights)

    @staticmethod
    def run_experts(
        x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None
    ) -> Tensor:
        if isinstance(weights, native_experts.Joined):
            return native_experts.run_experts(x, routes, weights, shared)
        return TorchOps.run_experts(x, routes, weights, shared)

    @staticmethod
    def project_experts(x: Tensor, chosen: Tensor, weights: Any, down: bool) -> Tensor:
        if isinstance(weights, native_experts.Joined):
            layers: Any = weights.weights
            weights = experts.PackedExperts(layers, weights.gating)
        return experts.project_experts(NativeOps, x, chosen, weights, down)


def select_ops(config: EngineConfig) -> Ops:
    if config.kernels == "reference":
        return Ops()
    if config.kernels == "portable":
        return TorchOps()
    try:
        # Built now, while falling back is still possible. Not every compiler knows float16.
        kernels(slots.ANY_DTYPE)
        if config.dtype in ("float16", "half"):
            kernels(torch.float16)
    except BuildError as error:
        logger.warning("Running on PyTorch's kernels, which are slower than ours: %s", error)
        return TorchOps()
    ops = NativeOps(invariant=config.deterministic)
    if config.kv_cache_dtype != "auto":  # the C kernels read a cache of the model's own type
        for name in ("rope_and_store", "store_kv", "plan_attention", "attend"):
            setattr(ops, name, getattr(TorchOps, name))
    return ops
