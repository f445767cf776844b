"""Checks that a model can be speculated for, and gets its drafter."""

import sys
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from headrace.config.engine import EngineConfig
from headrace.config.speculation import Speculation, read_speculation
from headrace.errors import StartupError
from headrace.layers.recurrent import Mixer
from headrace.models.base import Model
from headrace.models.extensions import Extensions
from headrace.models.loader import LoadedModel
from headrace.platforms.base import Platform
from headrace.runner.speculation.drafter import Drafter
from headrace.runner.speculation.heads import BlockDrafter
from headrace.runner.speculation.load import load_drafter


class Speculating(NamedTuple):
    settings: Speculation
    drafter: Drafter | None  # None if drafts come with the plan


def prepare_speculation(
    config: EngineConfig,
    platform: Platform,
    extensions: Extensions,
    target: LoadedModel,
    folder: Path,
) -> Speculating | None:
    if (settings := read_speculation(config)) is None:
        return None
    _refuse_unfit(target.module)
    _refuse_adapted_scans(target)
    drafter = load_drafter(settings, config, platform, extensions, target, folder)
    if isinstance(drafter, BlockDrafter):
        settings = replace(settings, num_speculative_tokens=drafter.reach)
    return Speculating(settings, drafter)


def _refuse_unfit(model: Model) -> None:
    cause = None
    if model.pools:
        cause = "writes no text"
    elif type(model).restrict is not Model.restrict:
        cause = "has rules of its own for the next token"
    elif model.request_state or not all(isinstance(x, Mixer) for x in model.stateful_layers()):
        cause = "keeps state that cannot be rolled back"
    elif model.vocab_size > sys.maxunicode:
        cause = f"has more than {sys.maxunicode} tokens in its vocabulary"
    if cause:
        raise StartupError(
            f"speculative_config does not work with a model that {cause}. Leave it out."
        )


def _refuse_adapted_scans(target: LoadedModel) -> None:
    """Accepted tokens are scanned again with no adapters, and Mamba-1 projects within that."""
    if target.lora and any(matrix.name.endswith(".x_proj") for matrix in target.lora.adaptable):
        raise StartupError(
            "speculative_config does not work with adapters on Mamba's x_proj. Leave it out, or "
            "set lora_target_modules to other layers."
        )
