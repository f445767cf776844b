"""Whether a model fits, and how long its requests may be."""

import torch
from tqdm import tqdm

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.platforms.base import Platform


def describe_bytes(size: int) -> str:
    return tqdm.format_sizeof(max(size, 0), "B")


def cache_dtype(config: EngineConfig, dtype: torch.dtype) -> torch.dtype:
    return dtype if config.kv_cache_dtype == "auto" else torch.float8_e4m3fn


def choose_length(
    config: EngineConfig, platform: Platform, context: int, weights: int, per_token: int
) -> int:
    """Tables are sized by this length, so it stays within what the memory could ever cache.

    `weights` is the bytes that are yet to be loaded, and `per_token` the bytes of cache.
    """
    wanted = config.max_model_len
    if wanted and wanted > context:
        raise StartupError(
            f"max_model_len={wanted} is beyond the model's context of {context} "
            "tokens. Lower it, or set a RoPE scaling through hf_overrides."
        )
    free = platform.free_memory()
    room = (free - weights) // max(1, per_token)
    if room < platform.page_size:
        raise StartupError(
            f"The weights need {describe_bytes(weights)}, and {describe_bytes(free)} is free "
            f"({platform.description}). Use a smaller model or dtype, or {platform.memory_remedy}."
        )
    if wanted and wanted > room:
        raise StartupError(
            f"max_model_len={wanted} needs {describe_bytes(wanted * per_token)} of KV cache, and "
            f"the weights leave {describe_bytes(free - weights)}. Lower it, or leave it out to "
            "take the longest that fits."
        )
    return wanted or platform.mesh.least(min(context, room))
