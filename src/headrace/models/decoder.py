"""The native decoder: pre-norm blocks of rotary attention and a gated MLP, or a mixture of them."""

from torch import Tensor, nn

from headrace.layers.attention import PagedAttention
from headrace.layers.build import Build
from headrace.layers.embedding import SplitHead, VocabularyPart, split_reader
from headrace.layers.latent import LatentAttention
from headrace.layers.linear import ColumnLinear, Linear, Projection, RowLinear
from headrace.layers.norm import RMSNorm
from headrace.layers.rope import rope_table
from headrace.models.base import Model
from headrace.models.families import DecoderSpec
from headrace.models.mlp import MLP, Mixture
from headrace.ops.batch import Batch
from headrace.ops.rope import HeadNorms
from headrace.protocol.cache import PagedKV

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MIXTRAL_MLP = "block_sparse_moe"


class SelfAttention(nn.Module):
    def __init__(self, build: Build, spec: DecoderSpec, rope: Tensor, window: int | None) -> None:
        super().__init__()
        heads, kv_heads, width = spec.num_attention_heads, spec.num_key_value_heads, spec.head_dim
        parts = [
            Projection("q_proj", heads, width),
            Projection("k_proj", kv_heads, width),
            Projection("v_proj", kv_heads, width),
        ]
        norms = None
        if spec.qk_norm:
            query, key = build.read("q_norm.weight", width), build.read("k_norm.weight", width)
            norms = HeadNorms(query, key, spec.rms_norm_eps)
        self.qkv = ColumnLinear(build, spec.hidden_size, parts, spec.qkv_bias)
        self.attend = PagedAttention(build, heads, PagedKV(kv_heads, width, window), rope, norms)
        self.output = RowLinear(build / "o_proj", heads * width, spec.hidden_size, spec.output_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x), batch))


def _attention(build: Build, spec: DecoderSpec, rope: Tensor, layer: int) -> nn.Module:
    if spec.latent is None:
        return SelfAttention(build, spec, rope, spec.window(layer))
    sizes, scale = (
        (spec.hidden_size, spec.num_attention_heads),
        spec.latent.scale(spec.rope_parameters),
    )
    return LatentAttention(build, *sizes, spec.latent, rope, scale)


def _mlp(build: Build, spec: DecoderSpec, layer: int) -> nn.Module:
    if spec.mixture is None or not spec.mixture.covers(layer):
        return MLP(build / "mlp", spec.hidden_size, spec.intermediate_size, spec.mlp_bias)
    name = MIXTRAL_MLP if f"{build.prefix}{MIXTRAL_MLP}.gate.weight" in build.weights else "mlp"
    return Mixture(build / name, spec.hidden_size, spec.mixture, spec.mlp_bias)


class Block(nn.Module):
    def __init__(self, build: Build, spec: DecoderSpec, rope: Tensor, layer: int) -> None:
        super().__init__()
        norm = spec.hidden_size, spec.rms_norm_eps
        self.attention_norm = RMSNorm(build / "input_layernorm", *norm)
        self.attention = _attention(build / "self_attn", spec, rope, layer)
        self.mlp_norm = RMSNorm(build / "post_attention_layernorm", *norm)
        self.mlp = _mlp(build, spec, layer)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, keep: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x = self.attention(x, batch)
        if keep is not None:
            x, stream = x.index_select(0, keep), stream.index_select(0, keep)
        x, stream = self.mlp_norm(x, stream)
        return self.mlp(x), stream


class Decoder(Model):
    def __init__(self, build: Build, spec: DecoderSpec, max_length: int) -> None:
        super().__init__()
        self.vocab_size, self.hidden_size = shape = spec.vocab_size, spec.hidden_size
        rope = rope_table(spec.rope_parameters, spec.head_dim, max_length, build.device)
        source = EMBEDDING
        if spec.tie_word_embeddings and EMBEDDING not in build.weights and HEAD in build.weights:
            source = HEAD  # a tied pair is stored once, under either name
        self.stage = stage = build.stage
        part = VocabularyPart(build.shard, spec.vocab_size)
        tied = spec.tie_word_embeddings
        if stage.first or (stage.last and tied):
            self.embedding = build.read_matrix(source, *shape, index=(part.rows,))
            self.embed = split_reader(build, self.embedding, part)
        self.blocks = nn.ModuleList(
            Block(build / "model.layers" / layer, spec, rope, layer)
            for layer in stage.layers(spec.num_hidden_layers)
        )
        if not stage.first:
            self._blank = build.read("model.norm.weight", spec.hidden_size)  # for its type
        if not stage.last:
            self.head = nn.Identity()
            return
        self.norm = RMSNorm(build / "model.norm", spec.hidden_size, spec.rms_norm_eps)
        # As in transformers, a stored head wins over the config's word that it is tied.
        stored = not tied or HEAD in build.weights
        head = build.read_matrix(HEAD, *shape, index=(part.rows,)) if stored else self.embedding
        if stored and tied and isinstance(head, Tensor) and isinstance(self.embedding, Tensor):
            head = self.embedding if head.equal(self.embedding) else head
        linear = Linear(build, head)
        self.head = linear if build.shard.size == 1 else SplitHead(linear, part)

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        stage, residual = self.stage, None
        if stage.first:
            x = self.embed(batch.token_ids)
        else:
            x = stage.receive(self._blank.new_empty(len(batch.token_ids), self.hidden_size))
        *body, last = self.blocks
        for block in body:
            x, residual = block(x, residual, batch)
        if not stage.last:
            x, residual = last(x, residual, batch)
            stage.send(x + residual)
            return x if keep is None else x[: len(keep)]  # only the shape is of use
        # Once their keys and values are stored, nothing more is needed of the other tokens.
        return self.norm(*last(x, residual, batch, keep))[0]
