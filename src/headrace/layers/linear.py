"""Linear layers, split across ranks by their outputs or by their inputs."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.layers.build import Build, Layer
from headrace.layers.lora import Part, Site
from headrace.ops.contracts import Ops
from headrace.ops.layouts import Matrix
from headrace.ops.quantized import QuantizedWeight
from headrace.protocol.lora import Adaptable


class Projection(NamedTuple):
    """One matrix of a checkpoint. Its outputs are `units` groups of `width`, never split inside."""

    name: str
    units: int
    width: int = 1


class QuantizedProduct:
    """Matrices of one input, with their outputs joined. A checkpoint may have left some plain."""

    def __init__(
        self, ops: Ops, matrices: Sequence[Matrix], bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self._ops = ops
        self._runs: list[tuple[bool, Any]] = []  # whether each is plain, and its packed weight
        done = 0
        for plain, run in groupby(matrices, lambda matrix: isinstance(matrix, Tensor)):
            parts: list[Any] = list(run)
            rows = slice(done, done + sum(part.shape[0] for part in parts))
            offset, done = None if bias is None else bias[rows], rows.stop
            if plain:
                packed = ops.pack_linear(torch.cat(parts), offset)
            else:
                packed = ops.pack_quantized(QuantizedWeight(parts, offset), dtype)
            self._runs.append((plain, packed))

    def __call__(self, x: Tensor, gated: bool = False) -> Tensor:
        ops = self._ops
        if len(self._runs) == 1:
            return ops.quantized_linear(x, self._runs[0][1], gated)
        pieces = [(ops.linear if plain else ops.quantized_linear)(x, w) for plain, w in self._runs]
        joined = torch.cat(pieces, dim=-1)
        return ops.silu_and_mul(joined) if gated else joined


class Linear(Layer):
    """Given several matrices, it joins their outputs."""

    lora: Site | None = None

    def __init__(
        self, build: Build, matrix: Matrix | list[Matrix], bias: Tensor | None = None
    ) -> None:
        super().__init__()
        self.ops = build.ops
        parts: list[Any] = matrix if isinstance(matrix, list) else [matrix]
        self.quantized: QuantizedProduct | None = None
        if all(isinstance(part, Tensor) for part in parts):
            self.weight = self.ops.pack_linear(torch.cat(parts) if parts[1:] else parts[0], bias)
        else:
            self.quantized = QuantizedProduct(self.ops, parts, bias, build.dtype)

    def forward(self, x: Tensor) -> Tensor:
        y = self.ops.linear(x, self.weight) if self.quantized is None else self.quantized(x)
        return self.lora.add(y, x) if self.lora is not None and self.lora.active else y


class ColumnLinear(Linear):
    """Projections of one input, joined into one matrix. Each rank computes some outputs."""

    def __init__(self, build: Build, inputs: int, parts: list[Projection], bias: bool) -> None:
        matrices, biases, adaptable = [], [], []
        for name, units, width in parts:
            outputs, index = units * width, (build.shard.part(units, width),)
            matrices.append(build.read_matrix(f"{name}.weight", outputs, inputs, index=index))
            adaptable.append(Part(Adaptable(build.prefix + name, outputs, inputs), *index))
            if bias:
                biases.append(build.read(f"{name}.bias", outputs, index=index))
        super().__init__(build, matrices, torch.cat(biases) if bias else None)
        self.lora = build.lora.site(adaptable) if build.lora else None


class GatedLinear(ColumnLinear):
    """A gate and an up projection, with the activation between them."""

    def forward(self, x: Tensor) -> Tensor:
        if self.lora is not None and self.lora.active:
            return self.ops.silu_and_mul(super().forward(x))
        if self.quantized is not None:
            return self.quantized(x, gated=True)
        return self.ops.gated_linear(x, self.weight)


class RowLinear(Linear):
    """Each rank holds some of the inputs; their partial outputs are summed."""

    def __init__(self, build: Build, inputs: int, outputs: int, bias: bool) -> None:
        index = (slice(None), build.shard.part(inputs))
        matrix = build.read_matrix("weight", outputs, inputs, index=index)
        offset = build.read("bias", outputs) if bias else None
        super().__init__(build, matrix, offset if build.shard.rank == 0 else None)
        self.all_reduce = build.shard.all_reduce
        if build.lora:  # a rank's delta is part of its partial output
            whole = Adaptable(build.prefix.removesuffix("."), outputs, inputs)
            self.lora = build.lora.site([Part(whole, *index)])

    def forward(self, x: Tensor) -> Tensor:
        return self.all_reduce(super().forward(x))
