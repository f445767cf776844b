"""From `speculative_config` to a drafter on the device."""

from dataclasses import replace
from pathlib import Path

from headrace.config.engine import EngineConfig
from headrace.config.speculation import Speculation
from headrace.errors import StartupError
from headrace.models.extensions import Extensions
from headrace.models.files import METADATA
from headrace.models.gguf.source import fetch_model
from headrace.models.loader import LoadedModel, load_model
from headrace.platforms.base import Platform
from headrace.runner.speculation.draft_model import DraftModel
from headrace.runner.speculation.drafter import Drafter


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
    raise StartupError(
        f"The method {settings.method} of speculative_config is not available. "
        "Choose ngram, suffix or draft_model."
    )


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
        loaded = load_model(config, fetch_model(config, METADATA), platform, extensions)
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
