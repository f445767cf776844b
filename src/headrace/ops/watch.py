"""Watches PyTorch code run, for what a recording of it could not repeat. It works on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These never reach the dispatcher when a tensor is on the host already.
HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu)


class Watcher(TorchDispatchMode):
    """Notes what makes the host wait for a device. A subclass may add to that in `observe`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.problem: str | None = None
        """The first, as the end of "it ..."."""

    def watch(self, work: Callable[[], object]) -> None:
        with _Functions(self), self:
            work()

    def note(self, problem: str) -> None:
        self.problem = self.problem or problem

    def observe(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Called after each operator, until there is a problem. Returns what its caller gets."""
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes two seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.problem:
            return func(*args, **kwargs)
        with self:  # in inference mode, composite operators arrive whole and hide what they do
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        if problem := self._wait(func, args, tensors_in(args, kwargs, result)):
            self.note(f"{problem} ({func.overloadpacket.__name__})")
            return result
        return self.observe(func, args, kwargs, result)

    def _wait(self, func: Any, args: Any, tensors: list[Tensor]) -> str | None:
        here = [x.device.type == self.device.type for x in tensors]
        if not any(here):
            return None
        if func.overloadpacket in INDEXING:
            if any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1])):
                return "indexes by a mask"
        elif VALUE_TAGS.intersection(func.tags):
            return "reads a tensor on the host"
        # A lone number rides along with a launch, unless it is itself what is copied.
        copy = func.overloadpacket in (aten._to_copy, aten.copy_)
        crosses = any(not near and (copy or x.ndim) for x, near in zip(tensors, here, strict=True))
        if crosses or func.overloadpacket is aten.lift_fresh:
            return "copies between the host and the device"
        return None


class _Functions(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in HOST_READS:
            self._watcher.note(f"reads a tensor on the host ({func.__name__})")
        return func(*args, **kwargs or {})


def tensors_in(*values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]
