"""Leaves a definition with one rank's part of it, and joins that part to the others'.

A part is rewired by itself, as though it were a whole model: every comparison on the way is with
its own modules. So ranks are `linked` only to compute logits, before that and after it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headrace.layers.embedding import VocabularyPart
from headrace.layers.experts import expert_places
from headrace.models.adapter import experts
from headrace.models.adapter.context import UnfitError
from headrace.models.adapter.fused import Block, GatedMLP, RotaryAttention
from headrace.models.adapter.head import output_projection
from headrace.models.adapter.model import Rewired
from headrace.models.adapter.sublayers import find_sublayers, keep
from headrace.models.adapter.trace import swap
from headrace.ops.mesh import Mesh

STUB_ROWS = 64  # of the embedding or the head, in a stage that has no use for it


def find_layers(model: Any) -> nn.ModuleList:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise UnfitError("it has no one list of layers")


class Absent(nn.Module):
    """In the place of another stage's layer. Those next to this stage's own cross to it."""

    def __init__(self, cross: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self._cross = cross

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._cross(hidden_states) if self._cross else hidden_states


class Split:
    """Cuts `model` as it is made. Marks that it leaves pass to the modules that replace theirs."""

    def __init__(self, model: Any, mesh: Mesh, dtype: torch.dtype) -> None:
        self._model, self._mesh, self._dtype, self._linked = model, mesh, dtype, False
        layers = find_layers(model)
        own = mesh.stage.layers(len(layers))
        ends = {own.start - 1: self._receive, own.stop: self._send}
        swap(model, {old: Absent(ends.get(at)) for at, old in enumerate(layers) if at not in own})
        for sublayer in list(find_sublayers(layers)) if mesh.shard.size > 1 else []:
            sublayer.cut(mesh.shard)
            sublayer.module.is_cut = sublayer.last.is_summed = True
        self._cut_vocabulary(model.get_input_embeddings(), output_projection(model))

    @contextmanager
    def linked(self, device: torch.device) -> Iterator[None]:
        """For the definition as transformers runs it."""
        with ExitStack() as hooks:
            hooks.callback(setattr, self, "_linked", False)
            for hook in self._link(device):
                hooks.enter_context(hook)
            yield

    def link(self, model: Rewired, device: torch.device) -> None:
        """For good, once it is rewired. Ranks must agree on the shape of all that they exchange."""
        mesh = self._mesh
        if mesh.stage.count > 1 and model.states is not None:
            raise UnfitError("its state cannot be kept in a pipeline")
        model.obstacle = next(filter(None, mesh.exchange(model.obstacle, str | None)), None)
        model.recordable, model.grouped = model.obstacle is None, mesh.stage.count == 1
        trimming = [each for each in model.modules() if isinstance(each, Block) and each.trims]
        trims = all(mesh.exchange(bool(trimming) or not mesh.stage.last, bool))
        for block in trimming:
            block.trims = trims and mesh.stage.last
        self._link(device)

    def _link(self, device: torch.device) -> list[Any]:
        shard, hooks, self._linked = self._mesh.shard, [], True
        for module in self._model.modules():
            if isinstance(module, GatedMLP | RotaryAttention) and hasattr(module, "is_cut"):
                vars(module)["rows"] = partial(_summed, shard.all_reduce, module.rows)
            elif hasattr(module, "is_summed"):
                hooks.append(module.register_forward_hook(lambda _, x, y: shard.all_reduce(y)))
            if isinstance(module, experts.Experts) and shard.whole_experts:
                places = expert_places(shard, module.stacked.kept.experts, device)
                assert places is not None
                hooks.append(module.register_forward_pre_hook(partial(_renumber, places)))
        return hooks

    def _receive(self, hidden: Tensor) -> Tensor:
        if not self._linked:
            return hidden
        return self._mesh.stage.receive(hidden.new_empty(hidden.shape, dtype=self._dtype))

    def _send(self, hidden: Tensor) -> Tensor:
        if self._linked:
            self._mesh.stage.send(hidden.to(self._dtype))
        return hidden

    def _cut_vocabulary(self, embedding: Any, head: Any) -> None:
        if not isinstance(embedding, nn.Embedding):
            raise UnfitError("its embedding is not a plain table")
        shard, stage, tied = self._mesh.shard, self._mesh.stage, head.weight is embedding.weight
        for module, used in ((embedding, stage.first), (head, stage.last)):
            if used and shard.size == 1:
                continue
            size = len(module.weight)
            part = VocabularyPart(shard, size) if used else None
            for name in dict(module.named_parameters()):
                keep(module, name, 0, part.rows if part else slice(0, min(size, STUB_ROWS)))
            if module is embedding:
                module.padding_idx = None  # which matters only to training
                vars(module)["forward"] = partial(self._embed, module, module.forward, part)
                unscaled = partial(_rows_of, module)  # for a draft head
                vars(module)["unscaled"] = partial(self._embed, module, unscaled, part)
            else:
                module.widen = widen = partial(self._widen, size, part)
                module.register_forward_hook(lambda _, x, logits, widen=widen: widen(logits))
        if tied and stage.count == 1:
            head.weight = embedding.weight

    def _embed(
        self, table: Any, read: Callable[[Tensor], Tensor], part: VocabularyPart | None, ids: Tensor
    ) -> Tensor:
        """Unless it is linked, any row will do."""
        return part.look_up(read, ids) if part and self._linked else read(ids % len(table.weight))

    def _widen(self, size: int, part: VocabularyPart | None, logits: Tensor) -> Tensor:
        if part and self._linked:
            return part.join(logits)
        return logits[..., torch.arange(size, device=logits.device) % logits.shape[-1]]


def _rows_of(table: nn.Embedding, ids: Tensor) -> Tensor:
    return nn.functional.embedding(ids, table.weight)


def _summed(
    sum_up: Callable[[Tensor], Tensor], run: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    return sum_up(run(x))


def _renumber(places: Tensor, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    x, chosen, shares = args
    return x, places[chosen], shares
