"""`headrace build-kernels`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from headrace.cli.flags import checked, parse
from headrace.cli.serve import Engine
from headrace.config.engine import EngineConfig
from headrace.engine.client import EngineClient
from headrace.log import configure_logging
from headrace.models.files import METADATA, read_model_config
from headrace.models.gguf.source import fetch_model, is_gguf


@dataclass(frozen=True)
class Flags:
    """Compile a model's kernels into the cache, so that a start with the same flags finds them.

    It starts the engine once with made-up weights, so it needs the device but no checkpoint.
    """

    engine: Engine


def run(arguments: Sequence[str]) -> None:
    config = checked(EngineConfig, parse("build-kernels", Flags, arguments).engine)
    # A GGUF file is its own config, and the types of its tensors choose the kernels.
    if config.load_format == "auto" and not is_gguf(config.model):
        config = replace(config, load_format="dummy")
    configure_logging(config.log_level, config.log_format)
    with closing(EngineClient()) as engine:
        folder = fetch_model(config, METADATA)
        read_model_config(folder, {})  # a fault here need not wait for torch
        engine.load(config, folder)
        engine.wait_until_ready()
    print(f"The kernels of {config.model} are in the cache.")
