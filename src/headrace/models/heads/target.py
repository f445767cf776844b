"""What a head borrows from its target, and the vocabulary that it may have of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headrace.errors import StartupError
from headrace.layers.build import Build
from headrace.layers.embedding import row_reader
from headrace.models.base import Model
from headrace.models.decoder import Decoder
from headrace.models.families import DecoderSpec
from headrace.models.heads.blocks import holds, read_linear

EMBEDDING = "embed_tokens.weight"
COMPARED_ROWS = 8192


class Target(NamedTuple):
    vocab_size: int
    hidden_size: int
    depth: int
    max_length: int
    embed: Callable[[Tensor], Tensor]  # with no scale, as heads are trained
    head: Callable[[Tensor], Tensor]


def describe_target(model: Model, max_length: int) -> Target:
    embed: Callable[[Tensor], Tensor]
    if isinstance(model, Decoder):
        embed = model.embed
    else:
        embed = table = _definition(model).get_input_embeddings()
        if isinstance(table, nn.Embedding) and type(table.weight) is nn.Parameter:
            embed = partial(F.embedding, weight=table.weight.detach())
        embed = getattr(table, "unscaled", embed)  # if this rank has only some of its rows
    depth = len(target_blocks(model))
    return Target(model.vocab_size, model.hidden_size, depth, max_length, embed, model.head)


def target_blocks(model: Model) -> nn.ModuleList:
    if isinstance(model, Decoder):
        return model.blocks
    blocks = getattr(_definition(model).get_decoder(), "layers", None)
    if not isinstance(blocks, nn.ModuleList):
        raise StartupError("Its target does not keep its blocks in a list called layers.")
    return blocks


def _definition(model: Model) -> Any:
    if (definition := getattr(model, "definition", None)) is None:
        raise StartupError("Its target is a plugin's model, whose layers cannot be reached.")
    return definition


class Vocabulary(nn.Module):
    """A head's embedding and output layer, each the target's unless the checkpoint has its own."""

    def __init__(
        self, build: Build, spec: DecoderSpec, target: Target, drafted: int | None = None
    ) -> None:
        """`drafted` is how many tokens the head can draft, if not all."""
        super().__init__()
        self.size, hidden = target.vocab_size, spec.hidden_size
        if spec.vocab_size != self.size:
            raise StartupError(
                f"It has a vocabulary of {spec.vocab_size} tokens, and its target one of "
                f"{self.size}. Choose a head that was trained for this model."
            )
        alike, drafted = hidden == target.hidden_size, drafted or self.size
        self.embed, self._head, self._ids = target.embed, target.head, None
        if holds(build, EMBEDDING) or not alike:
            own = row_reader(build, build.read_matrix(EMBEDDING, self.size, hidden))
            # Most hold a copy of the target's, which is as large as the rest of the head or more.
            runs = torch.arange(self.size, dtype=torch.int32, device=build.device)
            if not all(own(ids).equal(target.embed(ids)) for ids in runs.split(COMPARED_ROWS)):
                self.embed = own
        if holds(build, "lm_head.weight") or drafted != self.size or not alike:
            self._head = read_linear(build / "lm_head", hidden, drafted)
        if holds(build, "d2t") or drafted != self.size:
            self._ids = self._read_ids(build, drafted)

    def _read_ids(self, build: Build, drafted: int) -> Tensor:
        """`d2t` holds how far each of the head's tokens is from its id in the target."""
        ids = build.read("d2t", drafted, dtype=torch.int64)
        ids += torch.arange(drafted, device=build.device)
        if ids.min() < 0 or ids.max() >= self.size or len(ids.unique()) < drafted:
            raise StartupError(
                "Its tensor d2t does not lead to distinct tokens of the target's vocabulary."
            )
        return ids

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary, with -inf for the tokens that the head lacks."""
        logits = self._head(hidden)
        if self._ids is None:
            return logits
        whole = logits.new_full((len(logits), self.size), -torch.inf)
        return whole.index_copy_(1, self._ids, logits)
