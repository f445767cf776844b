"""The multi-token prediction head that a model was trained with, and ships among its weights."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from headrace.errors import StartupError
from headrace.layers.attention import PagedAttention
from headrace.layers.build import Build
from headrace.layers.latent import LatentAttention
from headrace.layers.linear import Linear, RowLinear
from headrace.layers.norm import RMSNorm
from headrace.layers.rope import rope_table
from headrace.models.families import Config, DecoderSpec, read_spec
from headrace.models.heads.base import ChainHead, refuse_other_width
from headrace.models.heads.blocks import Attention, Block, read_linear, read_norm
from headrace.models.heads.config import section
from headrace.models.heads.target import Target, Vocabulary
from headrace.models.mlp import MLP, Mixture, MixtureSpec
from headrace.ops.batch import Batch
from headrace.ops.matmul import LinearWeight
from headrace.ops.rope import HeadNorms
from headrace.protocol.cache import PagedKV


class Mtp(ChainHead):
    """One layer, used for every token of a draft. Its vocabulary is the target's."""

    join: Linear
    token_norm: RMSNorm
    state_norm: RMSNorm
    input_norm: RMSNorm
    norm: RMSNorm

    def __init__(self, build: Build, spec: DecoderSpec, target: Target) -> None:
        super().__init__()
        refuse_other_width(spec.hidden_size, target)
        self.hidden_size, self.input_norms = spec.hidden_size, nn.ModuleList()
        self.vocabulary = Vocabulary(build / "shared", spec, target)

    def enter(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        halves = self.token_norm(embedded, None)[0], self.state_norm(states, None)[0]
        return self.input_norm(self.join(torch.cat(halves, dim=-1)), None)

    def leave(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        return (states := self.norm(x, stream)[0]), states


class DeepseekMtp(Mtp):
    """It is stored as one more layer of the model."""

    def __init__(self, build: Build, spec: DecoderSpec, target: Target) -> None:
        super().__init__(build, spec, target)
        assert spec.latent and spec.mixture
        hidden, parameters = spec.hidden_size, spec.rope_parameters
        self.token_norm = read_norm(build / "enorm", spec)
        self.state_norm = read_norm(build / "hnorm", spec)
        self.join = read_linear(build / "eh_proj", 2 * hidden, hidden)
        self.input_norm = read_norm(build / "input_layernorm", spec)
        rope = rope_table(parameters, spec.head_dim, target.max_length, build.device)
        sizes, scale = (hidden, spec.num_attention_heads), spec.latent.scale(parameters)
        attention = LatentAttention(build / "self_attn", *sizes, spec.latent, rope, scale)
        mlp = _mlp(build / "mlp", spec, spec.mixture.covers(spec.num_hidden_layers))
        mlp_norm = read_norm(build / "post_attention_layernorm", spec)
        self.blocks = nn.ModuleList([Block(attention, mlp_norm, mlp)])
        self.norm = read_norm(build / "shared_head.norm", spec)


class QwenMtp(Mtp):
    """`rotated` is how many elements of a query or a key turn with its position."""

    def __init__(self, build: Build, spec: DecoderSpec, target: Target, rotated: int) -> None:
        super().__init__(build, spec, target)
        hidden, layer = spec.hidden_size, build / "layers.0"

        def norm(part: Build) -> RMSNorm:
            read = read_norm(part, spec)
            read.weight = read.weight.float() + 1  # Qwen stores the difference from one
            return read

        self.token_norm = norm(build / "pre_fc_norm_embedding")
        self.state_norm = norm(build / "pre_fc_norm_hidden")
        self.join = read_linear(build / "fc", 2 * hidden, hidden)
        self.input_norm = norm(layer / "input_layernorm")
        attention = GatedAttention(layer / "self_attn", spec, rotated, target.max_length)
        mlp = _mlp(layer / "mlp", spec, spec.mixture is not None)
        mlp_norm = norm(layer / "post_attention_layernorm")
        self.blocks = nn.ModuleList([Block(attention, mlp_norm, mlp)])
        self.norm = norm(build / "norm")


class GatedAttention(Attention):
    """Its first projections are held unpacked, since their rows are put in another order."""

    def __init__(self, build: Build, spec: DecoderSpec, rotated: int, max_length: int) -> None:
        from headrace.models.adapter.layout import HeadLayout  # it imports transformers

        super().__init__()
        heads, kv_heads, width = spec.num_attention_heads, spec.num_key_value_heads, spec.head_dim
        layout, hidden = HeadLayout(heads, kv_heads, width, rotated), spec.hidden_size
        rows = {"q_proj": 2 * heads * width, "k_proj": kv_heads * width, "v_proj": kv_heads * width}
        matrix = torch.cat([build.read(f"{name}.weight", n, hidden) for name, n in rows.items()])
        bias = None
        if spec.qkv_bias:
            bias = torch.cat([build.read(f"{name}.bias", n) for name, n in rows.items()])
        self.qkv, self.gate = (
            Linear(build, *part) for part in layout.arrange(LinearWeight(matrix, bias))
        )
        query, key = (build.read(f"{name}_norm.weight", width).float() + 1 for name in "qk")
        norms = layout.norms(HeadNorms(query, key, spec.rms_norm_eps))
        cos, sin = rope_table(spec.rope_parameters, rotated, max_length, build.device).chunk(2, 1)
        still = cos.new_zeros(max_length, (width - rotated) // 2)
        rope = torch.cat([cos, still + 1, sin, still], dim=1)
        self.attend = PagedAttention(build, heads, PagedKV(kv_heads, width), rope, norms)
        self.output = RowLinear(build / "o_proj", heads * width, hidden, spec.output_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x), batch) * self.gate(x).sigmoid())


def _mlp(build: Build, spec: DecoderSpec, sparse: bool) -> nn.Module:
    if sparse and spec.mixture:
        return Mixture(build, spec.hidden_size, spec.mixture, bias=False)
    return MLP(build, spec.hidden_size, spec.intermediate_size, bias=False)


class StoredMtp(NamedTuple):
    prefix: str  # of its tensors
    make: Callable[[Build, Target], Mtp]


def find_mtp(config: Config) -> StoredMtp:
    text = section(config, "text_config") or config
    kind = str(text.get("model_type")).removesuffix("_text")
    if kind == "deepseek_v3":
        spec = read_spec(text | {"architectures": ["DeepseekV3ForCausalLM"]}, {})
        prefix = f"model.layers.{spec.num_hidden_layers}."
        return StoredMtp(prefix, lambda build, target: DeepseekMtp(build, spec, target))
    if kind in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
        spec, rotated = _read_qwen(text)
        return StoredMtp("mtp.", lambda build, target: QwenMtp(build, spec, target, rotated))
    raise StartupError(
        f"Its model_type is {text.get('model_type')!r}. MTP heads are read from deepseek_v3, "
        "qwen3_next, qwen3_5 and qwen3_5_moe."
    )


def _read_qwen(text: Config) -> tuple[DecoderSpec, int]:
    import transformers  # for the defaults; these families run rewired, so it is loaded already

    full = transformers.CONFIG_MAPPING[text["model_type"]].from_dict(dict(text)).to_dict()
    rope = dict(full["rope_parameters"])
    rotated = int(full["head_dim"] * rope.pop("partial_rotary_factor", 1))
    plain = {
        "architectures": ["Qwen3ForCausalLM"],
        "rope_parameters": rope,
        "partial_rotary_factor": None,
        "layer_types": None,
        "intermediate_size": full.get("intermediate_size") or 1,  # a mixture may state none
    }
    spec = read_spec(full | plain, {})
    if full.get("num_experts"):
        entries = {"norm_topk_prob": True} | full | {"mlp_only_layers": ()}
        spec = replace(spec, mixture=msgspec.convert(entries, MixtureSpec))
    return spec, rotated
