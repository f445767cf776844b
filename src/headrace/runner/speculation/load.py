"""From `speculative_config` to a drafter on the device."""

from dataclasses import replace
from pathlib import Path

from headrace.config.engine import EngineConfig
from headrace.config.speculation import Speculation
from headrace.errors import StartupError
from headrace.models.extensions import Extensions
from headrace.models.files import METADATA, read_model_config
from headrace.models.gguf.source import fetch_model
from headrace.models.heads.config import stated_method
from headrace.models.loader import LoadedModel, load_model
from headrace.platforms.base import Platform
from headrace.runner.speculation.draft_model import DraftModel
from headrace.runner.speculation.drafter import Drafter
from headrace.runner.speculation.heads import load_head_drafter


def load_drafter(
    settings: Speculation,
    config: EngineConfig,
    platform: Platform,
    extensions: Extensions,
    target: LoadedModel,
    folder: Path,
) -> Drafter | None:
    """None for a method that needs no device. `folder` is the target's."""
    if settings.looks_up:
        return None
    if config.compile:
        raise StartupError(
            f"The method {settings.method} of speculative_config does not work with compile. "
            "Leave compile off, or choose ngram or suffix."
        )
    if settings.method == "draft_model":
        return _load_draft_model(
            drafter_config(settings, config, target), platform, extensions, target
        )
    own = drafter_config(settings, config, target) if settings.model else config
    try:
        if settings.model:
            folder = fetch_model(own, METADATA)
        elif settings.quantization or settings.revision:
            raise StartupError(
                "It has the model's own revision and quantization. "
                "Leave those out of speculative_config, or name a model there."
            )
        return load_head_drafter(settings, own, folder, platform, target)
    except StartupError as error:
        name = f"The {settings.method} head {'' if settings.model else 'of '}{own.model}"
        raise StartupError(f"{name} cannot be loaded. {error}") from None


def drafter_config(
    settings: Speculation, config: EngineConfig, target: LoadedModel
) -> EngineConfig:
    """The settings to load a drafter's own checkpoint with."""
    assert settings.model
    return replace(
        config,
        model=settings.model,
        revision=settings.revision,
        quantization=settings.quantization,
        dtype=str(target.dtype).removeprefix("torch."),  # type: ignore[arg-type]
        max_model_len=target.max_length,
        load_format="dummy" if config.load_format == "dummy" else "auto",
        hf_overrides={},
        model_impl="auto",
        enable_lora=False,
    )


def _load_draft_model(
    config: EngineConfig, platform: Platform, extensions: Extensions, target: LoadedModel
) -> DraftModel:
    try:
        folder = fetch_model(config, METADATA)
        if method := stated_method(read_model_config(folder, {})):
            raise StartupError(f"It is a head. Set the method of speculative_config to {method}.")
        loaded = load_model(config, folder, platform, extensions)
    except StartupError as error:
        raise StartupError(f"The draft model {config.model} cannot be loaded. {error}") from None
    model = loaded.module
    plain = all(layer.attends for layer in model.attention_layers())
    if model.pools or model.request_state is not None or model.stateful_layers() or not plain:
        raise StartupError(
            f"The draft model {config.model} must write text, and keep nothing but paged keys and "
            "values. Choose another, or the method suffix."
        )
    if model.vocab_size != target.module.vocab_size:
        raise StartupError(
            f"The draft model {config.model} has a vocabulary of {model.vocab_size} tokens, and "
            f"its target one of {target.module.vocab_size}. Choose one with the same tokenizer."
        )
    return DraftModel(loaded)
