"""Tensors that hold no numbers of their own, so that a definition's code can run on packed weights.

Each stands in for a plain tensor. It follows the operations that only rearrange a matrix, and for
any other it becomes that tensor, for as long as the operation takes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from headrace.models.heap import HEAP
from headrace.ops.layouts import Matrix, stack, tensors_of, unpack

aten: Any = torch.ops.aten

COPIES = (aten.alias, aten.detach, aten.clone)
REARRANGING = (
    aten.stack, aten.cat, aten.transpose, aten.t, aten.permute, aten.slice, aten.select, aten.view,
    aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten._to_copy,
)  # fmt: skip


class StandIn(Tensor):
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        with torch.inference_mode(False):  # an inference tensor cannot be a view of a stand-in
            return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func._schema.is_mutable and isinstance(first, StandIn):
            return first.change(lambda value: func(value, *args[1:], **kwargs))
        if func.overloadpacket in (aten.split, aten.split_with_sizes):
            return _split(*args, **kwargs)
        result = func.decompose(*args, **kwargs)  # inference mode hands composites over whole
        if result is NotImplemented:
            result = cls.follow(func, args, kwargs)
        if result is not None:
            return result
        args, kwargs = tree_map_only(cls, lambda each: each.value(), (args, kwargs))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        with torch.inference_mode(False):  # as in `empty`
            return tree_map_only(Tensor, Tensor.clone, result)

    def change(self, edit: Callable[[Tensor], Tensor]) -> Self:
        raise RuntimeError("a quantized weight cannot be changed in place")

    @classmethod
    def follow(cls, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The stand-in for an operation's result, if there is one."""
        raise NotImplementedError

    def value(self) -> Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


