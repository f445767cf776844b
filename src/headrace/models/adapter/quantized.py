"""Builds a definition around packed weights, one at a time, and sends them to the quantized ops."""

import logging
import re
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D

from headrace.errors import StartupError
from headrace.layers.experts import Experts, QuantizedStacks
from headrace.layers.linear import QuantizedProduct
from headrace.models.adapter.definition import Definition
from headrace.models.adapter.experts import stacked_experts
from headrace.models.adapter.recognize import PROBE_ROWS, agree
from headrace.models.adapter.stand_ins import Deferred, Folded
from headrace.models.checkpoint import DUMMY_BOUND, Checkpoint
from headrace.ops.contracts import OP_NAMES, Ops
from headrace.ops.experts import ExpertWeights, Routes
from headrace.ops.quantized import QuantizedExperts
from headrace.quant.choice import Quantization
from headrace.quant.rounding import quantize
from headrace.quant.sources import MATRICES, PackedWeights

logger = logging.getLogger(__name__)

ROUTERS = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")  # rounding would change choices
QUANTIZING = re.compile(r"(scale|zero|g_idx|qweight|qdata)[^.]*$")
OWNER = re.compile(r"(\.\d+)\..*|\.[^.]*$")  # leaves a tensor's layer, or else its module
NOTABLE_SHARE = 0.1  # norms, biases and routers come to less


class FoldedOps(Ops):
    """A platform's ops, whose linear layers and experts also take `Folded` weights."""

    def __init__(self, inner: Ops) -> None:
        self._inner = inner
        self.packed: set[str] = set()  # the names of the weights that have stayed quantized
        for name in set(OP_NAMES) - set(vars(FoldedOps)):
            setattr(self, name, getattr(inner, name))

    def pack_linear(self, matrix: Tensor, bias: Tensor | None) -> Any:
        if not isinstance(matrix, Folded):
            return self._inner.pack_linear(matrix, bias)
        if matrix.transposed or all(isinstance(part, Tensor) for part in matrix.parts):
            return self._inner.pack_linear(matrix.value(), bias)
        self.packed |= matrix.sources
        return QuantizedProduct(self._inner, matrix.parts, bias, matrix.dtype)

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        return weight(x) if isinstance(weight, QuantizedProduct) else self._inner.linear(x, weight)

    def gated_linear(self, x: Tensor, weight: Any) -> Tensor:
        if isinstance(weight, QuantizedProduct):
            return weight(x, gated=True)
        return self._inner.gated_linear(x, weight)

    def pack_experts(self, weights: ExpertWeights) -> Any:
        gate_up, down = weights.gate_up, weights.down
        if isinstance(gate_up, Folded) and isinstance(down, Folded):
            inner = down.shape[-1]
            stacks: list[Any] = []
            if not (gate_up.transposed or down.transposed):
                stacks = gate_up.rows(range(inner)) + gate_up.rows(range(inner, 2 * inner))
                stacks += down.parts
            if len(stacks) == 3 and not any(isinstance(each, Tensor) for each in stacks):
                self.packed |= gate_up.sources | down.sources
                packed = QuantizedExperts._make([*stacks, *weights[2:]])
                return Experts(self._inner, QuantizedStacks(packed, down.dtype))
        return self._inner.pack_experts(
            weights._replace(gate_up=_plain(gate_up), down=_plain(down))
        )

    def run_experts(
        self, x: Tensor, routes: Routes, weights: Any, shared: Tensor | None = None
    ) -> Tensor:
        if isinstance(weights, Experts):
            return weights(x, routes, shared)
        return self._inner.run_experts(x, routes, weights, shared)

    def project_experts(self, x: Tensor, experts: Tensor, weights: Any, down: bool) -> Tensor:
        if isinstance(weights, Experts):
            return weights.project(x, experts, down)
        return self._inner.project_experts(x, experts, weights, down)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.value() if isinstance(tensor, Folded) else tensor


def _is_linear_by_another_name(module: Any) -> bool:
    """Such as Falcon's, whose only difference is in how it rounds."""
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear:
        return False
    if not module.state_dict().keys() <= {"weight", "bias"}:
        return False
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    width = module.in_features
    made = {"weight": draw(PROBE_ROWS, width)}
    made |= {} if module.bias is None else {"bias": draw(PROBE_ROWS)}
    x = draw(PROBE_ROWS, width) * torch.logspace(-3, 4, PROBE_ROWS)[:, None]
    try:
        return agree(F.linear(x, **made), functional_call(module, made, (x,)))
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False


