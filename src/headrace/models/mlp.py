"""The native decoder's MLPs: one gated MLP, or a mixture of them."""

from dataclasses import replace
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor, nn

from headrace.config.engine import Positive
from headrace.layers.build import Build
from headrace.layers.experts import Experts, expert_places, read_experts
from headrace.layers.linear import GatedLinear, Linear, Projection, RowLinear
from headrace.ops.experts import Router, Routing
from headrace.protocol.lora import Adaptable

Count = Annotated[int, Meta(ge=0)]


class MixtureSpec(Struct, frozen=True, kw_only=True):
    """Fields that config.json has keep their names."""

    num_experts: Positive
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    norm_topk_prob: bool = False
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid comes with a correction
    routed_scaling_factor: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    n_group: Positive = 1
    topk_group: Positive = 1
    # Experts that every token uses: one of its own size with a gate, or some more like the rest.
    shared_expert_intermediate_size: Count = 0
    n_shared_experts: Count = 0
    first_k_dense_replace: Count = 0
    decoder_sparse_step: Positive = 1
    mlp_only_layers: tuple[int, ...] = ()

    def covers(self, layer: int) -> bool:
        dense = layer < self.first_k_dense_replace or layer in self.mlp_only_layers
        return not dense and (layer + 1) % self.decoder_sparse_step == 0

    @property
    def routing(self) -> Routing:
        return Routing(
            top_k=self.num_experts_per_tok,
            sigmoid=self.scoring_func == "sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
        )

    @property
    def shared_size(self) -> int:
        alike = self.n_shared_experts * self.moe_intermediate_size
        return self.shared_expert_intermediate_size or alike

    @property
    def total_size(self) -> int:
        """The inner width of one MLP with as many weights."""
        return self.num_experts * self.moe_intermediate_size + self.shared_size


class MLP(nn.Module):
    def __init__(self, build: Build, hidden: int, inner: int, bias: bool) -> None:
        super().__init__()
        parts = [Projection("gate_proj", inner), Projection("up_proj", inner)]
        self.gated = GatedLinear(build, hidden, parts, bias)
        self.down = RowLinear(build / "down_proj", inner, hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gated(x))


class Mixture(nn.Module):
    """`bias` is that of the shared experts."""

    def __init__(self, build: Build, hidden: int, spec: MixtureSpec, bias: bool) -> None:
        super().__init__()
        count, inner = spec.num_experts, spec.moe_intermediate_size
        self.ops, self.all_reduce = build.ops, build.shard.all_reduce
        correction = None
        if spec.routing.sigmoid:  # its differences are finer than 16 bits can hold
            correction = build.read("gate.e_score_correction_bias", count, dtype=torch.float32)
        matrix = build.read("gate.weight", count, hidden)
        self.router = Router(spec.routing, matrix, correction=correction)
        weights = read_experts(build / "experts", count, hidden, inner)
        self.experts = Experts(build.ops, weights, expert_places(build.shard, count, build.device))
        if build.lora:
            stack = Adaptable(f"{build.prefix}experts", inner, hidden, count)
            share = build.shard.of_experts(count, inner)
            self.experts.lora = build.lora.expert_sites(stack, self.experts.quantized, *share)

        self.shared = self.shared_gate = None
        # The ranks' parts of the shared experts are summed along with those of the routed ones.
        apart = replace(build, shard=replace(build.shard, all_reduce=lambda x: x))
        if spec.shared_expert_intermediate_size:
            self.shared = MLP(apart / "shared_expert", hidden, spec.shared_size, bias)
            self.shared_gate = Linear(build, build.read("shared_expert_gate.weight", 1, hidden))
        elif spec.n_shared_experts:
            self.shared = MLP(apart / "shared_experts", hidden, spec.shared_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        shared = None if self.shared is None else self.shared(x)
        if self.shared_gate is not None:
            shared = shared * self.shared_gate(x).sigmoid()
        return self.all_reduce(self.experts(x, self.ops.route(x, self.router), shared))