class Deferred(StandIn):
    """A weight that is yet to be read. transformers renames, stacks and joins it meanwhile."""

    make: Callable[[], Tensor]

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, make: Callable[[], Tensor]) -> Self:
        deferred = cls.empty(shape, dtype, torch.device("cpu"))
        deferred.make = make
        return deferred

    def value(self) -> Tensor:
        return self.make()

    def change(self, edit: Callable[[Tensor], Tensor]) -> Self:
        make = self.make
        self.make = lambda: edit(make())
        return self

    @classmethod
    def follow(cls, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        if func.overloadpacket in COPIES:
            return cls.of(args[0].shape, args[0].dtype, args[0].make)
        if func.overloadpacket not in REARRANGING:
            return None
        if func.overloadpacket is aten._to_copy:  # it is made on the device that it is meant for
            first, dtype = args[0], kwargs.get("dtype") or args[0].dtype
            return cls.of(first.shape, dtype, lambda: first.value().to(dtype))

        def make() -> Tensor:
            values = tree_map_only(cls, lambda each: each.value().contiguous(), args)
            return func(*values, **kwargs)

        def outline(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        result = func(*tree_map_only(Tensor, outline, args), **kwargs)
        return cls.of(result.shape, result.dtype, make)


class Folded(StandIn):
    """Matrices, or stacks of them, with their outputs joined. Some of them are quantized."""

    parts: list[Matrix]
    transposed: bool  # whether it shows them as [inputs, outputs]
    sources: frozenset[str]  # the names of the weights that it came from

    @classmethod
    def of(
        cls, parts: list[Matrix], dtype: torch.dtype, sources: frozenset[str], transposed: bool
    ) -> Self:
        (*leading, _, inputs), outputs = parts[0].shape, sum(part.shape[-2] for part in parts)
        shape = (*leading, inputs, outputs) if transposed else (*leading, outputs, inputs)
        first, *_ = [parts[0]] if isinstance(parts[0], Tensor) else tensors_of(parts[0]).values()
        folded = cls.empty(shape, dtype, first.device)
        folded.parts, folded.sources, folded.transposed = parts, sources, transposed
        return folded

    def value(self) -> Tensor:
        HEAP.note(self)
        parts = [unpack(part, self.dtype) for part in self.parts]
        whole = torch.cat(parts, dim=-2) if parts[1:] else parts[0]
        return whole.mT.contiguous() if self.transposed else whole

    @property
    def output_dim(self) -> int:
        return self.ndim - (1 if self.transposed else 2)

    def rows(self, rows: Sequence[int]) -> list[Matrix]:
        """Some outputs, in the order given."""
        starts = [0, *accumulate(part.shape[-2] for part in self.parts)]
        owners = [at for at, part in enumerate(self.parts) for _ in range(part.shape[-2])]
        taken: list[Matrix] = []
        for owner, run in groupby(rows, owners.__getitem__):
            part, wanted = self.parts[owner], [row - starts[owner] for row in run]
            if wanted != list(range(part.shape[-2])):
                part = self._gather(part, torch.tensor(wanted, device=self.device))
            taken.append(part)
        return taken

    def _gather(self, part: Matrix, rows: Tensor) -> Matrix:
        if isinstance(part, Tensor):
            return part.index_select(self.ndim - 2, rows)
        gathered: dict[str, Any] = {
            # As bytes, since not every device indexes float8.
            name: tensor.view(torch.uint8).index_select(self.ndim - 2, rows).view(tensor.dtype)
            if tensor.dtype == torch.float8_e4m3fn
            else tensor.index_select(self.ndim - 2, rows)
            for name, tensor in tensors_of(part).items()
            if name != "order"
        }
        return replace(part, **gathered)

    def _with(self, parts: list[Matrix], flip: bool = False) -> "Folded":
        return Folded.of(parts, self.dtype, self.sources, self.transposed != flip)

    @classmethod
    def follow(cls, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        op, first, rest = func.overloadpacket, args[0], list[Any](args[1:])
        if op in (aten.cat, aten.stack):
            dim = rest[0] if rest else kwargs.get("dim", 0)
            return _cat(first, dim) if op is aten.cat else _stack(first, dim)
        if not isinstance(first, Folded):
            return None
        if op in COPIES or (op is aten._to_copy and _changes_nothing(first, kwargs)):
            return first._with(first.parts)
        last_two = {first.ndim - 2, first.ndim - 1}
        if op is aten.t or (op is aten.transpose and {d % first.ndim for d in rest} == last_two):
            return first._with(first.parts, flip=True)
        if op is aten.permute and [d % first.ndim for d in rest[0]] in ([1, 0], [0, 2, 1]):
            return first._with(first.parts, flip=True)
        if op is aten.slice:
            dim, *bounds = rest + [0, None, None, 1][len(rest) :]
            return first._slice(dim % first.ndim, slice(*bounds))
        if op is aten.index and first.output_dim == 0 and len(rest[0]) == 1:
            (rows,) = rest[0]
            if rows.ndim == 1 and len(rows) and rows.dtype in (torch.int32, torch.int64):
                return first._with(first.rows(rows.tolist()))
        return None

    def _slice(self, dim: int, run: slice) -> Tensor | None:
        chosen = range(self.shape[dim])[run]
        if len(chosen) == self.shape[dim]:
            return self._with(self.parts)
        if chosen and dim == self.output_dim:
            return self._with(self.rows(chosen))
        if chosen and dim == self.ndim - 3:
            return self._with([_experts(part, run) for part in self.parts])
        return None


def _split(tensor: Tensor, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-tensor.shape[dim] // sizes)
    return [aten.slice(tensor, dim, *run) for run in pairwise([0, *accumulate(sizes)])]


def _experts(part: Matrix, run: slice) -> Matrix:
    if isinstance(part, Tensor):
        return part[run]
    return replace(part, **{name: tensor[run] for name, tensor in tensors_of(part).items()})


def _changes_nothing(folded: Folded, options: dict[str, Any]) -> bool:
    return all(options.get(name) in (None, getattr(folded, name)) for name in ("dtype", "device"))


def _sources(tensors: Sequence[Tensor]) -> frozenset[str]:
    return frozenset().union(*(getattr(each, "sources", ()) for each in tensors))


def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor | None:
    lead = next(each for each in tensors if isinstance(each, Folded))
    parts: list[Matrix] = []
    for each in tensors:
        if each.dtype != lead.dtype or dim % lead.ndim != lead.output_dim:
            return None
        if not isinstance(each, Folded):
            parts.append((each.mT if lead.transposed else each).contiguous())
        elif each.transposed == lead.transposed:
            parts += each.parts
        else:
            return None
    return Folded.of(parts, lead.dtype, _sources(tensors), lead.transposed)


def _stack(tensors: Sequence[Any], dim: int) -> Tensor | None:
    lead = tensors[0]
    if dim != 0 or lead.ndim != 2 or not all(isinstance(each, Folded) for each in tensors):
        return None
    if any((len(t.parts), t.transposed) != (len(lead.parts), lead.transposed) for t in tensors):
        return None
    stacks: list[Any] = [stack(same) for same in zip(*(t.parts for t in tensors), strict=True)]
    if any(each is None for each in stacks):
        return None
    return Folded.of(stacks, lead.dtype, _sources(tensors), lead.transposed)
