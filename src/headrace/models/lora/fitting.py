"""Finds which of a model's matrices each tensor of an adapter changes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from headrace.models.lora.files import CONFIG, AdapterError, Saved
from headrace.protocol.lora import Adaptable

FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})\.(\w+)")
WRAPPERS = re.compile(r"^(model\.|language_model\.|transformer\.)+")
MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
UPRIGHT_SINCE = 0, 19  # before it, peft took every stack for [experts, inputs, outputs]


class Factors(NamedTuple):
    """A matrix changes by `scale * B[rows] @ A`. `a` and `b` name tensors.

    `stacked` tensors hold every expert: A is [experts * rank, inputs], B [outputs, rank * experts].
    `swapped` ones are alike, but their product is the transpose of the change.
    """

    a: str
    b: str
    rank: int
    scale: float
    form: Literal["plain", "stacked", "swapped"] = "plain"
    rows: slice = slice(None)
    expert: int = 0  # of a plain one


Fit = dict[Adaptable, list[Factors]]


def fit(saved: Saved, matrices: Sequence[Adaptable], max_rank: int) -> Fit:
    """Every tensor must find its matrix, or the answers would be wrong in silence."""
    by_name = {_plain_name(matrix.name): matrix for matrix in matrices}
    found: Fit = defaultdict(list)
    for module, (a, b) in _pairs(saved).items():
        name, expert = _plain_name(module), None
        if each := EXPERT.fullmatch(name):
            name, expert = f"{each[1]}.{MIXTRAL.get(each[3], each[3])}", int(each[2])
        matrix = by_name.get(name)
        if matrix and (matrix.experts == 0 if expert is None else expert < matrix.experts):
            rank, scale = saved.config.rank_and_scale(module)
            wanted = (rank, matrix.inputs), (matrix.outputs, rank)
            if (shapes := (saved.tensors[a].shape, saved.tensors[b].shape)) != wanted:
                raise _misfit(saved, module, shapes, f"{wanted[0]} and {wanted[1]}")
            found[matrix].append(Factors(a, b, rank, scale, expert=expert or 0))
        else:
            for matrix, factors in _stacked(saved, module, a, b, by_name):
                found[matrix].append(factors)
    for matrix, changes in found.items():
        if (rank := max(factors.rank for factors in changes)) > max_rank:
            raise AdapterError(
                f"it has rank {rank} at {matrix.name}. Raise max_lora_rank from {max_rank}"
            )
        stacked = any(factors.form != "plain" for factors in changes)
        if len(changes) > (1 if stacked else len({factors.expert for factors in changes})):
            raise AdapterError(f"it changes {matrix.name} twice")
    return found


def _plain_name(name: str) -> str:
    """Without what differs between a family's classes, and between releases of transformers."""
    return WRAPPERS.sub("", name).replace(".block_sparse_moe.", ".mlp.")


def _pairs(saved: Saved) -> dict[str, tuple[str, str]]:
    """The names of A and B, by module."""
    halves: dict[str, dict[str, str]] = defaultdict(dict)
    for name in saved.tensors:
        if not (match := FACTOR.fullmatch(name)):
            raise AdapterError(f"it holds {name}: {_kind_of(saved, name)}")
        halves[match[1]][match[2]] = name
    if not halves:
        raise AdapterError("it holds no tensors")
    for module, pair in halves.items():
        for missing in {"A", "B"} - pair.keys():
            raise AdapterError(f"{module} has no lora_{missing}")
    return {module: (pair["A"], pair["B"]) for module, pair in halves.items()}


def _kind_of(saved: Saved, name: str) -> str:
    if any(f".{module}." in name for module in saved.config.modules_to_save or ()):
        return "modules_to_save is not supported"
    if name.endswith("bias"):
        return "training the bias is not supported"
    if "embed" in name or "lm_head" in name:
        return "the embedding and the output layer cannot be changed"
    return "only lora_A and lora_B are supported"


def _stacked(
    saved: Saved, module: str, a: str, b: str, by_name: dict[str, Adaptable]
) -> list[tuple[Adaptable, Factors]]:
    """For `target_parameters`. Only a tensor's shape says which stack it is for."""
    owner = module.replace(".base_layer", "")
    gate, up, down = (by_name.get(f"{_plain_name(owner)}.{MIXTRAL[n]}") for n in ("w1", "w3", "w2"))
    if not (some := gate or down) or not some.experts:
        raise AdapterError(
            f"it changes {module}, which this model lacks, or which cannot take an adapter here"
            f"{_origin(saved)}"
        )
    shapes = saved.tensors[a].shape, saved.tensors[b].shape
    stacks: list[tuple[str, int, int, list[tuple[Adaptable, slice]]]] = []
    if gate and up:
        halves = slice(gate.outputs), slice(gate.outputs, None)
        first, second = (slice(0, None, 2), slice(1, None, 2)) if gate.interleaved else halves
        stacks += [("gate_up_proj", 2 * gate.outputs, gate.inputs, [(gate, first), (up, second)])]
    if down:
        stacks += [("down_proj", down.outputs, down.inputs, [(down, slice(None))])]
    version = tuple(map(int, re.findall(r"\d{1,9}", saved.config.peft_version or "")[:2]))
    swapped = version < UPRIGHT_SINCE and not some.transposed
    for swap in (swapped, not swapped):  # the release matters only where a matrix is square
        for name, outputs, inputs, shares in stacks:
            rank, scale = saved.config.rank_and_scale(f"{owner}.{name}")
            across, high = (outputs, inputs) if swap else (inputs, outputs)
            if shapes == ((rank * some.experts, across), (high, rank * some.experts)):
                factors = Factors(a, b, rank, scale, "swapped" if swap else "stacked")
                return [(matrix, factors._replace(rows=rows)) for matrix, rows in shares]
    sizes = " or ".join(f"{outputs} x {inputs}" for _, outputs, inputs, _ in stacks)
    raise _misfit(saved, module, shapes, f"those for {some.experts} experts of {sizes}")


def _misfit(saved: Saved, module: str, shapes: tuple[object, object], wanted: str) -> AdapterError:
    return AdapterError(
        f"lora_A and lora_B of {module} have the shapes {shapes[0]} and {shapes[1]}, where this "
        f"model and the rank in {CONFIG} need {wanted}{_origin(saved)}"
    )


def _origin(saved: Saved) -> str:
    base = saved.config.base_model_name_or_path
    return f". It was trained on {base}" if base else ""
