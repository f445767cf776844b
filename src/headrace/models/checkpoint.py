"""Sources of weights: safetensors files, or random numbers."""

import json
import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.layers.build import Index
from headrace.models.files import fetch, read_json
from headrace.models.heap import HEAP
from headrace.models.reading import Extent, reader_for

FLOAT_TYPES = {"F64", "F32", "F16", "BF16"}
DUMMY_BOUND = 1e-3
LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?=\.)")  # the first number in a name
WeightMap = Annotated[dict[str, str], msgspec.Meta(min_length=1)]


def find_weights(config: EngineConfig, folder: Path, progress: bool) -> list[Path]:
    """The model's safetensors files, downloaded from the commit that `folder` came from."""
    names = _weight_files(folder)
    if not all((folder / name).exists() for name in names):
        folder = fetch(config.model, names, folder.name, config.download_dir, progress)
    for name in names:
        if not (folder / name).exists():
            raise StartupError(
                f"{config.model} has no {name}. Only safetensors weights are read: if the model "
                "has them, download it again, online and without HF_HUB_OFFLINE."
            )
    return [folder / name for name in names]


def _weight_files(folder: Path) -> list[str]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():  # an index beside the whole is left from before
        return [whole.name]
    try:
        shards = msgspec.convert(read_json(index).get("weight_map"), WeightMap)
    except msgspec.ValidationError:
        raise StartupError(f"{index} has no usable weight_map. Download it again.") from None
    return sorted(set(shards.values()))


class Checkpoint:
    """Reads tensors, or the parts that are asked for, straight to the device.

    Layers are built one after another and alike, so each read foretells one of the next layer.
    """

    def __init__(
        self, paths: list[Path], dtype: torch.dtype, device: torch.device, progress: bool
    ) -> None:
        self._dtype, self._device = dtype, device
        self._slices: dict[str, Any] = {}
        self._files: dict[str, Any] = {}
        self._extents: dict[str, Extent] = {}
        self._viewed: dict[int, str] = {}  # by address
        self._open, self._reader = ExitStack(), reader_for(device)
        self.metadata: dict[str, str] = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt")
                self._extents |= self._locate(path)
            except (SafetensorError, OSError) as error:
                self._open.close()
                raise StartupError(
                    f"{path} is damaged or incomplete ({error}). "
                    f"Delete {path.resolve()} and download it again."
                ) from None
            self._slices |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            self._files |= dict.fromkeys(file.keys(), file)
            self.metadata |= file.metadata() or {}
        self.shapes = {name: tuple(part.get_shape()) for name, part in self._slices.items()}
        self.unread = set(self._slices)
        total = sum(map(self._size, self._slices))
        self._progress = tqdm(
            desc="Loading weights", total=total, unit="B", unit_scale=True, disable=not progress
        )

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    def stored_type(self, name: str) -> str:
        return self._slices[name].get_dtype()

    def is_float(self, name: str) -> bool:
        return self.stored_type(name) in FLOAT_TYPES

    def dtype_of(self, name: str) -> torch.dtype:
        return self._files[name].get_tensor(name).dtype  # a view, which reads nothing

    def check_float(self, name: str) -> None:
        if not self.is_float(name):
            raise StartupError(
                f"Tensor {name} is stored as {self.stored_type(name)}, and no quantization_config "
                "in config.json accounts for that. Mend it, or use an unquantized checkpoint."
            )

    def view(self, name: str) -> Tensor:
        """The tensor as it is stored, which may share memory with the file."""
        self._count(name)
        return self._mapped(name)

    def views(self) -> dict[str, Tensor]:
        """Every tensor, with nothing read yet. Keep them while `bring` is in use."""
        views = {name: self._mapped(name) for name in self.shapes}
        self._viewed = {view.data_ptr(): name for name, view in views.items()}
        return views

    def bring(self, tensor: Tensor) -> Tensor:
        """A copy on the device, which is read from its file if it is one of `views`."""
        name = self._viewed.get(tensor.data_ptr())
        if name is None or tensor.nbytes != self._extents[name].size:
            return tensor.to(self._device, copy=True)
        return self._fetch(name, tensor, 0)

    def read_stored(self, name: str) -> Tensor:
        return self._fetch(name, self._mapped(name), 0)

    def read(
        self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype | None = None
    ) -> Tensor:
        if name not in self._slices:
            raise StartupError(
                f"The checkpoint has no tensor {name}. It is incomplete, or does not belong to "
                "this config.json."
            )
        stored = self._slices[name]
        self.check_float(name)
        if tuple(stored.get_shape()) != shape:
            raise StartupError(
                f"Tensor {name} has shape {stored.get_shape()}, where config.json implies "
                f"{list(shape)}. Check config.json and hf_overrides."
            )
        whole = self._mapped(name)
        part = whole[index]
        offset = int(part.storage_offset() - whole.storage_offset()) * whole.element_size()
        return self._fetch(name, part, offset).to(dtype or self._dtype).contiguous()

    def close(self) -> None:
        self._progress.close()
        self._slices.clear()
        self._files.clear()
        if self._reader:
            self._reader.close()
        self._open.close()

    def _locate(self, path: Path) -> dict[str, Extent]:
        """Where the tensors lie, which safetensors has checked but does not tell."""
        file = self._open.enter_context(path.open("rb"))
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        spans = ((name, *entry["data_offsets"]) for name, entry in entries.items())
        return {name: Extent(file.fileno(), 8 + length + at, end - at) for name, at, end in spans}

    def _mapped(self, name: str) -> Tensor:
        try:
            return self._files[name].get_tensor(name)
        except (SafetensorError, RuntimeError) as error:
            raise StartupError(f"Tensor {name} cannot be read ({error}).") from None

    def _fetch(self, name: str, part: Tensor, offset: int) -> Tensor:
        """`part` of a mapped tensor, `offset` bytes into it.

        Always a copy, so that the model outlives any later change to the file.
        """
        self._count(name)
        if self._reader is None:
            HEAP.note(part)
        if not (self._reader and part.is_contiguous() and part.numel()):
            return part.to(self._device, copy=True)
        copy, whole = torch.empty_like(part, device=self._device), self._extents[name]
        try:
            extent = Extent(whole.file, whole.start + offset, part.nbytes)
            self._reader.read(extent, copy.as_strided([copy.numel()], [1]).view(torch.uint8))
        except OSError as error:
            raise StartupError(f"Tensor {name} cannot be read ({error}).") from None
        following = LAYER_NUMBER.sub(lambda number: str(int(number[0]) + 1), name, count=1)
        if following in self.unread and (alike := self._extents[following]).size == whole.size:
            self._reader.expect(Extent(alike.file, alike.start + offset, part.nbytes))
        return copy

    def _count(self, name: str) -> None:
        if name in self.unread:
            self.unread.remove(name)
            self._progress.update(self._size(name))

    def _size(self, name: str) -> int:
        """For the progress bar, which counts floats at the size that they are loaded at."""
        itemsize = {"I32": 4, "I64": 8}.get(self.stored_type(name), 1)
        itemsize = self._dtype.itemsize if self.is_float(name) else itemsize
        return math.prod(self.shapes[name]) * itemsize


class DummyWeights:
    """Small random weights, for measuring speed with no checkpoint."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False

    def read(
        self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype | None = None
    ) -> Tensor:
        part = torch.empty(shape, device="meta")[index]
        tensor = torch.empty(part.shape, dtype=dtype or self._dtype, device=self._device)
        return tensor.uniform_(-DUMMY_BOUND, DUMMY_BOUND, generator=self._generator)
