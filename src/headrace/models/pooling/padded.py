"""Any other body, as transformers defines it. It runs padded, among rows of like length."""

import logging
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.errors import HeadraceError, StartupError
from headrace.models.adapter.definition import Definition, quietly
from headrace.models.adapter.overrides import apply_overrides
from headrace.models.adapter.routes import summary
from headrace.models.base import Model
from headrace.models.checkpoint import find_weights
from headrace.models.files import read_model_config
from headrace.models.pooling.encoder import PLAIN, Upload
from headrace.models.pooling.modules import Mode
from headrace.models.pooling.recipe import ENTRIES, Recipe
from headrace.models.quantization import plain_folder
from headrace.models.sizing import choose_length
from headrace.models.weights import shows_progress
from headrace.ops.batch import Batch
from headrace.platforms.base import Platform
from headrace.protocol.request import Request
from headrace.protocol.step import Admission

logger = logging.getLogger(__name__)

MAPPINGS = {
    "none": transformers.MODEL_MAPPING,
    "sequence": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "token": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}
USUAL_CONTEXT = 8192  # unless more is asked: attention may take memory as the square of it
MOST_SCORES = 2**24  # of one head, in a call of several rows
LEAST_FILL = 0.75  # of its longest row, in every row of a call


class Padded(Model):
    """With a classifier, a token's state is its logits, or those of its whole prompt."""

    whole_prompts, recordable = True, False

    def __init__(self, model: Any, recipe: Recipe, upload: Upload) -> None:
        super().__init__()
        self.model, self._upload, self._head = model, upload, recipe.head
        self._config = model.config.get_text_config()
        self.vocab_size = self._config.vocab_size
        self.hidden_size = len(recipe.labels) or self._config.hidden_size
        self._requests: list[Request] = []

    @property
    def usual_mode(self) -> Mode:
        encodes = type(self.model.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        return "cls" if encodes else "lasttoken"

    def admit(self, admissions: list[Admission]) -> None:
        self._requests = [admission.request for admission in admissions]

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        sizes = [len(request.prompt) for request in self._requests]
        starts = [*accumulate(sizes, initial=0)]
        output = batch.token_ids.new_empty(starts[-1], self.hidden_size, dtype=torch.float32)
        calls = list(self._calls(sizes))
        for rows in calls:
            try:
                found = self.run([self._requests[row] for row in rows])
            except Exception as error:  # its own code, on an input that it does not expect
                if len(rows) > 1:
                    calls += ([row] for row in rows)
                    continue
                logger.error("The model failed on an input: %s", summary(error))
                found = output.new_full((1, 1, 1), torch.nan)
            for row, states in zip(rows, found, strict=True):
                own = states if self._head == "sequence" else states[: sizes[row]]
                output[starts[row] : starts[row + 1]] = own
        return output if keep is None else output[keep]

    def run(self, requests: list[Request]) -> Tensor:
        """The first is the longest."""
        ids, mask, types = np.zeros((3, len(requests), len(requests[0].prompt)), np.int64)
        ids[:] = getattr(self._config, "pad_token_id", None) or 0
        for row, request in enumerate(requests):
            size, asked = len(request.prompt), request.pooling or PLAIN
            ids[row, :size], mask[row, : asked.visible or size] = request.prompt, 1
            types[row, asked.type_change or size : size] = 1
        inputs = {"input_ids": ids, "attention_mask": mask}
        if getattr(self._config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = types
        found = self.model(**{name: self._upload(array) for name, array in inputs.items()})
        return found.last_hidden_state if self._head == "none" else found.logits

    def _calls(self, sizes: list[int]) -> Iterator[list[int]]:
        # A decoder that classifies finds the end of a row by its pad token.
        alone = self._head == "sequence" and getattr(self._config, "pad_token_id", None) is None
        rows: list[int] = []
        for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
            longest = sizes[rows[0]] if rows else 0
            full = (len(rows) + 1) * longest**2 > MOST_SCORES
            if rows and (alone or full or sizes[row] < LEAST_FILL * longest):
                yield rows
                rows = []
            rows.append(row)
        yield rows


def load_padded(
    config: EngineConfig, folder: Path, platform: Platform, recipe: Recipe, dtype: torch.dtype
) -> tuple[Padded, int]:
    """The body and its longest input."""
    progress = shows_progress(config)
    try:
        with quietly(progress):
            definition = _define(config, folder, recipe)
            if config.load_format == "dummy":
                model = definition.dummy(dtype, platform.device)
            else:
                paths = find_weights(config, folder, progress)
                model = _read(definition, plain_folder(paths), dtype)
            body = Padded(model.to(platform.device), recipe, platform.upload)
            end = getattr(model.config, "eos_token_id", None)  # some classifiers need one
            body.run([Request(0, [1, end if isinstance(end, int) else 1], 1)])
    except (HeadraceError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the definition's own code, which may raise anything
        logger.debug("The definition failed", exc_info=True)
        raise StartupError(f"{config.model} cannot be run: {summary(error)}.") from None
    context = definition.context_length() or config.max_model_len or USUAL_CONTEXT
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            context -= module.padding_idx + 1  # as in RoBERTa, positions begin after it
    if config.max_model_len is None:
        context = min(context, recipe.max_length or context, USUAL_CONTEXT)
    logger.info("Running %s as transformers defines it, with padding", definition.name)
    return body, choose_length(config, platform, context, 0, 0)


def _define(config: EngineConfig, folder: Path, recipe: Recipe) -> Definition:
    stored = dict.fromkeys(config.hf_overrides.keys() & ENTRIES) | read_model_config(folder, {})
    raw = stored | config.hf_overrides
    kind = str(raw.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING or (raw.get("auto_map") and "is_causal" not in raw):
        raise StartupError(
            f"{config.model} (model_type {kind}) is not known to transformers "
            f"{transformers.__version__}, or has code of its own, which pooling does not run."
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    if config_class not in MAPPINGS.get(recipe.head, ()):
        raise StartupError(f"transformers has no {kind} model with this head ({recipe.head}).")
    entries = apply_overrides(stored, config.hf_overrides, config_class)
    entries.pop("transformers_weights", None)  # it could name a pickle
    settings, mapping = config_class.from_dict(entries), MAPPINGS[recipe.head]
    if recipe.head == "none" and config_class in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        mapping = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # T5's encoder alone
    return Definition(mapping[config_class], settings)


def _read(definition: Definition, folder: Path, dtype: torch.dtype) -> Any:
    model, report = definition.model_class.from_pretrained(
        folder, config=definition.config, dtype=dtype, use_safetensors=True,
        trust_remote_code=False, output_loading_info=True,
    )  # fmt: skip
    # transformers makes up what it does not find. A bare body's pooler is never used.
    bare = model.base_model is model
    for name in sorted(report["missing_keys"]):
        if not (bare and name.startswith("pooler.")):
            raise StartupError(
                f"The checkpoint has no tensor {name}. It is incomplete, or has no trained head."
            )
    model.config.use_cache = False
    for weight in model.parameters():
        weight.data = weight.data.clone()  # no longer a view of the file
    return model
