"""Writes docs/settings.md from the dataclasses that declare the settings. Run by `make docs`."""

import ast
import dataclasses
import inspect
import json
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from headrace.bench.workload import Sweep, Workload
from headrace.cli.chat import ChatConfig
from headrace.cli.run_batch import BatchConfig
from headrace.cli.target import Remote
from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig

PAGE = Path(__file__).parents[2] / "docs/settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by `make docs` from the settings' dataclasses. Edit those. -->

A setting that is on or off has two flags, such as `--enforce-eager` and `--no-enforce-eager`.
A value out of range is refused by name before anything loads.
"""
SECTIONS = [
    (
        "Engine",
        EngineConfig,
        "Flags of `serve`, `run-batch` and `verify`, and of `chat` and `bench` when they load a"
        " model. Each\nis also a keyword argument of `LLM` and"
        " `AsyncLLM`: `--max-model-len 512` is `max_model_len=512`.",
    ),
    ("Server", ServerConfig, "Flags of `serve`."),
    ("Client", Remote, "Flags of `chat` and `bench`."),
    ("Chat", ChatConfig, "Flags of `chat`."),
    ("Batch", BatchConfig, "Flags of `run-batch`. `-i` and `-o` are short for the first two."),
    ("Workload", Workload, "Flags of `bench`, which also has `--json` and `--plot FILE`."),
    ("Sweep", Sweep, "Flags of `bench`."),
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
