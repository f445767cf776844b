"""From settings and a folder to a model on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.layers.build import Build
from headrace.layers.lora import Bank
from headrace.models.base import Model
from headrace.models.decoder import Decoder
from headrace.models.extensions import Extensions, for_architecture, stated_context
from headrace.models.families import Config, DecoderSpec, NotNativeError, read_spec
from headrace.models.files import read_model_config
from headrace.models.flat import FlatDecoder
from headrace.models.lora.support import check_sites, open_bank
from headrace.models.pooling.load import Loader
from headrace.models.pooling.recipe import read_recipe
from headrace.models.sizing import cache_dtype, choose_length
from headrace.models.speech.spec import is_speech, read_speech
from headrace.models.speech.whisper import Whisper
from headrace.models.splitting import cache_share, check_native, refuse_split
from headrace.models.weights import Weights
from headrace.platforms.base import Platform

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


@dataclass(frozen=True)
class LoadedModel:
    module: Model
    dtype: torch.dtype
    max_length: int  # what the settings or the model allow; memory may allow less
    lora: Bank | None = None


def load_model(
    config: EngineConfig, folder: Path, platform: Platform, extensions: Extensions
) -> LoadedModel:
    """Refuses whatever it can before the weights are downloaded."""
    if config.kv_cache_dtype != "auto" and not platform.caches_fp8:
        raise StartupError(
            f"kv_cache_dtype={config.kv_cache_dtype!r} is not supported on "
            f"{platform.description}. Leave it out."
        )
    stored = read_model_config(folder, {})
    raw = stored | config.hf_overrides
    dtype = choose_dtype(config, raw, platform)
    mesh = platform.mesh
    recipe = read_recipe(config, folder)
    bank = open_bank(config, platform.ops, extensions, pools=bool(recipe) or is_speech(raw))
    if recipe:
        refuse_split(mesh, "A pooling model")
        loader = Loader(config, folder, platform, extensions, recipe, dtype)
        pooling, max_length = loader.load()
        return LoadedModel(pooling, loader.dtype, max_length)
    weights = Weights(config, folder, dtype)
    make: Callable[[Build], Model]
    if config.model_impl != "transformers" and (added := for_architecture(extensions.models, raw)):
        refuse_split(mesh, "A plugin's model")
        max_length = choose_length(config, platform, stated_context(config, raw), 0, 0)
        make, depth = (lambda build: added(replace(build, lora=None), raw, max_length)), None
    elif is_speech(raw):
        refuse_split(mesh, "A speech model")
        if not weights.plain:
            raise StartupError("quantization does not work with speech models. Use a plain one.")
        shape, tokens = read_speech(config, folder)
        max_length = choose_length(config, platform, shape.max_target_positions, 0, 0)
        make, depth = (lambda build: Whisper(build, shape, tokens, platform, max_length)), None
    elif spec := _native_spec(config, stored, required=weights.gguf is not None):
        check_native(mesh, spec)
        per_token = spec.cache_elements_per_token * cache_dtype(config, dtype).itemsize
        sizes = weights.least_bytes(spec) // mesh.ranks, cache_share(mesh, spec, per_token)
        max_length = choose_length(config, platform, spec.context_length, *sizes)
        whole = weights.plain and mesh.ranks == 1 and not bank
        flat = for_architecture(extensions.flat_models, raw) if whole else None
        decoder = partial(FlatDecoder, flat=flat) if flat else partial(Decoder)
        make, depth = (lambda build: decoder(build, spec, max_length)), spec.num_hidden_layers
    else:
        from headrace.models.adapter.load import load_rewired  # transformers takes seconds

        rewired = load_rewired(config, folder, platform, dtype, weights.quantization, bank)
        return LoadedModel(rewired, dtype, rewired.max_length, check_sites(config, bank, mesh))

    with weights.open(platform.device, depth, mesh) as source:
        build = Build(platform.ops, source, platform.device, mesh.shard, stage=mesh.stage)
        model = make(replace(build, layers=extensions.layers, lora=bank))
    if isinstance(model, Decoder):
        # A plugin's layer may know only one page table, and stages would differ in their groups.
        model.grouped = not extensions.layers and mesh.stage.count == 1
    return LoadedModel(model, dtype, max_length, check_sites(config, bank, mesh))


def _native_spec(config: EngineConfig, stored: Config, required: bool) -> DecoderSpec | None:
    if required:
        return read_spec(stored, config.hf_overrides)
    if config.model_impl == "transformers":
        return None
    try:
        return read_spec(stored, config.hf_overrides)
    except NotNativeError as error:
        if config.model_impl == "native":
            raise StartupError(f"{error} Set model_impl to auto to run it rewired.") from None
        return None


def choose_dtype(config: EngineConfig, raw: Config, platform: Platform) -> torch.dtype:
    if config.dtype != "auto":
        if DTYPES[config.dtype] not in platform.dtypes:
            others = " or ".join(str(dtype).removeprefix("torch.") for dtype in platform.dtypes)
            raise StartupError(
                f"dtype={config.dtype!r} is not supported on {platform.description}. "
                f"Leave it out, or choose {others}."
            )
        return DTYPES[config.dtype]
    stored = str(raw.get("dtype") or raw.get("torch_dtype"))
    return platform.preferred_dtype(DTYPES.get(stored, torch.float32))
