"""Spreads the tokens of vLLM's dummy DeepSeek over its experts, as Headrace's are.

vLLM takes that family's softmax in bfloat16, where dummy weights give every expert the same score.
All tokens then go to the same few, and a step reads a fraction of the weights.
"""

from typing import Any

import torch
import torch.nn.functional as F

GAIN, TOKENS = 2.0**17, 256  # the gain brings the logits to about 1


class Routers:
    """Mixed into vLLM's worker."""

    @torch.inference_mode()
    def spread_routers(self: Any) -> list[int]:
        """Returns how many of the last layer's experts TOKENS tokens hit, before and after."""
        model = self.get_model().model
        before = _experts_hit(model, self.model_config.hf_config)
        for name, weight in model.named_parameters():
            if name.endswith("gate.weight"):
                weight.mul_(GAIN)
        return [before, _experts_hit(model, self.model_config.hf_config)]


def _experts_hit(model: Any, config: Any) -> int:
    """Dummy layers add next to nothing, so a router sees a token's normed embedding."""
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

    layer, embedded = model.layers[-1], model.embed_tokens.weight[1000 : 1000 + TOKENS]
    norm = layer.post_attention_layernorm.weight
    x = F.rms_norm(embedded, norm.shape, norm, config.rms_norm_eps)
    rule = config.num_experts_per_tok, False, config.n_group, config.topk_group
    with torch.compiler.set_stance("force_eager"):
        _, experts = grouped_topk(x, F.linear(x, layer.mlp.gate.weight), *rule)
    return len(experts.unique())