class QuantizedLoading:
    """Makes the definition with `load` or `dummy`. Rewire it with `ops`, and then call `settle`."""

    def __init__(
        self,
        definition: Definition,
        quantization: Quantization,
        ops: Ops,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._definition, self._quantization = definition, quantization
        self._dtype, self._device, self.ops = dtype, device, FoldedOps(ops)
        self._quantized: set[str] = set()

    def load(self, paths: list[Path], progress: bool) -> Any:
        with closing(Checkpoint(paths, self._dtype, self._device, progress)) as files:
            packed = None
            if self._quantization.format is not None:
                packed = PackedWeights(files, self._quantization.format, self._dtype)
            model, spare = self._definition.assemble(self._state(files, packed), self._dtype)
            spare = sorted(packed.excuse(spare) if packed else spare)
            modules = dict(model.named_modules())
            # Whole layers may be spare, such as those that predict further tokens.
            inside = (name for name in spare if OWNER.sub(r"\1", name) in modules)
            if packed and (needed := next(filter(QUANTIZING.search, inside), None)):
                raise StartupError(
                    f"The checkpoint holds {needed}, which has no place in its format or in "
                    f"{self._definition.name}. Use a checkpoint in another format."
                )
            self._definition.warn_of_spare(spare)
            return self._fill(model)

    def dummy(self) -> Any:
        generator = torch.Generator(self._device).manual_seed(0)

        def draw(shape: torch.Size, dtype: torch.dtype) -> Tensor:
            weight = torch.empty(shape, dtype=dtype, device=self._device)
            return weight.uniform_(-DUMMY_BOUND, DUMMY_BOUND, generator=generator)

        def defer(module: nn.Module, name: str, weight: Any) -> Any:
            if weight is None or isinstance(weight, Deferred) or not weight.is_floating_point():
                return None
            make = partial(draw, weight.shape, weight.dtype)
            return nn.Parameter(Deferred.of(weight.shape, weight.dtype, make), requires_grad=False)

        with register_module_parameter_registration_hook(defer):
            model = self._definition.blank(self._dtype, self._device)
        return self._fill(model)

    def settle(self, *models: nn.Module | None) -> None:
        """Unpack the weights that the definition's own code still reads."""
        for module in (each for model in models if model is not None for each in model.modules()):
            for held in (module._parameters, vars(module)):
                for name, weight in held.items():
                    if isinstance(weight, Folded):
                        self.ops.packed -= weight.sources
                        held[name] = nn.Parameter(weight.value(), requires_grad=False)
        if unpacked := sorted(self._quantized - self.ops.packed):
            logger.warning(
                "%d of %d quantized weights are held unpacked, because %s reads them in its own "
                "way. One is %s",
                len(unpacked), len(self._quantized), self._definition.name, unpacked[0],
            )  # fmt: skip

    def _state(self, files: Checkpoint, packed: PackedWeights | None) -> dict[str, Tensor]:
        """The checkpoint as it would be if plain. No matrix is read yet."""
        state: dict[str, Tensor] = {}
        plain = set(files.shapes)
        if packed is not None:
            form = packed.format
            for name, stored in packed.matrices.items():
                plain -= {stored.key(part) for part in form.parts}
                *leading, outputs, inputs = form.shape(stored)
                shape = (inputs, outputs) if form.transposed else (outputs, inputs)
                make = partial(self._read_packed, packed, name)
                state[name] = Deferred.of((*leading, *shape), self._dtype, make)
        for name in plain:
            if name.rpartition(".")[2] in MATRICES:
                files.check_float(name)
            if len(files.shapes[name]) < 2:
                state[name] = files.view(name).clone()  # no longer a view of the file
            else:
                make = partial(files.read_stored, name)
                state[name] = Deferred.of(files.shapes[name], files.dtype_of(name), make)
        return state

    def _read_packed(self, packed: PackedWeights, name: str) -> Tensor:
        self._quantized.add(name)
        layout = packed.format.read(packed.matrices[name])
        return Folded.of([layout], self._dtype, frozenset([name]), packed.format.transposed)

    def _fill(self, model: Any) -> Any:
        """Make each deferred weight. It stays packed only in a module that may be rewired."""
        experts = stacked_experts(model, static=False)
        body = {*model.get_decoder().modules()} - {model.get_output_embeddings()}
        rounding = self._quantization.format is None
        made: dict[int, tuple[Tensor, Tensor]] = {}  # so that tied weights stay tied
        for path, module in model.named_modules():
            if _is_linear_by_another_name(module):
                module.__class__ = nn.Linear
            transposed = None  # unless the module's matrices can stay packed
            if (module in experts and module.has_gate) or type(module) in (nn.Linear, Conv1D):
                transposed = getattr(module, "is_transposed", type(module) is Conv1D)
            rounds = rounding and module in body and not ROUTERS.search(path)
            for name, weight in [*module._parameters.items(), *module._buffers.items()]:
                if isinstance(weight, Deferred) and id(weight) not in made:
                    value = weight.value()
                    if transposed is None or name not in MATRICES:
                        value = _plain(value)
                    elif rounds and value.dtype == self._dtype:
                        value = self._round(f"{path}.{name}", value, transposed)
                    value = value.contiguous()
                    if name in module._parameters:
                        value = nn.Parameter(value, requires_grad=False)
                    made[id(weight)] = weight, value
                if id(weight) in made:
                    setattr(module, name, made[id(weight)][1])
        if rounding:
            self._report_rounding(body)
        return model.to(self._device)

    def _report_rounding(self, body: set[nn.Module]) -> None:
        name, method = self._definition.name, self._quantization.element
        if not self._quantized:
            raise StartupError(f"quantization={method!r} fits no weight of {name}. Leave it out.")
        layers = (module for module in body if not isinstance(module, nn.Embedding))
        weights = [weight for module in layers for weight in module.parameters(recurse=False)]
        plain = sum(weight.numel() for weight in weights if not isinstance(weight, Folded))
        if (share := plain / sum(weight.numel() for weight in weights)) > NOTABLE_SHARE:
            logger.warning("%s cannot take %s in %.0f%% of its weights", name, method, 100 * share)

    def _round(self, name: str, weight: Tensor, transposed: bool) -> Tensor:
        layout = quantize(weight.mT if transposed else weight, self._quantization.element)
        if isinstance(layout, Tensor):
            return weight
        self._quantized.add(name)
        return Folded.of([layout], self._dtype, frozenset([name]), transposed)
