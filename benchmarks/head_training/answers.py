"""The target's greedy answers, with the hidden states that a head reads, from one pass."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor


@dataclass
class Answers:
    """Row r has `stop[r]` tokens, and its answer begins at `start[r]`."""

    tokens: Tensor  # [rows, length]
    start: Tensor
    stop: Tensor
    taps: Tensor  # [rows, length, taps * hidden] in bfloat16: what enters the tapped layers
    final: Tensor  # [rows, length, hidden] in bfloat16: what enters the target's head


class Stepper:
    """Attention for transformers, over a cache that never moves. All rows are at one position."""

    def __init__(self, config: Any, length: int) -> None:
        shape = config.num_hidden_layers, 2, 1, config.num_key_value_heads, length, config.head_dim
        self.cache, self.position = list(torch.zeros(shape)), 0

    def choose(self, rows: Tensor) -> None:
        for layer, pair in enumerate(self.cache):
            self.cache[layer] = pair[:, rows]

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        keys, values = self.cache[module.layer_idx][:, :, :, : self.position + 1]
        keys[:, :, -1:], values[:, :, -1:] = k, v
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
        seen = torch.nn.functional.scaled_dot_product_attention(grouped, keys, values)
        return seen.reshape(len(q), 1, -1, q.shape[-1]), None


@torch.no_grad()
def answer(
    target: Any, prompts: list[list[int]], length: int, layers: tuple[int, ...], end: int
) -> Answers:
    """Every row takes one token a step, its prompt's or else the likeliest, so none is padded."""
    rows, hidden = len(prompts), target.config.hidden_size
    stepper = Stepper(target.config, length)
    transformers.AttentionInterface.register("stepper", stepper)
    target.config._attn_implementation = "stepper"
    out = Answers(
        torch.tensor([prompt + [end] * (length - len(prompt)) for prompt in prompts]),
        torch.tensor([len(prompt) for prompt in prompts]),
        torch.full((rows,), length),
        torch.zeros(rows, length, len(layers) * hidden, dtype=torch.bfloat16),
        torch.zeros(rows, length, hidden, dtype=torch.bfloat16),
    )
    shared = int((out.tokens == out.tokens[0]).all(0).cumprod(0).sum())  # the system prompt
    live = torch.arange(rows)
    for position in range(length - 1):
        if position == shared:
            stepper.choose(torch.zeros(rows, dtype=torch.long))
        stepper.position = position
        states = target.model(
            out.tokens[live[:1] if position < shared else live, position, None],
            position_ids=torch.tensor([[position]]),
            output_hidden_states=True,
            use_cache=False,
        ).hidden_states
        out.taps[live, position] = torch.cat([states[at][:, 0] for at in layers], -1).bfloat16()
        out.final[live, position] = states[-1][:, 0].bfloat16()
        free = (out.start[live] <= position + 1) & (out.stop[live] == length)
        if free.any():
            chosen = target.lm_head(states[-1][free, 0]).argmax(-1)
            out.tokens[live[free], position + 1] = chosen
            out.stop[live[free][chosen == end]] = position + 2
        going = out.stop[live] == length
        if not going.any():
            break
        if going.float().mean() < 0.9:  # dropping rows copies the cache
            stepper.choose(going)
            live = live[going]
    return out
