"""Puts a model under the guard of `deterministic`, or says why it cannot be."""

from collections.abc import Callable

from torch import nn

from headrace.models.base import Model
from headrace.platforms.invariance.guard import Guard, refusal


def watch(model: Model, guard: Guard) -> None:
    if model.pools:
        raise refusal("pooling models")
    if model.largest_media() is not None:
        raise refusal("models that take images or sound, whose encoders run in batches")
    if model.stateful_layers() or model.request_state is not None:
        raise refusal("models with recurrent state, whose scans follow the chunks of a prompt")
    if not all(layer.attends for layer in model.attention_layers()):
        raise refusal("sparse attention")
    if not model.recordable:
        raise refusal("this model, which reads values from the batch to choose what to compute")
    guard.reset()
    vars(model)["forward"] = guard.around(model.forward)
    if isinstance(model.head, nn.Module):
        vars(model.head)["forward"] = guard.around(model.head.forward, last=True)
    else:
        model.head = guard.around(model.head, last=True)


def settle(guard: Guard, try_out: Callable[[list[int]], None], longest: int) -> None:
    """Show the guard steps of several sizes, so that what it refuses is refused at start-up."""
    for count in (3, 2, 1):
        try_out([min(count, longest)])
    guard.settle()
