"""Calls that reach every quantized kernel, for `compile_for`."""

import torch

from headrace.diagnostics.quantized import LAYOUTS
from headrace.ops.experts import Routes
from headrace.ops.quantized import QuantizedExperts, QuantizedWeight
from headrace.platforms.gpu.quantized import tiling

EVERYWHERE = [("fp8 blocks", 1), ("awq", 128), ("int8", 128), ("nvfp4", 1000)]
HOPPER = [("awq", 1), ("fp8 blocks", 128)]


def call(ops, target):
    capability = divmod(int(target[3:]), 10) if target.startswith("sm_") else (0, 0)
    tiling.reaches = lambda device, wanted: capability >= wanted
    x = torch.zeros(1000, 512, dtype=torch.bfloat16)
    for name, tokens in EVERYWHERE + HOPPER * (target == "sm_90"):
        weight = ops.pack_quantized(QuantizedWeight([LAYOUTS[name]((64, 512))]), x.dtype)
        ops.quantized_linear(x[:tokens], weight, True)
    if target == "sm_90":
        from headrace.platforms.hopper import ops as hopper

        if hopper.GLUON_VERIFIED:  # the op takes this path only for tensors on a GPU
            (matrix,) = ops.pack_quantized(QuantizedWeight([LAYOUTS["fp8"]((256, 512))]), x.dtype)
            hopper.fused.gated_fp8(x, matrix, True)
        stack = LAYOUTS["mxfp4"]((2, 512, 512))
        experts = ops.pack_quantized_experts(QuantizedExperts(stack, stack, stack), x.dtype)
        ops.run_quantized_experts(x[:2], Routes(torch.zeros(2, 1).int(), x[:2, :1]), experts)
