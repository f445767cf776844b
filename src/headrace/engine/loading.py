"""From settings to a runner on one device, in the engine's own process or in a rank's."""

from collections.abc import Callable
from pathlib import Path

import torch
from msgspec import Struct

from headrace.config.engine import EngineConfig
from headrace.engine.startup import phase, start
from headrace.errors import StartupError
from headrace.models.loader import LoadedModel, load_model
from headrace.platforms.base import Platform
from headrace.platforms.devices import take_device
from headrace.plugin.assembly import assemble
from headrace.protocol.messages import Ready
from headrace.protocol.transfer import Format
from headrace.runner.runner import Runner
from headrace.runner.speculation.prepare import Speculating, prepare_speculation

Models = tuple[LoadedModel, Speculating | None]


class Loaded(Struct, tag=True):
    """What an engine needs to know of its runner."""

    ready: Ready
    runs_ahead: bool
    description: str
    format: Format | None = None  # of its blocks, if they are to move


@torch.inference_mode()
def load_runner(
    config: EngineConfig, folder: Path, join: Callable[[Platform], None] = lambda platform: None
) -> tuple[Runner, Loaded]:
    """`join` makes the platform one of several ranks."""
    with phase("device"):
        take_device(config)
        config, platform, extensions = assemble(config)
        join(platform)

    def load(config: EngineConfig, platform: Platform) -> Models:
        model = load_model(config, folder, platform, extensions)
        return model, prepare_speculation(config, platform, extensions, model, folder)

    def run(config: EngineConfig, platform: Platform, models: Models) -> Runner:
        return Runner(config, platform, *models)

    try:
        models, runner = start(config, folder, platform, load, run)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The model does not fit ({platform.description}). Lower max_num_batched_tokens, "
            f"max_num_seqs or max_model_len, use a smaller model, or {platform.memory_remedy}."
        ) from None
    model = models[0]
    adaptable = tuple(model.lora.adaptable) if model.lora else ()
    ready = Ready(runner.capacity, model.module.vocab_size, model.module.takes_images, adaptable)
    description = f"{platform.description}; {str(model.dtype).removeprefix('torch.')}"
    blocks = runner.blocks.format if runner.blocks else None
    return runner, Loaded(ready, platform.runs_ahead, description, blocks)
