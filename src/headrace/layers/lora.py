"""Where a model's layers take LoRA deltas, and the device memory that holds the adapters."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.ops.contracts import Ops
from headrace.ops.lora import ALIGNMENT, LoraWeights
from headrace.protocol.lora import Adaptable

WHOLE = slice(None)


class Part(NamedTuple):
    """What this rank holds of one matrix."""

    matrix: Adaptable
    rows: slice | list[int] = WHOLE
    columns: slice = WHOLE
    held: slice = WHOLE  # of a stack's experts

    @property
    def experts(self) -> range:
        return range(max(1, self.matrix.experts))[self.held]

    @property
    def outputs(self) -> int:
        rows = self.rows
        return len(range(self.matrix.outputs)[rows] if isinstance(rows, slice) else rows)

    @property
    def inputs(self) -> int:
        return len(range(self.matrix.inputs)[self.columns])

    def elements(self, rank: int) -> int:
        """The room that its factors take in a place."""
        size = len(self.experts) * rank * (self.inputs + self.outputs)
        return -(-size // ALIGNMENT) * ALIGNMENT


class Site:
    """A linear layer whose outputs are those of `parts`, joined."""

    weights: LoraWeights

    def __init__(self, bank: "Bank", parts: Sequence[Part]) -> None:
        self.bank, self.parts = bank, parts

    @property
    def active(self) -> bool:
        """Whether this step has adapters. If not, the layer keeps to its fused op."""
        return self.bank.token_places is not None

    def add(self, y: Tensor, x: Tensor, plan: Any = None) -> Tensor:
        """`y` with its deltas. With no plan, `x` has a row for each token of the step."""
        bank = self.bank
        if plan is None:
            assert bank.token_places is not None and len(x) == len(bank.token_places)
            plan = bank.plan
        return bank.ops.add_lora(y.contiguous(), x.contiguous(), plan, self.weights)


class ExpertSites(NamedTuple):
    gate_up: Site
    down: Site

    def plan(self, experts: Tensor) -> Any:
        """For both sites, from the [tokens, top_k] experts that were chosen."""
        bank, count = self.down.bank, self.down.weights.experts
        assert bank.token_places is not None
        places = bank.token_places[:, None]
        groups = torch.where((places >= 0) & (experts < count), places * count + experts, -1)
        return bank.ops.plan_lora(groups.flatten().int(), len(bank.pool) * count)


class Bank:
    """Layers list their sites as they are built. `allocate` then makes the places.

    An adapter lies packed in its place, with a table of where each part is. So it arrives in two
    copies, and the kernels read only its own ranks and layers, whatever the most that would fit.
    """

    pool: Tensor  # [places, elements]
    table: Tensor  # [places, parts, 2], as `LoraWeights.table`

    def __init__(self, ops: Ops, only: Collection[str] = ()) -> None:
        """`only` names the projections that adapters may change, if not all."""
        self.ops, self._only = ops, only
        self._sites: list[Site] = []
        self.elsewhere: list[Adaptable] = []  # what the other stages of a pipeline hold
        self.token_places: Tensor | None = None  # [tokens] int32, -1 where there is no adapter
        self.plan: Any = None

    @property
    def parts(self) -> list[Part]:
        """In the order of the table."""
        return [part for site in self._sites for part in site.parts]

    @property
    def adaptable(self) -> list[Adaptable]:
        own = (part.matrix for part in self.parts if self._allows(part))
        return [*dict.fromkeys([*own, *self.elsewhere])]

    def clear(self) -> None:
        self._sites.clear()

    def site(self, parts: Sequence[Part]) -> Site | None:
        return self._list(parts) if any(map(self._allows, parts)) else None

    def expert_sites(
        self, stack: Adaptable, quantized: bool, held: slice = WHOLE, inner: slice = WHOLE
    ) -> ExpertSites | None:
        """`stack` has the experts' own name, and the sizes of one's gate projection."""

        def named(name: str, outputs: int, inputs: int) -> Adaptable:
            layout = stack.experts, stack.transposed, stack.interleaved
            return Adaptable(f"{stack.name}.{name}_proj", outputs, inputs, *layout)

        first = [
            Part(named(name, stack.outputs, stack.inputs), inner, WHOLE, held)
            for name in ("gate", "up")
        ]
        second = [Part(named("down", stack.inputs, stack.outputs), WHOLE, inner, held)]
        kind = "quantized_experts" if quantized else "experts"
        if not any(map(self._allows, first + second)) or not _can_project(self.ops, kind):
            return None
        return ExpertSites(self._list(first), self._list(second))

    def place_elements(self, max_rank: int) -> int:
        return sum(part.elements(max_rank) for part in self.parts if self._allows(part))

    def allocate(
        self, places: int, max_rank: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.pool = torch.empty(places, self.place_elements(max_rank), dtype=dtype, device=device)
        self.table = torch.zeros(places, len(self.parts), 2, dtype=torch.int64, device=device)
        tables = self.table.split([len(site.parts) for site in self._sites], dim=1)
        for site, table in zip(self._sites, tables, strict=True):
            edges = (0, *accumulate(part.outputs for part in site.parts))
            experts = len(site.parts[0].experts)
            site.weights = LoraWeights(self.pool, table, edges, max_rank, experts)

    @contextmanager
    def adapting(self, token_places: Tensor) -> Iterator[None]:
        """Wraps a forward pass. Its tokens are sorted once, for all linear layers."""
        self.plan = self.ops.plan_lora(token_places, len(self.pool))
        self.token_places = token_places
        try:
            yield
        finally:
            self.token_places = self.plan = None

    def _list(self, parts: Sequence[Part]) -> Site:
        self._sites.append(site := Site(self, parts))
        return site

    def _allows(self, part: Part) -> bool:
        name = part.matrix.name
        return not self._only or any(f".{name}".endswith(f".{end}") for end in self._only)


def _can_project(ops: Ops, kind: str) -> bool:
    """A plugin may pack experts in its own way, and not know of the op that adapters need."""
    spaces = map(vars, (ops, *type(ops).__mro__))
    nearest = next(space for space in spaces if {f"pack_{kind}", f"project_{kind}"} & space.keys())
    return f"project_{kind}" in nearest
