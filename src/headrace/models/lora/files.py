"""Reads the two files of a PEFT folder, and refuses whatever is more than plain LoRA."""

import hashlib
import math
import os
import re
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from headrace.errors import HeadraceError

CONFIG, WEIGHTS, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
ITEM_SIZES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
LONGEST_JSON = 100 << 20
CHUNK = 1 << 22

# peft names each variant's switch use_* or *_config. These change nothing once training is over.
HARMLESS = {"use_rslora", "eva_config", "runtime_config", "megatron_config", "velora_config"}
# Their names alone say nothing: it is `init_lora_weights` that puts them to use.
HARMLESS |= {"loftq_config", "corda_config", "astra_config", "lora_ga_config"}
VARIANTS = {"lora_bias", "layer_replication", "alora_invocation_tokens", "trainable_token_indices"}
REWRITES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

Count = Annotated[int, Meta(ge=0)]


class AdapterError(HeadraceError):
    """The message completes "The adapter cannot be used: ..."."""


class Config(Struct):
    """The entries of adapter_config.json that we act on, with peft's defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None
    base_model_name_or_path: str | None = None
    peft_version: str | None = None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, module, self.r)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        if rank < 1:
            raise AdapterError(f"{CONFIG} gives {module} a rank of {rank}")
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


class Stored(Struct):
    """A tensor's entry in the header of a safetensors file."""

    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class Saved(NamedTuple):
    key: bytes  # a hash of the very bytes that the rest was read from
    config: Config
    tensors: dict[str, Stored]
    data: memoryview  # what `data_offsets` count in, if it was asked for


def read_saved(folder: Path, keep_data: bool = False) -> Saved:
    """The file is read and not mapped, since a training run may be writing it."""
    try:
        with _open(folder / CONFIG) as file:
            text = file.read(LONGEST_JSON)
        config = _read_config(text)
        if (folder / PICKLED).exists() and not (folder / WEIGHTS).exists():
            raise AdapterError(f"{PICKLED} is a pickle, which can run code. Save it as {WEIGHTS}")
        with _open(folder / WEIGHTS) as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if length > min(size - 8, LONGEST_JSON):
                raise AdapterError(f"{WEIGHTS} is cut short, or is not a safetensors file")
            header = file.read(length)
            tensors = _read_header(header, size - 8 - length)
            digest = hashlib.sha256(hashlib.sha256(text).digest() + header)
            room = memoryview(np.empty(size - 8 - length if keep_data else CHUNK, np.uint8).data)
            done = 0
            while count := file.readinto(room[done : done + CHUNK]):
                digest.update(room[done : done + count])
                done += count * keep_data
    except OSError as error:
        raise AdapterError(f"it cannot be read ({error.strerror})") from None
    return Saved(digest.digest(), config, tensors, room[:done])


def _open(path: Path) -> BufferedReader:
    if not path.is_file():  # a pipe would never open
        raise AdapterError(f"it has no {path.name}")
    return path.open("rb")


def _read_config(text: bytes) -> Config:
    try:
        entries = msgspec.json.decode(text, type=dict[str, Any])
        config = msgspec.convert(entries, Config)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise AdapterError(f"{CONFIG} is not valid ({error})") from None
    if (kind := entries.get("peft_type", "LORA")) != "LORA":
        raise AdapterError(f"its peft_type is {kind}, and only LORA is supported")
    for name, value in entries.items():
        switch = name.startswith("use_") or name.endswith("_config") or name in VARIANTS
        if switch and value and name not in HARMLESS:
            raise AdapterError(f"it sets {name}, which is not supported. Merge it into the model")
    if str(start := entries.get("init_lora_weights")).lower().startswith(REWRITES_BASE):
        raise AdapterError(
            f"init_lora_weights={start!r} changes the base weights. Have peft convert it to plain "
            "LoRA, with path_initial_model_for_weight_conversion"
        )
    return config


def _read_header(header: bytes, size: int) -> dict[str, Stored]:
    try:
        entries = msgspec.json.decode(header, type=dict[str, Any])
        entries.pop("__metadata__", None)
        tensors = msgspec.convert(entries, dict[str, Stored])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise AdapterError(f"{WEIGHTS} is not a safetensors file ({error})") from None
    for name, stored in tensors.items():
        first, stop = stored.data_offsets
        if stored.dtype not in ITEM_SIZES:
            raise AdapterError(f"{name} is stored as {stored.dtype}, which is not supported")
        if stop > size or stop - first != math.prod(stored.shape) * ITEM_SIZES[stored.dtype]:
            raise AdapterError(f"{WEIGHTS} is cut short or damaged, at {name}")
    return tensors


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """The first pattern that matches the module's name from a dot to its end."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise AdapterError(f"the pattern {pattern!r} is not valid ({error})") from None
    return default
