"""Copies of the target's residual stream, for a drafter that reads it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headrace.errors import StartupError
from headrace.models.decoder import Decoder
from headrace.models.heads.target import target_blocks
from headrace.models.loader import LoadedModel


def tap(model: LoadedModel, layers: tuple[int, ...], tokens: int, device: torch.device) -> Tensor:
    """[tokens, layers * hidden], which each forward pass fills with what enters those blocks."""
    target, blocks = model.module, target_blocks(model.module)
    if not all(0 <= layer < len(blocks) for layer in layers):
        raise StartupError(
            f"This drafter reads layers {list(layers)}, and its target has {len(blocks)}. "
            "Choose one that was trained for this model."
        )
    taps = torch.zeros(tokens, len(layers), target.hidden_size, dtype=model.dtype, device=device)
    for layer, column in zip(layers, taps.unbind(1), strict=True):
        if isinstance(target, Decoder):
            blocks[layer].register_forward_pre_hook(partial(_copy_native, column))
        else:
            hook = partial(_copy_rewired, column, target.step)
            blocks[layer].register_forward_pre_hook(hook, with_kwargs=True)
    return taps.flatten(1)


def _copy_native(column: Tensor, block: nn.Module, arguments: tuple[Any, ...]) -> None:
    _copy_stream(column, *arguments[:2])


def _copy_rewired(
    column: Tensor, step: Any, block: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    x = arguments[0] if arguments else named["hidden_states"]
    if x.shape[:-2] != (1,) or x.shape[-1] != column.shape[1]:
        raise StartupError(
            "This drafter reads one residual stream, and its target has several. "
            "Choose the method suffix or draft_model."
        )
    _copy_stream(column, x[0], step.residual)


def _copy_stream(column: Tensor, x: Tensor, residual: Tensor | None) -> None:
    if residual is None:
        column[: len(x)] = x
    else:
        torch.add(x, residual, out=column[: len(x)])
