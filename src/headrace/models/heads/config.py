"""A head's config.json, in any of the layouts that its authors publish."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.config.checking import explain
from headrace.config.engine import Positive
from headrace.errors import StartupError
from headrace.models.families import Config, DecoderSpec, read_spec

METHODS = ("eagle", "eagle3", "dflash")
LAYER_TYPES = ("llama", "mistral", "qwen2", "qwen3")
Layers = Annotated[tuple[int, ...], Meta(min_length=1)]


class HeadOptions(Struct, frozen=True, kw_only=True):
    """What a config says beside the shape of its layers. The fields keep their names."""

    draft_vocab_size: Positive | None = None
    target_hidden_size: Positive | None = None
    num_target_layers: Positive | None = None
    # EAGLE
    bias: bool = True
    # EAGLE-3
    eagle_aux_hidden_state_layer_ids: Layers | None = None
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    # DFlash
    target_layer_ids: Layers | None = None  # z-lab names a layer for what leaves it
    aux_hidden_state_layer_ids: Layers | None = None  # and speculators for what enters it
    block_size: Annotated[int, Meta(ge=2)] = 16
    mask_token_id: Annotated[int, Meta(ge=0)] | None = None
    input_embedding_scale: float = 1.0
    sample_from_anchor: bool = False
    is_causal: bool | None = None
    sliding_window_non_causal: bool = False


def stated_method(config: Config) -> str | None:
    """The kind of head that a config says it is. One of EAGLE looks like a plain model's."""
    if "speculators_model_type" in config:
        return str(config["speculators_model_type"])
    if "dflash" in (names := str(config.get("architectures")).lower()) or "dflash_config" in config:
        return "dflash"
    return "eagle3" if "eagle3" in names or "draft_vocab_size" in config else None


def read_head_config(config: Config, method: str) -> tuple[DecoderSpec, HeadOptions]:
    stated = stated_method(config) or "eagle"
    if stated not in METHODS:
        raise StartupError(f"Its kind is {stated}. Choose a head of {', '.join(METHODS)}.")
    if stated != method:
        raise StartupError(
            f"Its config.json is not that of a head for the method {method}. "
            f"If it is a head, set the method to {stated}."
        )
    if method == "eagle" and "speculators_model_type" in config:
        raise StartupError("EAGLE is read in SafeAILab's layout, and not in that of speculators.")
    nested = section(config, "eagle_config") | section(config, "dflash_config")
    entries = config | nested | {"is_causal": nested.get("causal", config.get("is_causal"))}
    try:
        options = msgspec.convert({k: v for k, v in entries.items() if v is not None}, HeadOptions)
    except msgspec.ValidationError as error:
        field, problem = explain(error)
        raise StartupError(f"{field} in config.json is not usable: {problem}.") from None
    return _read_layers(section(config, "transformer_layer_config") or config, method), options


def section(config: Config, name: str) -> Config:
    entries = config.get(name) or {}
    if not isinstance(entries, dict):
        raise StartupError(f"{name} in config.json is not usable: expected an object.")
    return entries


def _read_layers(config: Config, method: str) -> DecoderSpec:
    kind = config.get("model_type", "llama")
    if kind not in LAYER_TYPES:
        raise StartupError(
            f"Its layers have the model_type {kind!r}. Those of {', '.join(LAYER_TYPES)} are read."
        )
    # Heads are built as Llama's layers whatever they call themselves, and DFlash as Qwen3's.
    family = "Qwen3ForCausalLM" if method == "dflash" else "LlamaForCausalLM"
    spec = read_spec(config | {"architectures": [family]}, {})
    window = config.get("sliding_window")
    if window is None or not (spec.layer_types or config.get("use_sliding_window")):
        return spec
    if not isinstance(window, int) or window < 1:
        raise StartupError("sliding_window in config.json is not usable: expected a count.")
    return replace(spec, sliding_window=window, max_window_layers=0)
