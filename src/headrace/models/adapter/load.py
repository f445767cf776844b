"""From settings and a folder to a rewired model that has been checked."""

import gc
import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.errors import HeadraceError, StartupError
from headrace.layers.lora import Bank
from headrace.models.adapter.context import Target, UnfitError
from headrace.models.adapter.definition import Definition, quietly, read_definition
from headrace.models.adapter.lora import AdaptableOps
from headrace.models.adapter.model import Rewired
from headrace.models.adapter.quantized import QuantizedLoading
from headrace.models.adapter.rewire import Route, rewire
from headrace.models.adapter.routes import ROUTES, find_route, miniature_of, recorded_route, summary
from headrace.models.adapter.split_check import check_split
from headrace.models.adapter.split_loading import PartDefinition
from headrace.models.adapter.trial import LENGTHS, Trial, own_logits, probe_tokens
from headrace.models.checkpoint import find_weights
from headrace.models.quantization import weight_bytes
from headrace.models.sizing import cache_dtype, choose_length
from headrace.models.splitting import unsplittable
from headrace.models.vision.model import take_encoder, with_images
from headrace.models.weights import open_checkpoint, shows_progress
from headrace.platforms.base import Platform
from headrace.quant.choice import Quantization

logger = logging.getLogger(__name__)

OURS = (HeadraceError, torch.OutOfMemoryError)  # the errors that say nothing of the definition
UNSTATED_CONTEXT = 8192  # the default length for a model that states no limit
# Of the logits' spread. In 16 bits, rounding alone comes to a tenth, so only gross faults show.
DRIFT = {torch.float32: 0.01, torch.float16: 0.4, torch.bfloat16: 0.4}
MASKED = -1e4  # some models rule tokens out by giving them the lowest logit there is


def load_rewired(
    config: EngineConfig,
    folder: Path,
    platform: Platform,
    dtype: torch.dtype,
    quantization: Quantization | None = None,
    bank: Bank | None = None,
) -> Rewired:
    """Refuses whatever it can before the weights are downloaded."""
    progress = shows_progress(config)
    name = config.model
    try:
        with quietly(progress):
            definition = read_definition(config, folder)
            name = definition.name
            loading = _Loading(config, folder, platform, dtype, definition, quantization, bank)
            model = loading.finish(progress)
    except OURS:
        raise
    except Exception as error:  # the definition's own code, which may raise anything
        logger.debug("The adapter failed", exc_info=True)
        raise StartupError(f"{name} cannot be run: {summary(error)}.") from None
    if model.states is not None:
        logger.warning("%s is slow and caches no prefixes, because it %s", name, model.obstacle)
    elif model.obstacle and platform.records_graphs:
        logger.warning("%s runs without graphs, because it %s", name, model.obstacle)
    else:
        logger.info("Rewired %s from transformers", name)
    return model


@dataclass
class _Loading:
    config: EngineConfig
    folder: Path
    platform: Platform
    dtype: torch.dtype
    definition: Definition
    quantization: Quantization | None
    bank: Bank | None

    def finish(self, progress: bool) -> Rewired:
        count = self.definition.count_parameters()
        tables = count - self.definition.count_parameters(False) if self.quantization else 0
        size = weight_bytes(self.quantization, count, tables, self.dtype)
        mesh = self.platform.mesh
        choose_length(self.config, self.platform, self._context(), size // mesh.ranks, 0)
        route = ROUTES[recorded_route(self.definition) or self._check_in_miniature()]
        if mesh.ranks > 1:
            check_split(self.definition, mesh, route.packed)
            self.definition = PartDefinition(
                self.definition.model_class, self.definition.config, mesh
            )
        weights = None
        if self.config.load_format != "dummy":
            weights = find_weights(self.config, self.folder, progress)
        try:
            return self._rewire(weights, route)
        except Exception as error:
            if not route.packed or mesh.ranks > 1 or isinstance(error, OURS):
                raise
            # This config switches on something that the miniature's did not.
            reason = summary(error)
        logger.warning("%s cannot be packed, because %s", self.definition.name, reason)
        gc.collect()  # the first attempt's weights
        return self._rewire(weights, ROUTES[self._check_in_miniature(reason)])

    def _check_in_miniature(self, unpackable: str | None = None) -> str:
        logger.info("Checking %s against transformers in miniature", self.definition.name)
        miniature = miniature_of(self.definition)
        try:
            return find_route(miniature, unpackable)[0]
        except UnfitError as error:
            raise UnfitError(f"it does not match transformers in miniature ({error})") from None

    def _context(self) -> int:
        return self.definition.context_length() or self.config.max_model_len or UNSTATED_CONTEXT

    def _rewire(self, weights: list[Path] | None, route: Route) -> Rewired:
        config, platform, dtype = self.config, self.platform, self.dtype
        # Longrope has two sets of frequencies, and an engine has one: the short, unless asked.
        short, context = self.definition.short_context(), self._context()
        long = short is not None and route.packed and (config.max_model_len or 0) > short
        if long:
            logger.warning(
                "max_model_len is past %d, so every request gets longrope's long frequencies. "
                "transformers gives them only to requests that are longer than that.",
                short,
            )
        elif short is not None:
            context = min(context, short)

        def length(table_rows: int | None, elements: int) -> int:
            limit = min(table_rows or context, context)
            per_token = elements * cache_dtype(config, dtype).itemsize
            return choose_length(config, platform, limit, 0, per_token)

        device, ops, packed = platform.device, platform.ops, None
        if self.quantization is not None:
            packed = QuantizedLoading(self.definition, self.quantization, ops, dtype, device)
            original = packed.load(weights, shows_progress(config)) if weights else packed.dummy()
            ops = packed.ops
        elif weights:
            with open_checkpoint(config, self.folder, dtype, device) as files, quietly():
                original = self.definition.read(files, dtype, device)
        else:
            original = self.definition.dummy(dtype, device)
        if self.bank:
            ops = AdaptableOps(ops, self.bank, original)
        ways = platform.records_graphs, platform.guard is not None
        target = Target(ops, device, dtype, platform.page_size, *ways)
        split = original.split if platform.mesh.ranks > 1 else None
        with split.linked(device) if split else nullcontext():
            expected = own_logits(original, short if long else None) if weights else None
        encoder = take_encoder(original, config, self.folder, platform)
        if encoder and platform.mesh.stage.count > 1:
            raise unsplittable(self.definition.name, into_stages=True, reason="it takes images")
        model = rewire(original, route, target, length)
        if split:
            split.link(model, device)
        if packed is not None:
            packed.settle(model, encoder)
        if expected is not None:
            _compare(model, expected, target)
        return with_images(model, encoder, config, platform)


def _compare(model: Rewired, expected: Tensor, target: Target) -> None:
    """The last check, on the real weights and kernels, for what this config alone switches on."""
    found = Trial(model, probe_tokens(model.definition, max(LENGTHS)), target).logits()
    allowed = expected[0] > MASKED
    found, expected = found[:, allowed], expected[:, allowed]
    # The median, since rounding may send a token to another expert.
    drift = ((found - expected).std(-1) / expected.std(-1)).median()
    if not drift <= DRIFT[target.dtype]:
        raise UnfitError(f"its logits differ from transformers' by {drift:.1g} of their spread")
