"""What a layer is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from headrace.layers.lora import Bank
from headrace.ops.contracts import Ops
from headrace.ops.layouts import Matrix
from headrace.ops.mesh import Shard, Stage

Index = tuple[slice, ...]


class WeightSource(Protocol):
    def read(
        self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Part of a tensor whose whole has `shape`, on the device, in the model's type or this."""
        ...

    def __contains__(self, name: str) -> bool: ...


@runtime_checkable
class QuantizedSource(WeightSource, Protocol):
    """A source in which some matrices are quantized. `read` gives those unpacked."""

    dtype: torch.dtype  # the model's

    def read_matrix(self, name: str, shape: tuple[int, ...], index: Index) -> Matrix:
        """As `read`, for a matrix or a stack of them, which stays packed if it is quantized."""
        ...


@dataclass(frozen=True)
class Build:
    """The ops and weights for one part of a model. `build / "mlp"` is that of its child "mlp"."""

    ops: Ops
    weights: WeightSource
    device: torch.device
    shard: Shard = field(default_factory=Shard)
    prefix: str = ""
    layers: Mapping[type["Layer"], type["Layer"]] = field(default_factory=dict)
    stage: Stage = field(default_factory=Stage)
    lora: Bank | None = None  # where layers list what adapters may change

    def __truediv__(self, name: str | int) -> "Build":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(
        self, name: str, *shape: int, index: Index = (), dtype: torch.dtype | None = None
    ) -> Tensor:
        return self.weights.read(self.prefix + name, shape, index, dtype)

    def read_matrix(self, name: str, *shape: int, index: Index = ()) -> Matrix:
        """For a linear layer or for experts, which can run on a quantized matrix."""
        if isinstance(self.weights, QuantizedSource):
            return self.weights.read_matrix(self.prefix + name, shape, index)
        return self.read(name, *shape, index=index)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the inputs that quantized matrices are packed for."""
        assert isinstance(self.weights, QuantizedSource)
        return self.weights.dtype


class Layer(nn.Module):
    """A module that is made from a `Build`, whose `layers` may name a subclass to make instead."""

    def __new__(cls, build: Build | None = None, *args: Any, **kwargs: Any) -> Self:
        # `copy` and `pickle` call this with no arguments.
        chosen: Any = cls if build is None else build.layers.get(cls, cls)
        return super().__new__(chosen)
