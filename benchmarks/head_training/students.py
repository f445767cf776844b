"""One-layer EAGLE-3 and DFlash heads, in the form that trains fastest.

Both draft from every token of an answer at once. Place i stands for the target's hidden states at
position i and the token at i + 1, and `depth` d predicts the token at i + d + 2. There is too
little data to learn where to attend, so attention starts out looking at the right tokens.
"""

from collections.abc import Generator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WIDTH, EPS, THETA = 64, 1e-5, 10_000.0
FREQUENCIES = THETA ** -(torch.arange(0, WIDTH, 2) / WIDTH)

Drafts = Generator[Tensor, Tensor, None]
"""Yields the head's input at the places still chosen, and is sent those that go a token deeper."""


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """x: [..., positions, WIDTH]."""
    angles = positions[:, None] * FREQUENCIES
    (low, high), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def norm(x: Tensor, weight: Tensor | None = None) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def split_heads(x: Tensor) -> Tensor:
    """[rows, length, heads * WIDTH] to [rows, heads, length, WIDTH]."""
    return x.unflatten(-1, (-1, WIDTH)).transpose(1, 2)


def attend(query: Tensor, keys: Tensor, values: Tensor, own: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Place i sees the keys up to i, and its own entry in each of `own`."""
    length, query = keys.shape[2], query * WIDTH**-0.5
    scores = query @ keys.mT + torch.full((length, length), -torch.inf).triu(1)
    scores = torch.cat([scores, *((query * key).sum(-1, keepdim=True) for key, _ in own)], -1)
    shared, *each = scores.softmax(-1).split([length] + [1] * len(own), -1)
    seen = shared @ values + sum(share * value for share, (_, value) in zip(each, own, strict=True))
    return seen.transpose(1, 2).flatten(2)


def components(x: Tensor, count: int, power: float) -> Tensor:
    """[count, width]: the principal axes, whitened to `power`, giving outputs of unit size."""
    variances, axes = torch.linalg.eigh(x.T.cov())
    matrix = (axes[:, -count:] / variances[-count:] ** (power / 2)).T
    matrix -= (matrix @ x.mean(0))[:, None] * x.mean(0) / x.mean(0).square().sum()
    return matrix / (x @ matrix.T).std()


def noise(outputs: int, inputs: int, size: float = 1) -> Tensor:
    return torch.randn(outputs, inputs) * size / inputs**0.5


class Student:
    """`taps`, `tokens` and `final` are samples of the data. Weights have the authors' names."""

    layer: str

    def __init__(self, target: Any, taps: Tensor, final: Tensor) -> None:
        self.config, self.embedding = target.config, target.get_input_embeddings().weight.detach()
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        self.scale = taps.square().mean(0).rsqrt()  # it is folded into fc at the end
        self.size = final.square().mean(0).sqrt()  # and this into the last norm
        self.weights = {
            "fc.weight": components(taps * self.scale, hidden, 0.5),
            "norm.weight": torch.ones(hidden),
            "mlp.gate_proj.weight": noise(inner, hidden),
            "mlp.up_proj.weight": noise(inner, hidden),
            "mlp.down_proj.weight": noise(hidden, inner, 0.5),
        }

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def finish(self, stream: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream after the layer, and what the vocabulary's head is given."""
        stream = stream + self.linear("self_attn.o_proj", seen)
        x = norm(stream)
        inner = F.silu(self.linear("mlp.gate_proj", x)) * self.linear("mlp.up_proj", x)
        stream = stream + self.linear("mlp.down_proj", inner)
        return stream, norm(stream, self.weights["norm.weight"] * self.size)

    def drafts(self, taps: Tensor, tokens: Tensor, chosen: Tensor) -> Drafts:
        raise NotImplementedError

    def tensors(self, *plain_norms: str) -> dict[str, Tensor]:
        ones = torch.ones(self.config.hidden_size)
        inside = ("input_layernorm", "post_attention_layernorm")
        named = {f"{name}.weight": ones for name in plain_norms}
        named |= {f"{self.layer}.{name}.weight": ones for name in inside}
        for name, weight in self.weights.items():
            named[f"{self.layer}.{name}" if name.startswith(("mlp", "self")) else name] = weight
        named["fc.weight"] = named["fc.weight"] * self.scale
        named["norm.weight"] = named["norm.weight"] * self.size
        return {name: tensor.detach().contiguous().clone() for name, tensor in named.items()}

    def shape(self, heads: int) -> dict[str, Any]:
        kept = ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
        return {name: getattr(self.config, name) for name in kept} | {
            "num_hidden_layers": 1,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": WIDTH,
            "hidden_act": "silu",
            "rms_norm_eps": EPS,
            "rope_theta": THETA,
            "tie_word_embeddings": False,
        }


class Eagle3(Student):
    layer = "midlayer"
    OWN = 6  # the heads that start by reading their own token, which has no other way in
    VOCABULARY = 16384

    def __init__(self, target: Any, taps: Tensor, tokens: Tensor, final: Tensor) -> None:
        super().__init__(target, taps, final)
        hidden, own = self.config.hidden_size, self.OWN * WIDTH
        embedded = norm(self.embedding[tokens])
        whiten = components(embedded, own, 0.7)
        query, key, value = (noise(hidden, 2 * hidden, 0.3) for _ in range(3))
        query[:, :hidden] = key[:, :hidden] = value[:own] = 0
        query[:own, :hidden] = noise(own, own) @ whiten
        query[:own, hidden:] *= 3
        key[:own], value[:own, :hidden] = query[:own], whiten
        self.weights |= {
            "self_attn.q_proj.weight": query,
            "self_attn.k_proj.weight": key,
            "self_attn.v_proj.weight": value,
            "self_attn.o_proj.weight": noise(hidden, hidden, 1.5),
        }

    def drafts(self, taps: Tensor, tokens: Tensor, chosen: Tensor) -> Drafts:
        places, own = torch.arange(tokens.shape[1]), []
        stream = self.linear("fc", taps * self.scale).flatten(0, 1)
        given = torch.ones_like(chosen)  # the places that `stream` holds

        def project(name: str, x: Tensor) -> Tensor:
            part = self.linear(f"self_attn.{name}_proj", x)
            return split_heads(
                part.new_zeros(*given.shape, part.shape[1]).index_put((given,), part)
            )

        for depth in range(len(places)):
            embedded = self.embedding[tokens.roll(-depth - 1, 1)[given]]
            x = torch.cat([norm(embedded), norm(stream)], -1)
            own.append((rotate(project("k", x), places + depth), project("v", x)))
            seen = attend(rotate(project("q", x), places + depth), *own[0], own[1:])
            stream, output = self.finish(stream[chosen[given]], seen[chosen])
            given = yield output
            stream, chosen = stream[given[chosen]], given

    def checkpoint(self, layers: tuple[int, ...], ranked: Tensor) -> tuple[dict, dict[str, Tensor]]:
        """SafeAILab's and SpecForge's layout. `ranked` has the likeliest tokens first."""
        ids = ranked[: self.VOCABULARY].sort().values
        tensors = self.tensors("midlayer.hidden_norm") | {
            "lm_head.weight": self.embedding[ids],
            "d2t": ids - torch.arange(len(ids)),
            "t2d": torch.isin(torch.arange(len(ranked)), ids),
        }
        return self.shape(self.config.hidden_size // WIDTH) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "draft_vocab_size": len(ids),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": list(layers)},
        }, tensors


class DFlash(Student):
    """In a single layer every query is the mask's, so the queries are only a bias."""

    layer = "layers.0"
    BLOCK, MASK = 5, 16  # SmolLM2's <empty_output>, which no answer holds
    ANCHOR, CONTEXT, OFFSETS = 5, 5, (1, 2)  # heads that read each; offsets tell the masks apart

    def __init__(self, target: Any, taps: Tensor, tokens: Tensor, final: Tensor) -> None:
        super().__init__(target, taps, final)
        hidden, self.heads = self.config.hidden_size, self.ANCHOR + self.CONTEXT + len(self.OFFSETS)
        embedded, mask = norm(self.embedding[tokens]), norm(self.embedding[self.MASK])
        # Two linear probes, which give 1 for a real token and for the mask, and 0 for the context.
        moments = embedded.T @ embedded / len(embedded) + mask.outer(mask) + torch.eye(hidden) / 50
        probes = torch.linalg.solve(moments, torch.stack([embedded.mean(0), mask], 1))
        basis = torch.linalg.qr(probes)[0]
        self.weights["fc.weight"] -= basis @ (basis.T @ self.weights["fc.weight"])

        key = noise(self.heads * WIDTH, hidden, 0.1).view(self.heads, WIDTH, hidden)
        key_bias, query = torch.zeros(2, self.heads, WIDTH)
        anchor, context = slice(self.ANCHOR), slice(self.ANCHOR, self.ANCHOR + self.CONTEXT)
        key[anchor, 28:32], key_bias[anchor, 28:32] = 2 * probes[:, 0], -1  # the slowest pairs
        key[context, 28:32], key_bias[context, 28:32] = -2 * probes.sum(1), 1
        query[: context.stop, 28:32] = 1
        key_bias[context, 2:14], key_bias[context.stop :, :8] = 1, 1
        for head, offset in enumerate((1,) * self.CONTEXT + self.OFFSETS, context.start):
            fast = key_bias[head] * (torch.arange(WIDTH) < 28)
            query[head] += rotate(fast[None], torch.tensor([-offset]))[0]
        value = noise(self.heads * WIDTH, hidden)
        value[: self.ANCHOR * WIDTH] = components(embedded, self.ANCHOR * WIDTH, 0.7)
        self.weights |= {
            "self_attn.q_proj.bias": query.flatten(),
            "self_attn.k_proj.weight": key.flatten(0, 1),
            "self_attn.k_proj.bias": key_bias.flatten(),
            "self_attn.v_proj.weight": value,
            "self_attn.v_proj.bias": torch.zeros(len(value)),
            "self_attn.o_proj.weight": noise(hidden, len(value)),
            "self_attn.o_proj.bias": final.mean(0) / self.size,
            "self_attn.q_norm.weight": torch.full((WIDTH,), 2.0),
            "self_attn.k_norm.weight": torch.full((WIDTH,), 2.0),
        }

    def drafts(self, taps: Tensor, tokens: Tensor, chosen: Tensor) -> Drafts:
        places, weights = torch.arange(tokens.shape[1]), self.weights
        mask = self.embedding[self.MASK]

        def entry(x: Tensor, *offsets: int) -> list[tuple[Tensor, Tensor]]:
            key, value = (split_heads(self.linear(f"self_attn.{n}_proj", norm(x))) for n in "kv")
            key = norm(key, weights["self_attn.k_norm.weight"])
            return [(rotate(key, places + offset), value) for offset in offsets]

        (context,) = entry(self.linear("fc", taps * self.scale), 0)
        block = entry(self.embedding[tokens.roll(-1, 1)], 1)
        block += entry(mask[None, None], *range(2, self.BLOCK + 1))
        query = split_heads(weights["self_attn.q_proj.bias"][None, None])
        query = norm(query, weights["self_attn.q_norm.weight"])
        for depth in range(self.BLOCK - 1):
            asking = rotate(query, places + depth + 2).expand(len(tokens), -1, -1, -1)
            chosen = yield self.finish(mask, attend(asking, *context, block)[chosen])[1]

    def checkpoint(self, layers: tuple[int, ...], ranked: Tensor) -> tuple[dict, dict[str, Tensor]]:
        """z-lab's layout, which names a layer by its output and uses the target's head."""
        tensors = self.tensors("hidden_norm")
        keys = tensors["layers.0.self_attn.k_proj.weight"]
        tensors["layers.0.self_attn.q_proj.weight"] = torch.zeros_like(keys)
        return self.shape(self.heads) | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "attention_bias": True,
            "block_size": self.BLOCK,
            "num_target_layers": self.config.num_hidden_layers,
            "dflash_config": {
                "mask_token_id": self.MASK,
                "target_layer_ids": [layer - 1 for layer in layers],
            },
        }, tensors
