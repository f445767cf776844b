"""Writes docs/settings.md from the dataclasses of settings, and vLLM's page. Run by `make docs`."""

import ast
import dataclasses
import inspect
import json
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from headrace.bench.workload import Sweep, Workload
from headrace.cli import bench, env, selftest
from headrace.cli.chat import ChatConfig
from headrace.cli.run_batch import BatchConfig
from headrace.cli.target import Remote
from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig
from tests.cli import vllm_page

PAGE = Path(__file__).parents[2] / "docs/settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by `make docs` from the settings' dataclasses. Edit those. -->

A setting that is on or off has two flags, such as `--enforce-eager` and `--no-enforce-eager`.
A value out of range is refused by name before anything loads. A whole number may have a unit, as
in `32k` or `8GiB`. Every flag is also a key of the [`--config` file](config-file.md).
"""
SECTIONS = [
    (
        "Engine",
        EngineConfig,
        "Flags of `serve`, `run-batch`, `build-kernels` and `verify`, and of `chat` and `bench`"
        " when they\nload a model. Each is also a keyword argument of `LLM` and"
        " `AsyncLLM`: `--max-model-len 512` is `max_model_len=512`.",
    ),
    ("Server", ServerConfig, "Flags of `serve`."),
    ("Client", Remote, "Flags of `chat` and `bench`."),
    ("Chat", ChatConfig, "Flags of `chat`."),
    ("Batch", BatchConfig, "Flags of `run-batch`. `-i` and `-o` are short for the first two."),
    ("Workload", Workload, "Flags of `bench`."),
    ("Sweep", Sweep, "Flags of `bench`."),
    ("Report", bench.Flags, "Flags of `bench`."),
    ("Self-test", selftest.Flags, "Flags of `selftest`."),
    ("Environment", env.Flags, "The flag of `env`."),
]


def descriptions(kind):
    (definition,) = ast.parse(inspect.getsource(kind)).body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def rows(kind):
    texts = descriptions(kind)
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            continue
        flag = "MODEL" if field.name == "model" else "--" + field.name.replace("_", "-")
        default = field.default_factory() if callable(field.default_factory) else field.default
        unset = default is None or default is dataclasses.MISSING
        shown = "" if unset else "`" + json.dumps(default).strip('"') + "`"
        text = texts[field.name]
        if get_origin(field.type) is Literal:
            text += " One of " + ", ".join(f"`{each}`" for each in get_args(field.type)) + "."
        yield f"| `{flag}` | {shown} | {text} |\n"


def render():
    head = "| Flag | Default | Meaning |\n|---|---|---|\n"
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n{note}\n\n{head}{''.join(rows(kind))}" for title, kind, note in SECTIONS
    )


if __name__ == "__main__":
    PAGE.write_text(render())
    vllm_page.PAGE.write_text(vllm_page.render())
