"""The attention, MLPs and experts of a definition, and how ranks cut their weights.

Each is known by the names that transformers gives its parts, and a rank that has its cut computes a
part of its output. What is not known stays whole. `split_check` shows whether the names told true.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headrace.models.adapter.experts import stacked_experts
from headrace.models.adapter.kept import Kept, KeptExperts
from headrace.models.adapter.stand_ins import Deferred, Folded
from headrace.models.splitting import Extent, expert_extent
from headrace.ops.mesh import Shard
from headrace.quant.slicing import cut

QUERIES = {"q_proj", "q_b_proj", "qkv_proj", "query_key_value"}
BY_HEAD = (QUERIES - {"qkv_proj"}) | {"kv_b_proj", "gate_proj", "g_proj", "q_gate_proj"}
BY_KV_HEAD = {"k_proj", "v_proj"}
ATTENTION_OUTPUTS = {"o_proj", "out_proj", "dense"}
HEAD_COUNTS = ("num_heads", "num_attention_heads")
MLP_INPUTS = {"gate_proj", "up_proj", "gate_up_proj", "fc1", "c_fc", "w1", "w3", "dense_h_to_4h"}
MLP_OUTPUTS = {"down_proj", "fc2", "c_proj", "w2", "dense_4h_to_h"}


class Sublayer:
    """The ranks' outputs of `last` are to be summed."""

    module: Any
    last: Any

    def extents(self, shard: Shard) -> list[Extent]:
        raise NotImplementedError

    def cut(self, shard: Shard) -> None:
        raise NotImplementedError


