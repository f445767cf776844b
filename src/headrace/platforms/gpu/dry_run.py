"""Runs code to learn which Triton kernels it launches, without launching any."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import JITFunction

INDEX_NAMES = ("index", "indices")  # what PyTorch's schemas call an argument that is looked up


@contextmanager
def dry_run(found: Callable[[Callable[[], object]], object]) -> Iterator[None]:
    """`found` is given, once for each variant of a kernel, a function that compiles it."""
    run, seen = JITFunction.run, set[tuple[int, str]]()
    device = triton.runtime.driver.active.get_current_device()

    def note(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        bind = kernel.device_caches[device][-1]
        variant = id(kernel), repr(bind(*args, **options)[1:])
        if variant not in seen:
            seen.add(variant)
            found(partial(run, kernel, *args, grid=grid, warmup=True, **options))

    JITFunction.run = note
    try:
        with Blanks():
            yield
    finally:
        JITFunction.run = run


class Blanks(TorchDispatchMode):
    """Makes it safe for PyTorch's ops to read what no kernel has written.

    An index out of range would end the process's use of the device. So new memory holds zeros, and
    every lookup is of element 0.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        for place, argument in enumerate(op._schema.arguments):
            if argument.name in INDEX_NAMES and not argument.is_out:
                if place < len(args):
                    args[place] = tree_map_only(Tensor, _first, args[place])
                elif argument.name in kwargs:
                    kwargs[argument.name] = tree_map_only(Tensor, _first, kwargs[argument.name])
        result = op(*args, **kwargs)
        return result.zero_() if "empty" in op._schema.name else result


def _first(index: Tensor) -> Tensor:
    return index if index.dtype is torch.bool else torch.zeros_like(index)
