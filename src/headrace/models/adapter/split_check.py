"""Whether a definition can be split: by its sizes, and by splitting a miniature of it."""

import copy
import logging
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from headrace.models.adapter.context import UnfitError
from headrace.models.adapter.definition import Definition
from headrace.models.adapter.routes import TOLERANCE, miniature_of, summary
from headrace.models.adapter.split import Split, find_layers
from headrace.models.adapter.sublayers import Experts, find_sublayers
from headrace.models.adapter.trial import LENGTHS, probe_tokens
from headrace.models.splitting import check_sizes, unsplittable
from headrace.ops.mesh import Mesh, Shard, Stage

logger = logging.getLogger(__name__)

NOTABLE_SHARE = 0.1  # norms and routers come to less


def check_split(definition: Definition, mesh: Mesh, packed: bool) -> None:
    """Raises StartupError, naming the setting at fault."""
    by_layer = mesh.shard.size == 1
    try:
        if not packed:
            raise UnfitError("it runs one request at a time")
        _check_sizes(definition, mesh)
        miniature = miniature_of(definition)
        tokens = probe_tokens(miniature, max(LENGTHS))[:1]
        expected = _logits(miniature, tokens)
        if mesh.shard.size > 1:
            _compare(_side_by_side(miniature, tokens, mesh.shard.whole_experts), expected)
        if by_layer := mesh.stage.count > 1:
            _compare(_in_stages(miniature, tokens), expected)
    except (UnfitError, *_FAULTS) as error:
        raise unsplittable(definition.name, by_layer, summary(error)) from None


_FAULTS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def _check_sizes(definition: Definition, mesh: Mesh) -> None:
    with torch.device("meta"):
        layers = find_layers(definition.create(torch.float32))
    sublayers = list(find_sublayers(layers)) if mesh.shard.size > 1 else []
    if mesh.shard.size > 1 and not sublayers:
        raise UnfitError("none of its layers has a form that ranks can share")
    extents = dict.fromkeys(each for sublayer in sublayers for each in sublayer.extents(mesh.shard))
    has_experts = any(isinstance(each, Experts) for each in sublayers)
    check_sizes(mesh, sorted(extents, key=lambda e: "head" not in e.name), len(layers), has_experts)
    shared = {weight for each in sublayers for weight in each.module.parameters()}
    whole = 1 - sum(map(Tensor.numel, shared)) / sum(map(Tensor.numel, layers.parameters()))
    if sublayers and whole > NOTABLE_SHARE and mesh.stage.first and not mesh.shard.rank:
        logger.warning("%.0f%% of %s's layers is whole on each rank", 100 * whole, definition.name)


def _logits(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits


@torch.inference_mode()
def _logits_of_part(miniature: Any, tokens: Tensor, mesh: Mesh) -> Tensor:
    part = copy.deepcopy(miniature)
    with Split(part, mesh, torch.float32).linked(tokens.device):
        return _logits(part, tokens)


def _side_by_side(miniature: Any, tokens: Tensor, whole_experts: bool) -> Tensor:
    """Two ranks, on a thread each."""
    barrier, parts, faults = threading.Barrier(2), [tokens, tokens], list[Exception]()

    def run(rank: int) -> Tensor | None:
        def gather(x: Tensor) -> Tensor:
            parts[rank] = x
            barrier.wait()
            stacked = torch.stack(parts)
            barrier.wait()
            return stacked

        shard = Shard(rank, 2, lambda x: gather(x).sum(0), gather, whole_experts)
        try:
            return _logits_of_part(miniature, tokens, Mesh(shard))
        except Exception as error:
            faults.append(error)
            barrier.abort()
            return None

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(run, range(2))
    if first is None or second is None:
        raise faults[0]
    return torch.cat([first, second])


def _in_stages(miniature: Any, tokens: Tensor) -> Tensor:
    """A stage for each layer, one after another."""
    sent, count = deque[Tensor](), len(find_layers(miniature))
    stages = (
        Stage(at, count, lambda x: x.copy_(sent.popleft()), sent.append) for at in range(count)
    )
    return [_logits_of_part(miniature, tokens, Mesh(stage=stage)) for stage in stages][-1]


def _compare(found: Tensor, expected: Tensor) -> None:
    allowed = expected > -1e4  # some models rule tokens out
    error = (found - expected).abs().max() / expected[allowed].std()
    if not error <= TOLERANCE:
        raise UnfitError(f"a split miniature's logits differ by {error:.1g} of their spread")
