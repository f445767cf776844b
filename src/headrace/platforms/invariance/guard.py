"""Watches a model's arithmetic, so that whatever may depend on the batch is replaced or refused."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.errors import StartupError
from headrace.ops.contracts import OP_NAMES, Ops
from headrace.platforms.invariance import substitutes

aten = torch.ops.aten
MOVES = (
    "_to_copy _unsafe_view cat clone constant_pad_nd copy embedding empty_like fill flip full_like "
    "gather index index_copy index_put index_select masked_fill new_empty new_full new_ones "
    "new_zeros ones_like repeat roll stack where zero zeros_like"
)
# Rounded correctly, or else computed one way for every element.
EXACT = (
    "abs add amax amin clamp clamp_max clamp_min cos div eq erf exp ge gt le log lt maximum "
    "minimum mul ne neg relu rsub sin sqrt sub tanh"
)
SAFE = {*MOVES.split(), *EXACT.split(), "native_layer_norm"}  # which takes each row by itself
REDUCTIONS = {aten.sum.dim_IntList: substitutes.total, aten.mean.dim: substitutes.mean}

Product = Callable[[Tensor, Tensor], Tensor]


def refusal(what: str) -> StartupError:
    return StartupError(f"deterministic=True does not work with {what}.")


class Guard(TorchDispatchMode):
    """Our kernels do not pass through PyTorch, so what arrives here is everything else.

    Of our ops, a model may call those that are `held`. `product` stands in for `torch.bmm`.
    """

    def __init__(self, held: Collection[str], product: Product) -> None:
        super().__init__()
        self._held, self._product = held, product
        self.reset()

    def reset(self) -> None:
        """Begin on a model."""
        self._inside, self._watching = False, True
        self._sizes: set[tuple[int, ...]] = set()  # of what the substitutes have summed over
        self._learning, self._needed = True, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes two seconds

    def enclose(self, ops: Ops) -> None:
        """Make the ops that are not held refuse a call from the model."""
        for name in set(OP_NAMES).difference(self._held):
            setattr(ops, name, self._barred(name, getattr(ops, name)))

    def around(self, part: Callable[..., Any], last: bool = False) -> Callable[..., Any]:
        """A part of the model, watched. The `last` part ends a step."""

        @wraps(part)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._inside = True
            try:
                with self if self._watching else nullcontext():
                    return part(*args, **kwargs)
            finally:
                self._inside, self._learning = False, self._learning and not last

        return watched

    def settle(self) -> None:
        """Every kind of step has run. If none needed a substitute, stop paying for the watch."""
        self._watching = self._needed

    def _barred(self, name: str, op: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(op)
        def barred(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                raise refusal(f"this model on this device: {name} may depend on the batch")
            return op(*args, **kwargs)

        return barred

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, composite operators arrive whole and hide what they do
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        name = func.overloadpacket.__name__.rstrip("_")
        reals = any(each.is_floating_point() and each.numel() for each in tensors)
        if not reals or func.is_view or name in SAFE or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if torch.Tag.pointwise in func.tags and not tensors[0].is_cpu:
            return func(*args, **kwargs)
        self._needed = True
        if torch.Tag.pointwise in func.tags and len(tensors) == 1 and not func._schema.is_mutable:
            return func(substitutes.scattered(args[0]), *args[1:], **kwargs)
        return self._substitute(func, args, kwargs)

    def _substitute(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in REDUCTIONS and len(args[1] or ()) == 1:
            self._sums_over(func, args[0].shape[args[1][0]])
            return REDUCTIONS[func](*args, **kwargs)
        if func is aten._softmax.default:
            self._sums_over(func, args[0].shape[args[1]])
            return substitutes.softmax(*args)
        if func is aten.topk.default:
            return substitutes.topk(*args)
        if func.overloadpacket in (aten.bmm, aten.mm, aten.addmm) and set(kwargs) <= {"out"}:
            *bias, left, right = args
            self._sums_over(func, *right.shape)
            stacked = left.ndim == 3
            result = (
                self._product(left, right) if stacked else self._product(left[None], right[None])[0]
            )
            result = result + bias[0] if bias else result
            return kwargs["out"].copy_(result) if kwargs else result
        raise refusal(
            f"this model: PyTorch's {func.overloadpacket.__name__} may depend on the batch"
        )

    def _sums_over(self, func: Any, *size: int) -> None:
        """A size that the first step did not have follows the batch, and so would the sum."""
        if self._learning:
            self._sizes.add(size)
        elif size not in self._sizes:
            raise refusal(f"this model: its {func.overloadpacket.__name__} runs across tokens")
