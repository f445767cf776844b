"""Every op that a model or a step may call."""

from collections.abc import Callable
from typing import Any, TypeVar

from headrace.ops import (
    attention,
    encoder,
    experts,
    latent,
    lora,
    matmul,
    norm,
    quantized,
    recurrent,
    rope,
    sampling,
    slots,
)

Op = TypeVar("Op", bound=Callable[..., Any])

GROUPS = (
    ("pack_linear", "linear", "gated_linear"),
    ("pack_experts", "run_experts"),
    ("pack_quantized", "quantized_linear"),
    ("pack_quantized_experts", "run_quantized_experts"),
    ("plan_attention", "attend"),
    ("plan_lora", "add_lora"),
)


def traceable(op: Op) -> Op:
    """Mark a norm, linear or activation as plain PyTorch, which a compiler may trace and fuse."""
    vars(op)["traceable"] = True
    return op


class Ops:
    """The references, whose docstrings are the contracts. A platform replaces what it can.

    Ops in one of GROUPS share a private layout, so they are replaced together. No op waits for
    the device or branches on a tensor's values, unless its platform records no graphs.
    """

    rms_norm = staticmethod(traceable(norm.rms_norm))
    add_rms_norm = staticmethod(traceable(norm.add_rms_norm))

    pack_linear = staticmethod(matmul.pack_linear)
    linear = staticmethod(traceable(matmul.linear))
    gated_linear = staticmethod(traceable(matmul.gated_linear))

    silu_and_mul = staticmethod(traceable(matmul.silu_and_mul))

    route = staticmethod(experts.route)
    pack_experts = staticmethod(experts.pack_experts)
    run_experts = staticmethod(experts.run_experts)

    pack_quantized = staticmethod(quantized.pack_quantized)
    quantized_linear = staticmethod(quantized.quantized_linear)
    pack_quantized_experts = staticmethod(quantized.pack_quantized_experts)
    run_quantized_experts = staticmethod(quantized.run_quantized_experts)
    quantized_rows = staticmethod(quantized.quantized_rows)

    # Experts take adapters only if whoever replaces their `pack_` op replaces this one too.
    project_experts = staticmethod(experts.project_experts)
    project_quantized_experts = staticmethod(quantized.project_quantized_experts)
    plan_lora = staticmethod(lora.plan_lora)
    add_lora = staticmethod(lora.add_lora)

    rope_and_store = staticmethod(rope.rope_and_store)
    fold_and_store = staticmethod(latent.fold_and_store)

    store_kv = staticmethod(attention.store_kv)

    plan_attention = staticmethod(attention.plan_attention)
    attend = staticmethod(attention.attend)

    causal_conv = staticmethod(recurrent.causal_conv)
    selective_scan = staticmethod(recurrent.selective_scan)
    state_space_scan = staticmethod(recurrent.state_space_scan)
    gated_delta_rule = staticmethod(recurrent.gated_delta_rule)
    gated_rms_norm = staticmethod(traceable(recurrent.gated_rms_norm))
    add_layer_norm = staticmethod(encoder.add_layer_norm)
    rotate_heads = staticmethod(encoder.rotate_heads)
    attend_both_ways = staticmethod(encoder.attend_both_ways)

    gather_batch = staticmethod(slots.gather_batch)
    advance = staticmethod(slots.advance)
    write_drafts = staticmethod(slots.write_drafts)
    accept_drafts = staticmethod(slots.accept_drafts)

    penalize = staticmethod(sampling.penalize)
    constrain = staticmethod(sampling.constrain)
    sample = staticmethod(sampling.sample)
    score = staticmethod(sampling.score)


OP_NAMES = tuple(name for name in vars(Ops) if not name.startswith("_"))
