"""Whether a model can be split as a mesh asks, which is settled before any weight is read."""

from typing import NamedTuple

from headrace.errors import StartupError
from headrace.models.families import DecoderSpec
from headrace.ops.mesh import Mesh, Shard


class Extent(NamedTuple):
    """A number of things that the ranks of a layer share out."""

    name: str
    number: int
    copied: bool = False  # if there are fewer than ranks, several hold the same one
    uneven: bool = False  # ranks need not have equally many, but each needs one

    def fits(self, size: int) -> bool:
        if self.uneven:
            return size <= self.number
        return not self.number % size or (self.copied and not size % self.number)


def unsplittable(what: str, into_stages: bool, reason: str | None = None) -> StartupError:
    name = "pipeline_parallel_size" if into_stages else "tensor_parallel_size"
    because = f", because {reason}" if reason else ""
    return StartupError(f"{what} cannot be split among devices{because}. Leave out {name}.")


def refuse_split(mesh: Mesh, what: str) -> None:
    """For a model that runs on one device only."""
    if mesh.ranks > 1:
        raise unsplittable(what, mesh.shard.size == 1)


def check_sizes(mesh: Mesh, extents: list[Extent], layers: int, has_experts: bool) -> None:
    size = mesh.shard.size
    if mesh.shard.whole_experts and not has_experts:
        raise StartupError("enable_expert_parallel needs a model with experts. Leave it out.")
    if misfit := next((extent for extent in extents if not extent.fits(size)), None):
        most = min(extent.number for extent in extents if not extent.copied)
        fitting = [n for n in range(1, most + 1) if all(extent.fits(n) for extent in extents)]
        raise StartupError(
            f"tensor_parallel_size={size} does not divide the model's {misfit.number} "
            f"{misfit.name}. These sizes do: {', '.join(map(str, fitting))}."
        )
    if mesh.stage.count > layers:
        raise StartupError(
            f"pipeline_parallel_size={mesh.stage.count} is more than the model's {layers} layers. "
            f"Choose from 1 to {layers}."
        )


def expert_extent(shard: Shard, count: int, inner: int) -> Extent:
    if shard.whole_experts:
        return Extent("experts", count, uneven=True)
    return Extent("columns of an expert", inner)


def check_native(mesh: Mesh, spec: DecoderSpec) -> None:
    layers, mixture = spec.num_hidden_layers, spec.mixture
    sparse = sum(map(mixture.covers, range(layers))) if mixture else 0
    extents = [Extent("attention heads", spec.num_attention_heads)]
    extents.append(Extent("key and value heads", spec.num_key_value_heads, copied=True))
    if sparse < layers:
        extents.append(Extent("columns of an MLP", spec.intermediate_size))
    if mixture and sparse:
        sizes = mixture.num_experts, mixture.moe_intermediate_size
        extents.append(expert_extent(mesh.shard, *sizes))
        if mixture.shared_size:
            extents.append(Extent("columns of the shared experts", mixture.shared_size))
    check_sizes(mesh, extents, layers, has_experts=sparse > 0)


def cache_share(mesh: Mesh, spec: DecoderSpec, whole: int) -> int:
    """This rank's part of what the whole model caches for a token."""
    layers = spec.num_hidden_layers
    ways = 1 if spec.latent else min(mesh.shard.size, spec.num_key_value_heads)
    return whole * len(mesh.stage.layers(layers)) // (layers * ways)
