"""Gives a rewired model's linear layers and experts their LoRA sites."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor, nn

from headrace.layers.lora import Bank, Part, Site
from headrace.models.adapter.kept import Kept
from headrace.models.adapter.trace import Trace
from headrace.ops.contracts import OP_NAMES, Ops
from headrace.protocol.lora import Adaptable

ONE_EXPERT = re.compile(r"experts?[._]\d")  # it is given some of the tokens, in any order


class Adapted(NamedTuple):
    weight: Any
    site: Site


def _listed(part: Part) -> Sequence[int]:
    return range(part.matrix.outputs)[part.rows] if isinstance(part.rows, slice) else part.rows


class AdaptableOps(Ops):
    """A platform's ops, whose linear layers also take `Adapted` weights."""

    def __init__(self, inner: Ops, bank: Bank, definition: nn.Module) -> None:
        self._inner, self.bank = inner, bank
        bank.clear()  # of an earlier attempt at rewiring
        self._paths = {module: name for name, module in definition.named_modules()}
        self.names: dict[nn.Module, str] = {}  # of the modules that can take a delta
        for name in set(OP_NAMES) - set(vars(AdaptableOps)):
            setattr(self, name, getattr(inner, name))

    def admit(self, modules: Iterable[nn.Module]) -> None:
        """These are known to take one row for each token."""
        self.names |= {module: self._paths[module] for module in modules if module in self._paths}

    def notice(self, trace: Trace, tokens: int) -> None:
        """A delta goes by the row, so a module must be called with one row for each token."""
        for module, calls in trace.calls.items():
            name = self._paths.get(getattr(module, "stacked", module))
            inputs = [call.input for call in calls]
            rows = {x.shape[:-1].numel() if isinstance(x, Tensor) else 0 for x in inputs}
            if name and rows == {tokens} and not ONE_EXPERT.search(name):
                self.names[module] = name
        self._paths.clear()  # or the modules that are replaced would keep their weights

    def adapt(
        self, weight: Any, linears: Sequence[tuple[nn.Module, Any]], rows: Tensor | None
    ) -> Any:
        """`weight` has `rows`, or all, of these layers joined. Each comes with its shape."""
        if not all(linear in self.names for linear, _ in linears):
            return weight
        parts = []
        for linear, shape in linears:
            kept: Any = getattr(linear, "kept", Kept(*shape))
            matrix = Adaptable(self.names[linear], kept.outputs, kept.inputs)
            parts.append(Part(matrix, kept.rows, kept.columns))
        if rows is not None:
            joined = [(part, row) for part in parts for row in _listed(part)]
            runs = groupby((joined[row] for row in rows.tolist()), lambda pair: pair[0])
            parts = [part._replace(rows=[row for _, row in run]) for part, run in runs]
        return Adapted(weight, site) if (site := self.bank.site(parts)) else weight

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        if not isinstance(weight, Adapted):
            return self._inner.linear(x, weight)
        y = self._inner.linear(x, weight.weight)
        return weight.site.add(y, x) if weight.site.active else y

    def gated_linear(self, x: Tensor, weight: Any) -> Tensor:
        if not isinstance(weight, Adapted):
            return self._inner.gated_linear(x, weight)
        if weight.site.active:
            return self._inner.silu_and_mul(self.linear(x, weight))
        return self._inner.gated_linear(x, weight.weight)