class Attention(Sublayer):
    def __init__(self, module: Any, last: nn.Linear, width: int) -> None:
        self.module, self.last = module, last
        stated = (getattr(module, name, None) for name in HEAD_COUNTS)
        self._heads = next(filter(None, stated), last.in_features // width)
        self._kv_heads = max(1, self._heads // getattr(module, "num_key_value_groups", 1))

    def extents(self, shard: Shard) -> list[Extent]:
        kv_heads = Extent("key and value heads", self._kv_heads, copied=True)
        return [Extent("attention heads", self._heads), kv_heads]

    def cut(self, shard: Shard) -> None:
        module, heads, kv_heads = self.module, self._heads, self._kv_heads
        own = dict.fromkeys(HEAD_COUNTS, heads // shard.size)
        own["num_key_value_heads"] = max(1, kv_heads // shard.size)
        own["num_key_value_groups"] = own["num_heads"] // own["num_key_value_heads"]
        for name, linear in _linears(module).items():
            if name in BY_HEAD | BY_KV_HEAD:
                _cut_outputs(linear, shard, heads if name in BY_HEAD else kv_heads)
            elif name == "qkv_proj":
                _cut_outputs(linear, shard, heads, kv_heads, kv_heads)
                module.config = copy.copy(module.config)  # from which it learns where keys begin
                module.config.num_attention_heads = own["num_heads"]
        if isinstance(getattr(module, "sinks", None), Tensor):
            keep(module, "sinks", 0, shard.part(heads))
        _cut_inputs(self.last, shard)
        vars(module).update({name: own[name] for name in own.keys() & vars(module).keys()})


class MLP(Sublayer):
    def __init__(self, module: nn.Module, last: nn.Linear) -> None:
        self.module, self.last = module, last

    def extents(self, shard: Shard) -> list[Extent]:
        return [Extent("columns of an MLP", self.last.in_features)]

    def cut(self, shard: Shard) -> None:
        inner = self.last.in_features
        for linear in _linears(self.module).values():
            if linear is not self.last:
                _cut_outputs(linear, shard, *[inner] * (linear.out_features // inner))
        _cut_inputs(self.last, shard)


class Experts(Sublayer):
    def __init__(self, module: Any) -> None:
        self.module = self.last = module
        self._rows, self._columns = (2, 1) if module.is_transposed else (1, 2)
        self._count, self._inner = len(module.down_proj), module.down_proj.shape[self._columns]

    def extents(self, shard: Shard) -> list[Extent]:
        return [expert_extent(shard, self._count, self._inner)]

    def cut(self, shard: Shard) -> None:
        module, inner = self.module, self._inner
        held, part = shard.of_experts(self._count, inner)
        module.kept = KeptExperts(self._count, inner, held, part)
        if shard.whole_experts:
            for name in dict(module.named_parameters()):
                keep(module, name, 0, held)
            module.num_experts = held.stop - held.start
            module.register_forward_pre_hook(partial(_choose_among, held))
            return
        name, runs = "up_proj", [part]
        if module.has_gate:
            joined = getattr(module, "is_concatenated", True)  # or else gate and up alternate
            name, runs = "gate_up_proj", _runs(shard, [inner] * 2, 1)
            runs = runs if joined else [shard.part(inner, 2)]
        keep(module, name, self._rows, *runs)
        keep(module, "down_proj", self._columns, part)
        if module.has_bias:
            keep(module, f"{name}_bias", 1, *runs)
            _add_once(module, "down_proj_bias", shard)


def _choose_among(held: slice, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """For transformers' own code, which needs experts that exist. Another rank's get no share."""
    x, chosen, shares = args
    foreign = (chosen < held.start) | (chosen >= held.stop)
    return x, (chosen - held.start).masked_fill(foreign, 0), shares.masked_fill(foreign, 0)


def find_sublayers(layers: nn.Module) -> Iterator[Sublayer]:
    yield from map(Experts, stacked_experts(layers, static=False))
    for module in layers.modules():
        linears, weights = _linears(module), dict(module.named_parameters())
        names = linears.keys()
        width = next((vars(module)[n] for n in ("head_dim", "head_size") if n in vars(module)), 0)
        width = getattr(module, "v_head_dim", width)
        if names & QUERIES and len(last := names & ATTENTION_OUTPUTS) == 1 and width:
            if not _mixes_heads(module):
                yield Attention(module, linears[last.pop()], width)
        elif len(last := names - MLP_INPUTS) == 1 and last < names and last <= MLP_OUTPUTS:
            by_column = (w for n, w in weights.items() if n.partition(".")[0] not in names)
            if all(weight.numel() == 1 for weight in by_column):
                yield MLP(module, linears[last.pop()])


def _mixes_heads(attention: Any) -> bool:
    """It has a norm over all its heads, keys that it chooses among, or a recurrent state."""
    if any(hasattr(attention, name) for name in ("indexer", "compressor", "A_log")):
        return True
    norms = (m for n, m in attention.named_children() if "norm" in n and "_a_" not in n)
    widest = max((weight.numel() for norm in norms for weight in norm.parameters()), default=0)
    return widest > getattr(attention, "head_dim", widest)


def _linears(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: each for name, each in module.named_children() if isinstance(each, nn.Linear)}


def _runs(shard: Shard, groups: list[int], width: int) -> list[slice]:
    """This rank's part of each of several groups of units, which lie end to end."""
    runs, start = [], 0
    for units in groups:
        part = shard.part(units, width)
        runs.append(slice(start + part.start, start + part.stop))
        start += units * width
    return runs


def _cut_outputs(linear: nn.Linear, shard: Shard, *groups: int) -> None:
    runs = _runs(shard, [*groups], linear.out_features // sum(groups))
    rows = [row for run in runs for row in range(run.start, run.stop)] if runs[1:] else runs[0]
    vars(linear)["kept"] = Kept(linear.out_features, linear.in_features, rows=rows)
    for name in dict(linear.named_parameters()):
        keep(linear, name, 0, *runs)
    linear.out_features = len(linear.weight)


def _cut_inputs(linear: nn.Linear, shard: Shard) -> None:
    columns = shard.part(linear.in_features)
    vars(linear)["kept"] = Kept(linear.out_features, linear.in_features, columns=columns)
    keep(linear, "weight", 1, columns)
    linear.in_features //= shard.size
    if linear.bias is not None:
        _add_once(linear, "bias", shard)


def _add_once(module: nn.Module, name: str, shard: Shard) -> None:
    """The other ranks' biases are zeros, so that all have modules of one shape."""
    if shard.rank:
        bias = module.get_parameter(name)
        setattr(module, name, nn.Parameter(torch.zeros(bias.shape, dtype=bias.dtype), False))


def keep(module: nn.Module, name: str, dim: int, *runs: slice) -> None:
    """Leave a parameter with only some runs of one dimension. If it is unread, it stays so."""
    weight = module.get_parameter(name)
    if isinstance(weight, Deferred):
        shape = [*weight.shape]
        shape[dim] = sum(run.stop - run.start for run in runs)
        make = weight.make
        # A copy, so that the rest can be freed.
        part: Tensor = Deferred.of(shape, weight.dtype, lambda: _join(make(), dim, runs).clone())
    else:
        part = _join(weight.detach(), dim, runs)
    setattr(module, name, nn.Parameter(part, requires_grad=False))


def _join(weight: Tensor, dim: int, runs: tuple[slice, ...]) -> Tensor:
    parts = [_narrow(weight, dim, run) for run in runs]
    return torch.cat(parts, dim) if parts[1:] else parts[0]


def _narrow(weight: Tensor, dim: int, run: slice) -> Tensor:
    if isinstance(weight, Folded) and dim != weight.output_dim:
        inputs = dim >= weight.ndim - 2  # or else it is that of the experts
        index = (*[slice(None)] * (weight.ndim - 1 if inputs else dim), run)
        held: list[Any] = weight.parts
        parts: list[Any] = [
            each[index].clone() if isinstance(each, Tensor) else cut(each, index) for each in held
        ]
        if all(each is not None for each in parts):
            return Folded.of(parts, weight.dtype, weight.sources, weight.transposed)
        weight = weight.value()
    return weight[(*[slice(None)] * dim, run)]
