"""Cuts a model at its last projection, so that logits are made only for the tokens that need them.

Many models scale, cap or mask their logits afterwards. Whatever is done is noted once, and redone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from headrace.models.adapter.context import Step, Target, UnfitError
from headrace.models.adapter.linears import no_weight, take

Stage = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""A function, and the arguments that it takes after the logits."""


def output_projection(model: Any) -> Any:
    owners = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    projection = next(filter(None, (owner.get_output_embeddings() for owner in owners)), None)
    if not isinstance(projection, nn.Linear):
        raise UnfitError("its logits do not come from a linear layer")
    return projection


class Finish(TorchFunctionMode):
    """Follows the projection's output from one torch function to the next."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.projection = output_projection(model)
        self.stages: list[Stage] = []
        self.logits: Tensor | None = None

    @contextmanager
    def watch(self) -> Iterator["Finish"]:
        def start(module: nn.Module, args: Any, output: Tensor) -> None:
            self.logits = output

        with self.projection.register_forward_hook(start), self:
            yield self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if args and self.logits is not None and args[0] is self.logits:
            if isinstance(result, Tensor):
                self.stages.append((func, args[1:], kwargs or {}))
                self.logits = result
            elif func is Tensor.__setitem__:
                self.stages.append((func, args[1:], {}))
        return result


class Head(nn.Module):
    def __init__(self, finish: Finish, target: Target) -> None:
        super().__init__()
        self._ops, self._stages = target.ops, finish.stages
        self._dtype = finish.projection.weight.dtype
        self._widen = getattr(finish.projection, "widen", None)  # if a rank has only some rows
        plain = type(finish.projection) is nn.Linear
        self._projection: Any = (
            take([finish.projection], target.ops) if plain else finish.projection
        )

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self._dtype)
        if isinstance(self._projection, nn.Module):
            logits = self._projection(hidden)
        else:
            logits = self._ops.linear(hidden, self._projection)
            logits = self._widen(logits) if self._widen else logits
        if not self._stages:
            return logits
        logits = logits[None]
        for func, args, kwargs in self._stages:
            result = func(logits, *args, **kwargs)
            logits = logits if result is None else result
        return logits[0].contiguous()


class Tap(nn.Module):
    """Takes the projection's place: keeps its input, and leaves the model no logits to work on."""

    def __init__(self, step: Step, outputs: int, target: Target) -> None:
        super().__init__()
        self._step, self._outputs = step, outputs
        self.weight = no_weight(target)

    def forward(self, hidden: Tensor) -> Tensor:
        self._step.hidden = hidden.flatten(0, -2)
        return hidden.new_empty(1, 0, self._outputs)
