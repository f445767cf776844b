"""From a folder to a head on the device."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.layers.build import Build, Index
from headrace.models.checkpoint import Checkpoint, DummyWeights, find_weights
from headrace.models.files import read_model_config
from headrace.models.gguf.folder import read_manifest
from headrace.models.heads.base import Head
from headrace.models.heads.config import read_head_config
from headrace.models.heads.dflash import DFlash
from headrace.models.heads.eagle import Eagle, Eagle3
from headrace.models.heads.mtp import find_mtp
from headrace.models.heads.target import Target
from headrace.models.quantization import leftovers, quantized, read_quantization
from headrace.models.weights import shows_progress
from headrace.platforms.base import Platform

KINDS: dict[str, Callable[..., Head]] = {"eagle": Eagle, "eagle3": Eagle3, "dflash": DFlash}
# What only training reads; an MTP head's copies of the target's tables, and its later layers.
UNUSED = re.compile(
    r"t2d$|verifier_(norm|lm_head)\.|.*rotary_emb\.inv_freq$|mtp\.layers\.[1-9]"
    r"|(model\.layers\.\d+|mtp)\.(embed_tokens|shared_head\.head)\."
)


class _HeadCheckpoint(Checkpoint):
    def read(
        self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype | None = None
    ) -> Tensor:
        """It also reads whole tensors of integers."""
        if dtype != torch.int64 or self.shapes.get(name) != shape:
            return super().read(name, shape, index, dtype)
        return self.read_stored(name).long()


class _DummyHead(DummyWeights):
    def read(
        self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype | None = None
    ) -> Tensor:
        if dtype != torch.int64:
            return super().read(name, shape, index, dtype)
        return torch.zeros(shape, dtype=dtype, device=self._device)


def load_head(
    method: str,
    config: EngineConfig,
    folder: Path,
    platform: Platform,
    target: Target,
    dtype: torch.dtype,
) -> Head:
    """`config` and `folder` are those of the checkpoint that holds the head."""
    if read_manifest(folder):
        raise StartupError("A head is read from safetensors, and not from GGUF.")
    stored, prefix = read_model_config(folder, config.hf_overrides), ""
    make: Callable[[Build, Target], Head]
    if method == "mtp":
        prefix, make = find_mtp(stored)
    else:
        spec, options = read_head_config(stored, method)
        make = lambda build, target: KINDS[method](build, spec, options, target)  # noqa: E731

    quantization, device = read_quantization(config, folder), platform.device
    build = Build(platform.ops, _DummyHead(dtype, device), device, prefix=prefix)
    if config.load_format == "dummy":
        return make(replace(build, weights=quantized(build.weights, quantization, dtype)), target)
    paths = find_weights(config, folder, shows_progress(config))
    with closing(_HeadCheckpoint(paths, dtype, device, progress=False)) as checkpoint:
        if not any(name.startswith(prefix) for name in checkpoint.shapes):
            raise StartupError(
                f"It has no tensors under {prefix}*, as many converted checkpoints drop them. "
                "Set the model of speculative_config to the original, or choose another method."
            )
        source = quantized(checkpoint, quantization, dtype)
        head = make(replace(build, weights=source), target)
        for name in sorted(leftovers(checkpoint, source)):
            if name.startswith(prefix) and not UNUSED.match(name):
                raise StartupError(
                    f"It holds {name}, which a head of the method {method} does not use. "
                    "It may be a later variant, which is not supported."
                )
    return head
