"""The models of a server that has several: the entries of `models` in its config file."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.config.checking import build_settings
from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig
from headrace.errors import StartupError

CATALOG_SETTINGS = ("memory_budget_bytes", "model_idle_timeout", "model_wait_timeout")
SERVER_KEYS = ("served_model_name", "lora_modules", "model_idle_timeout")
ENTRY_KINDS: dict[str, Any] = {
    **{f.name: f.type for f in dataclasses.fields(EngineConfig) if not f.name.startswith("log_")},
    **{f.name: f.type for f in dataclasses.fields(ServerConfig) if f.name in SERVER_KEYS},
    "resident": bool,
}


@dataclass(frozen=True)
class Entry:
    engine: EngineConfig
    server: ServerConfig
    """The server's settings, with those that are this model's own."""
    memory: int
    resident: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return self.server.served_model_name or (self.engine.model,)


def read_catalog(
    server: ServerConfig, engine: EngineConfig, models: Sequence[Mapping[str, Any]]
) -> list[Entry]:
    """What an entry leaves out comes from `server` and `engine`."""
    if engine.model or server.served_model_name or server.lora_modules:
        raise StartupError("With models, give model, served_model_name and lora_modules in each.")
    if server.allowed_lora_path:
        raise StartupError("allowed_lora_path does not work with models. List lora_modules.")
    if (budget := server.memory_budget_bytes) is None:
        raise StartupError("models needs memory_budget_bytes, the memory that they share.")
    kept = sum(_memory(each, engine) or 0 for each in models if each.get("resident"))
    entries = []
    for each in models:
        given, resident = dict(each), bool(each.get("resident"))
        given.pop("resident", None)
        own = dataclasses.replace(server, **{k: given.pop(k) for k in SERVER_KEYS if k in given})
        if resident and not _memory(each, engine):
            raise StartupError(f"{each['model']} is resident, so it needs max_memory_bytes.")
        memory = _memory(each, engine) or max(1, budget - kept)
        if (others := kept - memory * resident) + memory > budget:
            beside = f", of which resident models keep {others:,}" if others else ""
            raise StartupError(
                f"{each['model']} can never fit. Its max_memory_bytes is {memory:,}, and "
                f"memory_budget_bytes is {budget:,}{beside}."
            )
        settings = build_settings(EngineConfig, vars(engine) | given | {"max_memory_bytes": memory})
        entries.append(Entry(settings, own, memory, resident))
    return entries


def _memory(given: Mapping[str, Any], engine: EngineConfig) -> int | None:
    memory: int | None = given.get("max_memory_bytes", engine.max_memory_bytes)
    return memory
