"""The ops that have a Triton kernel. Matrix products go to the vendor's library through torch."""

from headrace.ops.contracts import Ops
from headrace.platforms.gpu import (
    activation,
    attention,
    encoder,
    lora,
    masks,
    norm,
    recurrent,
    rope,
    sampling,
    slots,
    store,
)
from headrace.platforms.gpu.experts import grouped, routing, run_experts
from headrace.platforms.gpu.latent import fold_and_store
from headrace.platforms.gpu.quantized import experts as quantized_experts
from headrace.platforms.gpu.quantized import linear as quantized


class TritonOps(Ops):
    rms_norm = staticmethod(norm.rms_norm)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    gated_linear = staticmethod(activation.gated_linear)
    silu_and_mul = staticmethod(activation.silu_and_mul)
    route = staticmethod(routing.route)
    run_experts = staticmethod(run_experts)
    pack_quantized = staticmethod(quantized.pack_quantized)
    quantized_linear = staticmethod(quantized.quantized_linear)
    pack_quantized_experts = staticmethod(quantized_experts.pack_quantized_experts)
    run_quantized_experts = staticmethod(quantized_experts.run_quantized_experts)
    project_experts = staticmethod(grouped.project_experts)
    project_quantized_experts = staticmethod(quantized_experts.project_quantized_experts)
    plan_lora = staticmethod(lora.plan_lora)
    add_lora = staticmethod(lora.add_lora)
    rope_and_store = staticmethod(rope.rope_and_store)
    fold_and_store = staticmethod(fold_and_store)
    store_kv = staticmethod(store.store_kv)
    plan_attention = staticmethod(attention.plan_attention)
    attend = staticmethod(attention.attend)
    causal_conv = staticmethod(recurrent.causal_conv)
    selective_scan = staticmethod(recurrent.selective_scan)
    state_space_scan = staticmethod(recurrent.state_space_scan)
    gated_delta_rule = staticmethod(recurrent.gated_delta_rule)
    gated_rms_norm = staticmethod(recurrent.gated_rms_norm)
    add_layer_norm = staticmethod(encoder.add_layer_norm)
    rotate_heads = staticmethod(encoder.rotate_heads)
    attend_both_ways = staticmethod(encoder.attend_both_ways)
    gather_batch = staticmethod(slots.gather_batch)
    advance = staticmethod(slots.advance)
    write_drafts = staticmethod(slots.write_drafts)
    accept_drafts = staticmethod(slots.accept_drafts)
    constrain = staticmethod(masks.constrain)
    sample = staticmethod(sampling.sample)
