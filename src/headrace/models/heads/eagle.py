"""EAGLE, which continues the target's last hidden state, and EAGLE-3, which reads three layers."""

import torch
from torch import Tensor, nn

from headrace.errors import StartupError
from headrace.layers.build import Build
from headrace.layers.norm import RMSNorm
from headrace.layers.rope import rope_table
from headrace.models.families import DecoderSpec
from headrace.models.heads.base import ChainHead, refuse_other_width
from headrace.models.heads.blocks import (
    RotaryAttention,
    as_stored,
    dense_block,
    holds,
    read_linear,
    read_norm,
)
from headrace.models.heads.config import HeadOptions
from headrace.models.heads.target import Target, Vocabulary


class _Layered(ChainHead):
    def read_blocks(
        self, layers: list[Build], spec: DecoderSpec, target: Target, first_inputs: int
    ) -> None:
        self.hidden_size, self.blocks = spec.hidden_size, nn.ModuleList()
        rope = rope_table(spec.rope_parameters, spec.head_dim, target.max_length, layers[0].device)
        for index, layer in enumerate(layers):
            inputs = spec.hidden_size if index else first_inputs
            own = as_stored(layer, spec)
            attention = RotaryAttention(layer / "self_attn", own, rope, index, inputs)
            self.blocks.append(dense_block(layer, spec, attention))
        self.input_norms = nn.ModuleList(
            read_norm(layer / "input_layernorm", spec) for layer in layers[1:]
        )


class Eagle(_Layered):
    def __init__(
        self, build: Build, spec: DecoderSpec, options: HeadOptions, target: Target
    ) -> None:
        super().__init__()
        refuse_other_width(hidden := spec.hidden_size, target)
        self.vocabulary = Vocabulary(build, spec, target)
        bias = holds(build, "fc.bias") if holds(build, "fc.weight") else options.bias
        self.join = read_linear(build / "fc", 2 * hidden, hidden, bias)
        layers = [build / "layers" / index for index in range(spec.num_hidden_layers)]
        self.read_blocks(layers, spec, target, hidden)

    def enter(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        joined = self.join(torch.cat([embedded, states], dim=-1))
        return joined, joined

    def leave(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        return (states := x + stream), states


class Eagle3(_Layered):
    def __init__(
        self, build: Build, spec: DecoderSpec, options: HeadOptions, target: Target
    ) -> None:
        super().__init__()
        if not options.use_aux_hidden_state:
            raise StartupError("An EAGLE-3 head with use_aux_hidden_state off is not supported.")
        hidden, eps, self._options = spec.hidden_size, spec.rms_norm_eps, options
        refuse_other_width(options.target_hidden_size or hidden, target)
        usual = 2, target.depth // 2, target.depth - 3
        self.tapped_layers = options.eagle_aux_hidden_state_layer_ids or usual
        taps, width = len(self.tapped_layers), target.hidden_size
        self.vocabulary = Vocabulary(build, spec, target, options.draft_vocab_size)

        self.taps_norm = None
        if options.norm_before_fc:
            self.taps_norm = RMSNorm(build / "input_norm", taps * width, eps)
        self.tap_norms = nn.ModuleList(
            RMSNorm(build / "fc_norm" / tap, width, eps) for tap in range(taps * options.fc_norm)
        )
        self.mix = read_linear(build / "fc", taps * width, hidden)

        layers = [build / "layers" / index for index in range(spec.num_hidden_layers)]
        if holds(build, "midlayer.hidden_norm.weight"):  # there is one, whatever the config says
            layers = [build / "midlayer"]
        self.token_norm = read_norm(layers[0] / "input_layernorm", spec)
        self.state_norm = read_norm(layers[0] / "hidden_norm", spec)
        self.read_blocks(layers, spec, target, 2 * hidden)
        self.norm = read_norm(build / "norm", spec)

    def fuse(self, features: Tensor) -> Tensor:
        if self.taps_norm is not None:
            features = self.taps_norm(features, None)[0]
        if self.tap_norms:
            taps = zip(self.tap_norms, features.chunk(len(self.tap_norms), dim=-1), strict=True)
            features = torch.cat([norm(tap.contiguous(), None)[0] for norm, tap in taps], dim=-1)
        return self.mix(features)

    def enter(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.state_norm(states, None)[0]
        joined = torch.cat([self.token_norm(embedded, None)[0], normed], dim=-1)
        return joined, normed if self._options.norm_before_residual else states

    def leave(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        normed, stream = self.norm(x, stream)
        return normed, normed if self._options.norm_output else stream
