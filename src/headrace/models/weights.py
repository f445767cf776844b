"""Where a model's weights come from: safetensors, a GGUF file, or random numbers."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.layers.build import WeightSource
from headrace.models.checkpoint import Checkpoint, DummyWeights, find_weights
from headrace.models.families import DecoderSpec
from headrace.models.gguf.folder import read_manifest, refuse_changed
from headrace.models.gguf.weights import GGUFWeights
from headrace.models.quantization import leftovers, quantized, read_quantization, weight_bytes
from headrace.ops.mesh import Mesh


class Weights:
    """Nothing is downloaded before `open`."""

    def __init__(self, config: EngineConfig, folder: Path, dtype: torch.dtype) -> None:
        self._config, self._folder, self._dtype = config, folder, dtype
        self.quantization, self.gguf = read_quantization(config, folder), read_manifest(folder)

    @property
    def plain(self) -> bool:
        return not (self.quantization or self.gguf)

    def least_bytes(self, spec: DecoderSpec) -> int:
        if self.gguf:
            return self.gguf.loaded_bytes(self._dtype.itemsize)
        tables = spec.vocab_size * spec.hidden_size * (2 - spec.tie_word_embeddings)
        return weight_bytes(self.quantization, spec.parameters, tables, self._dtype)

    @contextmanager
    def open(self, device: torch.device, depth: int | None, mesh: Mesh) -> Iterator[WeightSource]:
        """Some rank must have read every tensor by the end, but those of layers past `depth`."""
        config, dtype = self._config, self._dtype
        spare = partial(_is_spare, depth)
        if config.load_format == "dummy":
            yield quantized(DummyWeights(dtype, device), self.quantization, dtype)
        elif self.gguf:
            refuse_changed(self._folder, self.gguf)
            with closing(GGUFWeights(self.gguf, dtype, device, shows_progress(config))) as blocks:
                yield blocks
            refuse_leftovers(_unread_by_all(blocks.unread, mesh), spare)
        else:
            with open_checkpoint(config, self._folder, dtype, device) as checkpoint:
                yield (source := quantized(checkpoint, self.quantization, dtype))
                refuse_leftovers(_unread_by_all(leftovers(checkpoint, source), mesh), spare)


def shows_progress(config: EngineConfig) -> bool:
    return config.log_level in ("debug", "info")


def open_checkpoint(
    config: EngineConfig, folder: Path, dtype: torch.dtype, device: torch.device
) -> closing[Checkpoint]:
    """The model's safetensors files, downloaded if need be."""
    progress = shows_progress(config)
    return closing(Checkpoint(find_weights(config, folder, progress), dtype, device, progress))


def _unread_by_all(names: set[str], mesh: Mesh) -> set[str]:
    return set.intersection(*mesh.exchange(names, set[str]))


def _is_spare(depth: int | None, name: str) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    cut_off = layer is not None and depth is not None and int(layer[1]) >= depth
    return cut_off or name.endswith("rotary_emb.inv_freq")


def refuse_leftovers(names: Iterable[str], is_spare: Callable[[str], object]) -> None:
    """A tensor that nothing read would mean wrong answers, given in silence."""
    for name in sorted(names):
        if not is_spare(name):
            raise StartupError(
                f"The checkpoint holds {name}, which its architecture does not use. "
                "Check that config.json belongs to these weights."
            )
