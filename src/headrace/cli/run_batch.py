"""`headrace run-batch`."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from headrace.cli.flags import checked, parse
from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig
from headrace.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """What to read, and where to write."""

    input_file: Annotated[str, tyro.conf.arg(aliases=["-i"], metavar="PATH")]
    """The requests, one JSON object a line."""
    output_file: Annotated[str, tyro.conf.arg(aliases=["-o"], metavar="PATH")]
    """The answers. If the file holds some already, the run resumes."""
    served_model_name: tuple[str, ...] = ()
    """The names that requests may call the model, of which answers carry the first."""
    lora_modules: tuple[str, ...] = ()
    """LoRA adapters that requests may name as their model, each as NAME=PATH."""


@dataclass(frozen=True, kw_only=True)
class Engine(EngineConfig):
    """Which model to run, and how."""

    model: str = ""
    """The same as MODEL."""


@dataclass(frozen=True)
class Flags:
    """Answer a file of requests in OpenAI's batch format."""

    batch: BatchConfig
    engine: Engine
    name: Annotated[
        tyro.conf.Positional[str], tyro.conf.arg(metavar="[MODEL]", help_behavior_hint="")
    ] = ""
    """A model name on the Hugging Face Hub, or a folder."""


def run(arguments: Sequence[str]) -> None:
    flags = parse("run-batch", Flags, arguments)
    batch, models = flags.batch, {flags.name, flags.engine.model} - {""}
    if len(models) != 1:
        raise StartupError("Name one model: as MODEL, before the flags, or with --model.")
    for name in (batch.input_file, batch.output_file):
        if "://" in name:
            raise StartupError(f"{name} is a URL. A batch reads and writes local files.")
    engine = checked(EngineConfig, replace(flags.engine, model=models.pop()))
    # Nothing could fetch a stored response, and lines finish in no order that a later one knows.
    server = ServerConfig(served_model_name=batch.served_model_name, responses_store_bytes=0)
    server = checked(ServerConfig, replace(server, lora_modules=batch.lora_modules))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds a load that is under way
    from headrace.serving.batch.run import run_batch

    run_batch(Path(batch.input_file), Path(batch.output_file), engine, server)
