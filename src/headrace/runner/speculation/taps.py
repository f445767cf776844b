"""Copies of the target's residual stream, for a drafter that reads it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headrace.errors import StartupError
from headrace.models.decoder import Decoder
from headrace.models.loader import LoadedModel


def tap(model: LoadedModel, layers: tuple[int, ...], tokens: int, device: torch.device) -> Tensor:
    """[tokens, layers * hidden], which each forward pass fills with what enters those blocks."""
    decoder = model.module
    if not isinstance(decoder, Decoder):
        raise StartupError(
            "This drafter reads the layers of its target, which must be of a native family. "
            "Choose the method suffix or draft_model."
        )
    if not all(0 <= layer < len(decoder.blocks) for layer in layers):
        raise StartupError(
            f"This drafter reads layers {list(layers)}, and its target has {len(decoder.blocks)}. "
            "Choose one that was trained for this model."
        )
    taps = torch.zeros(tokens, len(layers), decoder.hidden_size, dtype=model.dtype, device=device)
    for layer, column in zip(layers, taps.unbind(1), strict=True):
        decoder.blocks[layer].register_forward_pre_hook(partial(_copy_stream, column))
    return taps.flatten(1)


def _copy_stream(column: Tensor, block: nn.Module, arguments: tuple[Any, ...]) -> None:
    x, residual, *_ = arguments
    if residual is None:
        column[: len(x)] = x
    else:
        torch.add(x, residual, out=column[: len(x)])
