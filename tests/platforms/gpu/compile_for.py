"""Compiles every kernel for a GPU that need not be present, and prints their shared memory.

To reach a new kernel, add a module to `calls/` with a function `call(ops, target)` that launches it
on CPU tensors. Each variant costs about half a second a target, so choose the few that differ.

Usage: python -m tests.platforms.gpu.compile_for TARGET
"""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from headrace.diagnostics import lora, recurrent
from headrace.diagnostics.subject import Subject
from headrace.ops.batch import AttentionSpec
from headrace.ops.contracts import Ops
from headrace.ops.experts import ExpertWeights, Gating, Router, Routing
from headrace.ops.latent import Folding
from headrace.ops.matmul import LinearWeight
from headrace.ops.rope import HeadNorms
from headrace.platforms.gpu.attention import tiling
from headrace.platforms.gpu.ops import TritonOps
from headrace.protocol.cache import PagedKV
from tests.ops.cases import filled_cache, row_tensors, sampling_table, slot_table
from tests.platforms.gpu.targets import TARGETS


def compile_instead_of_launching(target, shared_memory):
    compiled = []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    tiling.device_size = lambda device: tiling.DeviceSize(100, shared_memory)
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        compiled.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    JITFunction.run = compile_only
    return compiled


def call_attention(ops, spec, dtype, sinks=None, held=None, rows=8):
    table, slots, pages = slot_table([(0, 20), (7, 1)], slots=rows)
    batch = Ops.gather_batch(table, *row_tensors(slots, [20, 1]))
    cache = filled_cache(table, pages, spec.cache, dtype)
    cache = cache._make(half.to(held or dtype) for half in cache)
    batch.plans = {spec: ops.plan_attention(batch, spec)}
    query = torch.zeros(21, spec.heads, spec.cache.head_dim, dtype=dtype)
    ops.attend(query, cache, batch, spec, sinks)
    return table, batch, cache


def call_experts(ops, x):
    """One token, and the largest tile."""
    stack = x.new_zeros(8, 512, x.shape[1])
    rule = Routing(2, sigmoid=True, groups=4, top_groups=2)
    routes = ops.route(x, Router(rule, x[:8], correction=torch.zeros(8)))
    weights = ExpertWeights(stack, stack.view(8, -1, 512)[..., :256], gating=Gating(limit=7.0))
    for tokens in (1, len(x)):
        ops.run_experts(x[:tokens], routes._make(part[:tokens] for part in routes), weights)


def call_recurrent(ops):
    """The delta rule's kernels are Mamba-2's and more."""
    on, mixed, decoding = Subject(ops, "cpu", torch.bfloat16), [recurrent.MIXED], [recurrent.DECODE]
    case = recurrent.Case(on, on.dtype, recurrent.MIXED)
    (x,), taps = case.columns(256), case.weight(4, 256, seed=0)
    ops.causal_conv(x, taps, None, True, on.cast(case.state(3, 256)), case.batch)
    ops.gated_rms_norm(x, x, taps[0], 1e-6, 128, False)
    recurrent.selective_scan(on, on.dtype, decoding, size=16)
    recurrent.gated_delta_rule(on, on.dtype, mixed, shape=(2, 128, 128))


def call_lora(ops, x):
    weights = lora.random_lora(Subject(ops, "cpu", x.dtype), x.dtype, 1024, [512, 512], [[64, 8]])
    ops.add_lora(x, x, ops.plan_lora(torch.zeros(len(x), dtype=torch.int32), 1), weights)


def call_every_op(ops):
    spec = AttentionSpec(32, 0.1, PagedKV(8, 128))
    table, batch, cache = call_attention(ops, spec, torch.bfloat16, rows=512)
    rows = batch.slots, batch.query_starts
    ops.gather_batch(table, *rows, batch.shape)
    x = torch.zeros(2048, 1024, dtype=torch.bfloat16)
    ops.rms_norm(x, x[0], 1e-6)
    ops.add_rms_norm(x, x, x[0], 1e-6)
    ops.silu_and_mul(x)
    for tokens in (1, 2, 2048):
        ops.gated_linear(x[:tokens], LinearWeight(x[:256]))
    call_experts(ops, x)
    call_lora(ops, x)
    qkv, norms = x.new_zeros(21, 48, 128), HeadNorms(x[0, :128], x[0, :128], 1e-6)
    ops.rope_and_store(qkv, torch.zeros(32, 128), norms, batch, cache)
    folding = Folding(x.new_zeros(16, 64, 512), x[0, :512], 1e-6, True)
    ops.fold_and_store(qkv[:, :16], x[:21, :576], torch.zeros(32, 64), folding, batch, cache)
    ops.store_kv(qkv[:, :8], qkv[:, 8:16], batch, cache)
    sampled = ops.sample(x.new_zeros(2, 151_936), sampling_table([{}] * 4), rows[0], table.lengths)
    masks = torch.zeros(3, 151_936 // 8, dtype=torch.uint8)
    ops.constrain(x.new_zeros(2, 151_936), masks, rows[0])
    ops.add_layer_norm(x, x, x[0], x[0], 1e-6, True)
    joined = ops.rotate_heads(x.new_zeros(21, 3, 12, 64), torch.zeros(32, 64), batch.positions)
    ops.attend_both_ways(joined, batch.query_starts, 0.1, 64, batch.context_lens)
    ops.advance(table, *rows, sampled)


if __name__ == "__main__":
    kernels = compile_instead_of_launching(*TARGETS[sys.argv[1]])
    if sys.argv[1] == "sm_90":
        from headrace.platforms.hopper.ops import HopperOps

        call_every_op(HopperOps())
        latent = AttentionSpec(16, 0.1, PagedKV(1, 576, value_head_dim=512, latent=True))
        call_attention(HopperOps(), latent, torch.bfloat16)
        spec, fp8 = AttentionSpec(32, 0.1, PagedKV(8, 128)), torch.float8_e4m3fn
        _, batch, cache = call_attention(HopperOps(), spec, torch.bfloat16, held=fp8)
        qkv = torch.zeros(21, 48, 128, dtype=torch.bfloat16)
        HopperOps.rope_and_store(qkv, torch.zeros(32, 128), None, batch, cache)
    else:
        call_every_op(TritonOps())
    ops = HopperOps() if sys.argv[1] == "sm_90" else TritonOps()
    call_recurrent(ops)
    for path in sorted(Path(__file__).with_name("calls").glob("*.py")):
        importlib.import_module(f"tests.platforms.gpu.calls.{path.stem}").call(ops, sys.argv[1])
    # The other two tilings, each with the heads that need the most shared memory under it.
    wide = AttentionSpec(8, 0.1, PagedKV(4, 256, window=4096), softcap=50.0)
    call_attention(TritonOps(), wide, torch.float16, sinks=torch.zeros(8))
    call_attention(TritonOps(), AttentionSpec(8, 0.1, PagedKV(4, 512)), torch.bfloat16)
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
