"""What the layers that we put into a model share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.contracts import Ops


class UnfitError(Exception):
    """The model cannot run by the route being tried. The message completes "because ..."."""


@dataclass(frozen=True)
class Target:
    """Where and how a model is to run."""

    ops: Ops
    device: torch.device
    dtype: torch.dtype
    page_size: int
    records_graphs: bool
    deterministic: bool = False


class Step:
    """The step being run. Not every definition passes arguments down, so ours go around them."""

    batch: Batch
    keep: Tensor | None = None  # the tokens whose hidden states are wanted, until they are picked
    residual: Tensor | None = None  # what a block left for the next norm to add to its output
    hidden: Tensor | None = None  # what reached the head
