"""DFlash, which fills in a block of masked tokens in one pass.

Its cache holds the target's fused hidden states, projected by each layer. A block is the last real
token, called the anchor, and then masks. The block's tokens see the cache and one another.
"""

import torch
from torch import Tensor, nn

from headrace.errors import StartupError
from headrace.layers.build import Build
from headrace.layers.rope import rope_table
from headrace.models.families import DecoderSpec
from headrace.models.heads.base import Head, refuse_other_width
from headrace.models.heads.blocks import RotaryAttention, dense_block, read_linear, read_norm
from headrace.models.heads.config import HeadOptions
from headrace.models.heads.target import Target, Vocabulary
from headrace.ops.batch import Batch


class BlockAttention(RotaryAttention):
    """The attention op is causal, but a row's last token sees all of the row.

    So each block is shown to it as that one token, whose query heads are those of the whole block.
    That also reads the cache once a block.
    """

    causal = False

    def forward(self, x: Tensor, batch: Batch, ends: Batch) -> Tensor:  # type: ignore[override]
        """`ends` has the last token of each block."""
        layer, query = self.attend, self.store(x, batch)
        rows, size, kv_heads = ends.shape.rows, len(x) // ends.shape.rows, layer.spec.cache.kv_heads
        view, spec = batch.of(layer.group), layer.spec
        if not self.causal:
            view, spec = ends.of(layer.group), spec._replace(heads=size * spec.heads)
            query = query.unflatten(0, (rows, size)).unflatten(2, (kv_heads, -1)).transpose(1, 2)
            query = query.reshape(rows, spec.heads, -1).contiguous()
        if spec not in view.plans:
            view.plans[spec] = layer.ops.plan_attention(view, spec)
        attended = layer.ops.attend(query, layer.cache, view, spec)
        if not self.causal:
            attended = attended.view(rows, kv_heads, size, -1).transpose(1, 2)
        return self.output(attended.reshape(len(x), -1).contiguous())


class DFlash(Head):
    def __init__(
        self, build: Build, spec: DecoderSpec, options: HeadOptions, target: Target
    ) -> None:
        super().__init__()
        self.hidden_size = hidden = spec.hidden_size
        refuse_other_width(options.target_hidden_size or hidden, target)
        if options.mask_token_id is None or options.mask_token_id >= spec.vocab_size:
            raise StartupError("Its config.json needs a mask_token_id within the vocabulary.")
        if options.num_target_layers not in (None, target.depth):
            raise StartupError(
                f"It was trained for a model of {options.num_target_layers} layers, and its "
                f"target has {target.depth}. Choose a head that was trained for this model."
            )
        self.block_size, self._scale = options.block_size, options.input_embedding_scale
        self.first_draft = 0 if options.sample_from_anchor else 1  # its place in the block
        self.tapped_layers = _tapped_layers(options, spec.num_hidden_layers, target.depth)
        self.vocabulary = Vocabulary(build, spec, target, options.draft_vocab_size)
        self._mask = options.mask_token_id
        self.mix = read_linear(build / "fc", len(self.tapped_layers) * target.hidden_size, hidden)
        self.state_norm = read_norm(build / "hidden_norm", spec)

        rope = rope_table(spec.rope_parameters, spec.head_dim, target.max_length, build.device)
        self.input_norms, self.blocks = nn.ModuleList(), nn.ModuleList()
        self._attentions: list[BlockAttention] = []
        for index in range(spec.num_hidden_layers):
            layer = build / "layers" / index
            attention = BlockAttention(layer / "self_attn", spec, rope, index, hidden)
            usual = spec.window(index) is not None and not options.sliding_window_non_causal
            attention.causal = usual if options.is_causal is None else options.is_causal
            self._attentions.append(attention)
            self.input_norms.append(read_norm(layer / "input_layernorm", spec))
            self.blocks.append(dense_block(layer, spec, attention))
        self.norm = read_norm(build / "norm", spec)

    def fuse(self, features: Tensor) -> Tensor:
        return self.state_norm(self.mix(features), None)[0]

    def store(self, batch: Batch, states: Tensor) -> None:
        for attention in self._attentions:
            attention.store(states, batch)

    def forward(self, anchors: Tensor, batch: Batch, ends: Batch) -> Tensor:
        """[rows, drafts, hidden]: the input of each draft's logits. `batch` has a block a row."""
        ids = torch.full_like(batch.token_ids, self._mask).view(len(anchors), -1)
        ids[:, 0] = anchors
        x, stream = self.vocabulary.embed(ids.flatten()), None
        if self._scale != 1:
            x = x * self._scale
        for norm, block in zip(self.input_norms, self.blocks, strict=True):
            x, stream = block(*norm(x, stream), batch, ends)
        return self.norm(x, stream)[0].unflatten(0, ids.shape)[:, self.first_draft :]


def _tapped_layers(options: HeadOptions, layers: int, depth: int) -> tuple[int, ...]:
    if options.aux_hidden_state_layer_ids:
        return options.aux_hidden_state_layer_ids
    # With none named, z-lab takes the middle layer, or else spreads one for each of the head's.
    spread = (round(1 + n * (depth - 4) / (layers - 1)) for n in range(layers))
    leaving = options.target_layer_ids or (tuple(spread) if layers > 1 else (depth // 2,))
    return tuple(layer + 1 for layer in leaving)
