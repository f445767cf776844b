"""Finds a model's faults before it loads, and so before another is stopped for it."""

from collections.abc import Sequence
from pathlib import Path

from headrace.api.openai.lora import read_module
from headrace.config.catalog import Entry
from headrace.config.engine import EngineConfig
from headrace.config.speculation import check_speculation
from headrace.errors import StartupError
from headrace.models.files import METADATA, read_json, read_model_config
from headrace.models.gguf.source import fetch_model, is_gguf


def adapter_names(entry: Entry) -> list[str]:
    return [read_module(each)[0] for each in entry.server.lora_modules]


def check_entries(entries: Sequence[Entry]) -> None:
    taken: set[str] = set()
    for entry in entries:
        for name in [*dict.fromkeys(entry.names), *adapter_names(entry)]:
            if name in taken:
                raise StartupError(f"Two models are named {name}. Give another served_model_name.")
            taken.add(name)
        if entry.server.lora_modules and not entry.engine.enable_lora:
            raise StartupError(f"{entry.names[0]} has lora_modules, so it needs enable_lora.")
        check_speculation(entry.engine)


def check_files(entry: Entry) -> None:
    if (least := _least_weights(entry.engine) * entry.engine.data_parallel_size) > entry.memory:
        raise StartupError(
            f"It can never fit. Its weights take at least {least:,} bytes, and it may have "
            f"{entry.memory:,}. Raise max_memory_bytes or memory_budget_bytes."
        )


def _least_weights(config: EngineConfig) -> int:
    """A lower bound, from files that are small or at hand. It is 0 if they do not say."""
    if is_gguf(config.model):
        return _size(Path(config.model).expanduser())
    folder = fetch_model(config, METADATA)
    model = read_model_config(folder, config.hf_overrides)
    if config.hf_overrides:  # they may leave layers out
        return 0
    index = read_json(folder / "model.safetensors.index.json").get("metadata")
    total = index.get("total_size") if isinstance(index, dict) else None
    stored = total if isinstance(total, int) else _size(folder / "model.safetensors")
    narrow = "16" in str(model.get("dtype") or model.get("torch_dtype"))
    halved = not narrow and config.dtype not in ("float32", "float")
    return stored // (2 if halved else 1) // (4 if config.quantization else 1)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
