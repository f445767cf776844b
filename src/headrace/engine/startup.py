"""Loads a model while its kernels compile, and says at debug level where the time goes."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from headrace.config.engine import EngineConfig
from headrace.models.files import read_model_config
from headrace.platforms.base import Platform
from headrace.platforms.compiling import Rehearsal, compiler_for

logger = logging.getLogger(__name__)

Model = TypeVar("Model")
Runner = TypeVar("Runner")


@contextmanager
def phase(name: str) -> Iterator[None]:
    started = time.perf_counter()
    logger.debug("Start-up: %s", name)
    yield
    logger.debug("Start-up: %s took %.2f s", name, time.perf_counter() - started)


def start(
    config: EngineConfig,
    folder: Path,
    platform: Platform,
    load: Callable[[EngineConfig, Platform], Model],
    run: Callable[[EngineConfig, Platform, Model], Runner],
) -> tuple[Model, Runner]:
    """Returns what `load` and then `run` make.

    Where kernels have yet to be compiled, both are first called for a stand-in with made-up
    weights, whose warm-up shows which kernels there are. So they must keep nothing themselves.
    """

    def prepare(stand_in: Platform) -> Rehearsal:
        settings = replace(config, load_format="dummy")
        return partial(run, settings, stand_in, load(settings, stand_in))

    # torch.compile has workers of its own, and ranks would have to agree on whether to rehearse.
    rehearses = (
        not config.compile and config.tensor_parallel_size * config.pipeline_parallel_size == 1
    )
    compiler = compiler_for(platform)
    with (
        phase("weights and kernels"),
        compiler.working(_kernel_key(config, folder), prepare if rehearses else None),
        phase("weights"),
    ):
        model = load(config, platform)
    with phase("memory plan, warm-up and graphs"):
        runner = run(config, platform, model)
    compiler.report_stalls()
    return model, runner


def _kernel_key(config: EngineConfig, folder: Path) -> str:
    """The model's shape and the settings, less the commonest of those that no kernel sees."""
    bare = replace(
        config, model="", revision=None, download_dir=None, load_format="auto", tokenizer=None,
        skip_tokenizer_init=False, seed=None, log_level="info", data_parallel_size=1,
        data_parallel_routing="prefix", max_engine_restarts=None, step_timeout=None,
        log_format="text",
    )  # fmt: skip
    return repr((bare, read_model_config(folder, {})))
