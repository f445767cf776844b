"""Builds one rank's part of a definition, and reads no more of the checkpoint than it needs."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headrace.models.adapter.definition import Definition
from headrace.models.adapter.split import Split
from headrace.models.adapter.stand_ins import Deferred
from headrace.models.checkpoint import Checkpoint
from headrace.ops.mesh import Mesh
from headrace.quant.sources import MATRICES

HOST = torch.device("cpu")


@dataclass(frozen=True)
class PartDefinition(Definition):
    """The models that it makes are cut before they reach the device. Each has its `split`."""

    mesh: Mesh

    def blank(self, dtype: torch.dtype, device: torch.device) -> Any:
        return self._cut(super().blank(dtype, HOST), dtype)  # what is never written takes no memory

    def assemble(self, source: Path | dict[str, Any], dtype: torch.dtype) -> tuple[Any, list[str]]:
        model, spare = super().assemble(source, dtype)
        return self._cut(model, dtype), spare

    def read(self, files: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
        """Given the tensors themselves, transformers would convert and stack them all."""
        state: dict[str, Tensor] = {}
        for name, view in files.views().items():
            if name.rpartition(".")[2] in MATRICES:
                files.check_float(name)
            later = Deferred.of(view.shape, view.dtype, partial(files.view, name))
            state[name] = later if view.ndim > 1 else view.clone()
        model, spare = self.assemble(state, dtype)
        self.warn_of_spare(spare)
        made: dict[int, tuple[Tensor, Tensor]] = {}  # so that tied weights stay tied
        for module in model.modules():
            for name, weight in [*module._parameters.items(), *module._buffers.items()]:
                if isinstance(weight, Deferred) and id(weight) not in made:
                    value = weight.value().to(device, copy=True).contiguous()
                    learned = name in module._parameters
                    made[id(weight)] = weight, nn.Parameter(value, False) if learned else value
                if id(weight) in made:
                    setattr(module, name, made[id(weight)][1])
        return model.to(device)

    def _cut(self, model: Any, dtype: torch.dtype) -> Any:
        model.split = Split(model, self.mesh, dtype)
        return model
