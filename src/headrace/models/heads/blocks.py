"""The layers of a head. Unlike a decoder's, they can cache a token without attending from it."""

from msgspec.structs import replace
from torch import Tensor, nn

from headrace.layers.attention import PagedAttention
from headrace.layers.build import Build
from headrace.layers.linear import ColumnLinear, Linear, Projection, RowLinear
from headrace.layers.norm import RMSNorm
from headrace.models.families import DecoderSpec
from headrace.models.mlp import MLP
from headrace.ops.batch import Batch
from headrace.ops.rope import HeadNorms
from headrace.protocol.cache import PagedKV


class Attention(nn.Module):
    qkv: Linear
    attend: PagedAttention
    output: Linear

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Cache the tokens' keys and values. Returns their queries."""
        layer = self.attend
        qkv = self.qkv(x).view(len(x), -1, layer.spec.cache.head_dim)
        own = batch.of(layer.group)
        return layer.ops.rope_and_store(qkv, layer.rope, layer.norms, own, layer.cache)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x), batch))


class RotaryAttention(Attention):
    """`inputs` is the width of what it is given, which is not always that of what it returns."""

    def __init__(
        self, build: Build, spec: DecoderSpec, rope: Tensor, layer: int, inputs: int
    ) -> None:
        super().__init__()
        heads, kv_heads, width = spec.num_attention_heads, spec.num_key_value_heads, spec.head_dim
        counts = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        parts = [Projection(name, count, width) for name, count in counts.items()]
        norms = None
        if spec.qk_norm:
            query, key = build.read("q_norm.weight", width), build.read("k_norm.weight", width)
            norms = HeadNorms(query, key, spec.rms_norm_eps)
        cache = PagedKV(kv_heads, width, spec.window(layer))
        self.qkv = ColumnLinear(build, inputs, parts, spec.qkv_bias)
        self.attend = PagedAttention(build, heads, cache, rope, norms)
        self.output = RowLinear(build / "o_proj", heads * width, spec.hidden_size, spec.output_bias)


class Block(nn.Module):
    """A pre-norm block from after its first norm, which the caller applies."""

    def __init__(self, attention: nn.Module, mlp_norm: RMSNorm, mlp: nn.Module) -> None:
        super().__init__()
        self.attention, self.mlp_norm, self.mlp = attention, mlp_norm, mlp

    def forward(self, x: Tensor, stream: Tensor, *context: object) -> tuple[Tensor, Tensor]:
        x, stream = self.mlp_norm(self.attention(x, *context), stream)
        return self.mlp(x), stream


def read_norm(build: Build, spec: DecoderSpec) -> RMSNorm:
    return RMSNorm(build, spec.hidden_size, spec.rms_norm_eps)


def read_linear(build: Build, inputs: int, outputs: int, bias: bool = False) -> Linear:
    matrix = build.read_matrix("weight", outputs, inputs)
    return Linear(build, matrix, build.read("bias", outputs) if bias else None)


def dense_block(build: Build, spec: DecoderSpec, attention: nn.Module) -> Block:
    mlp = MLP(build / "mlp", spec.hidden_size, spec.intermediate_size, spec.mlp_bias)
    return Block(attention, read_norm(build / "post_attention_layernorm", spec), mlp)


def holds(build: Build, name: str) -> bool:
    return build.prefix + name in build.weights


def as_stored(build: Build, spec: DecoderSpec) -> DecoderSpec:
    """The spec with the biases and norms that this layer has, on which configs are not reliable."""
    attention = build / "self_attn"
    if not holds(attention, "q_proj.weight"):  # dummy weights
        return spec
    return replace(
        spec,
        qkv_bias=holds(attention, "q_proj.bias"),
        output_bias=holds(attention, "o_proj.bias"),
        qk_norm=holds(attention, "q_norm.weight"),
    )
