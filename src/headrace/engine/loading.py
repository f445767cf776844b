"""From settings to a runner on one device, in the engine's own process or in a rank's."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.models.extensions import Extensions
from headrace.models.files import read_model_config
from headrace.models.loader import LoadedModel, load_model
from headrace.platforms.base import Platform
from headrace.platforms.compiling import Rehearsal, compiler_for
from headrace.platforms.devices import take_device
from headrace.plugin.assembly import assemble
from headrace.protocol.messages import Ready
from headrace.protocol.transfer import Format
from headrace.runner.runner import Runner
from headrace.runner.speculation.prepare import Speculating, prepare_speculation

logger = logging.getLogger(__name__)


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
    with _phase("device"):
        take_device(config)
        config, platform, extensions = assemble(config)
        join(platform)

    try:
        runner = _start(config, folder, platform, extensions)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The model does not fit ({platform.description}). Lower max_num_batched_tokens, "
            f"max_num_seqs or max_model_len, use a smaller model, or {platform.memory_remedy}."
        ) from None
    runner.rest()
    model = runner.model
    adaptable = tuple(model.lora.adaptable) if model.lora else ()
    ready = Ready(runner.capacity, model.module.vocab_size, model.module.takes_images, adaptable)
    description = f"{platform.description}; {str(model.dtype).removeprefix('torch.')}"
    blocks = runner.blocks.format if runner.blocks else None
    return runner, Loaded(ready, platform.runs_ahead, description, blocks)


def _start(
    config: EngineConfig, folder: Path, platform: Platform, extensions: Extensions
) -> Runner:
    """Load the model while its kernels compile.

    Where they have yet to be, a runner is first made for a stand-in with made-up weights, whose
    warm-up shows which kernels there are.
    """

    def load(config: EngineConfig, platform: Platform) -> tuple[LoadedModel, Speculating | None]:
        model = load_model(config, folder, platform, extensions)
        return model, prepare_speculation(config, platform, extensions, model, folder)

    def prepare(stand_in: Platform) -> Rehearsal:
        settings = replace(config, load_format="dummy")
        return partial(Runner, settings, stand_in, *load(settings, stand_in))

    # torch.compile has workers of its own, and ranks would have to agree on whether to rehearse.
    rehearses = (
        not config.compile and config.tensor_parallel_size * config.pipeline_parallel_size == 1
    )
    compiler = compiler_for(platform)
    with (
        _phase("weights and kernels"),
        compiler.working(_kernel_key(config, folder), prepare if rehearses else None),
        _phase("weights"),
    ):
        models = load(config, platform)
    with _phase("memory plan, warm-up and graphs"):
        runner = Runner(config, platform, *models)
    compiler.report_stalls()
    return runner


def _kernel_key(config: EngineConfig, folder: Path) -> str:
    """The model's shape and the settings, less the commonest of those that no kernel sees."""
    bare = replace(
        config, model="", revision=None, download_dir=None, load_format="auto", tokenizer=None,
        skip_tokenizer_init=False, seed=None, log_level="info", data_parallel_size=1,
        data_parallel_routing="prefix", max_engine_restarts=None, step_timeout=None,
        log_format="text", profiler_config={}, chat_template=None, max_cpu_loras=None,
    )  # fmt: skip
    return repr((bare, read_model_config(folder, {})))


@contextmanager
def _phase(name: str) -> Iterator[None]:
    started = time.perf_counter()
    logger.debug("Start-up: %s", name)
    yield
    logger.debug("Start-up: %s took %.2f s", name, time.perf_counter() - started)
