"""Finds a checkpoint's transformers definition, and builds it with its weights."""

import copy
import dataclasses
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.models.adapter.overrides import apply_overrides, overrides_rope
from headrace.models.checkpoint import DUMMY_BOUND, Checkpoint
from headrace.models.families import Config
from headrace.models.files import fetch, read_model_config
from headrace.models.quantization import without_quantization
from headrace.quant.sources import MATRICES

logger = logging.getLogger(__name__)

FACTORIES = {
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
}
CAUSAL_NAMES = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
CONTEXT_FIELDS = (
    "max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length",
)  # fmt: skip


@dataclass(frozen=True)
class Definition:
    model_class: Any
    config: Any

    @property
    def name(self) -> str:
        return self.model_class.__name__

    @property
    def is_remote(self) -> bool:
        return not self.model_class.__module__.startswith("transformers.")

    def create(self, dtype: torch.dtype) -> Any:
        """A model with the definition's own initial weights, and the plainest of its code paths."""
        config = copy.deepcopy(self.config)
        return self.model_class._from_config(config, dtype=dtype, **PLAIN).eval()

    def count_parameters(self, embeddings: bool = True) -> int:
        with torch.device("meta"):
            return self.create(torch.float32).num_parameters(exclude_embeddings=not embeddings)

    def blank(self, dtype: torch.dtype, device: torch.device) -> Any:
        with device, no_init_weights():
            model = self.create(dtype)
        model.tie_weights()
        return model

    def dummy(self, dtype: torch.dtype, device: torch.device) -> Any:
        model = self.blank(dtype, device)
        generator = torch.Generator(device).manual_seed(0)
        for weight in model.to(device).parameters():
            if weight.is_floating_point():
                weight.uniform_(-DUMMY_BOUND, DUMMY_BOUND, generator=generator)
        return model

    def load(self, folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
        """By transformers alone, as a reference should be. `read` is quicker."""
        model, spare = self.assemble(folder, dtype)
        self.warn_of_spare(spare)
        for weight in model.parameters():
            weight.data = weight.data.to(device, copy=True)  # no longer a view of the file
        return model.to(device)

    def read(self, files: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
        """transformers places views of the files, and those that it leaves alone are then read."""
        for name in sorted(files.shapes):
            if name.rpartition(".")[2] in MATRICES:  # or it would cast codes and drop the scales
                files.check_float(name)
        views = files.views()
        model, spare = self.assemble(dict(views), dtype)
        self.warn_of_spare(spare)
        for weight in model.parameters():
            weight.data = files.bring(weight.data)
        return model.to(device)

    def assemble(self, source: Path | dict[str, Any], dtype: torch.dtype) -> tuple[Any, list[str]]:
        """The model from a folder or from tensors, and the names of those that it does not use."""
        folder, tensors = (source, None) if isinstance(source, Path) else (None, source)
        model, report = self.model_class.from_pretrained(
            folder,
            state_dict=tensors,
            config=copy.deepcopy(self.config),
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,  # the class is chosen already
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported here, by name
            **PLAIN,
        )
        # transformers makes up whatever it did not find.
        if wrong := sorted([*report["missing_keys"], *(n for n, *_ in report["mismatched_keys"])]):
            raise StartupError(
                f"The checkpoint has no tensor that fits {wrong[0]} of {self.name}. It is "
                "incomplete, or does not belong to this config.json."
            )
        return model, sorted(report["unexpected_keys"])

    def warn_of_spare(self, spare: list[str]) -> None:
        if spare:
            logger.warning(
                "%s does not use %d tensors, such as %s", self.name, len(spare), spare[0]
            )

    def context_length(self) -> int | None:
        """None if the model states no limit."""
        text = self.config.get_text_config()
        stated = (getattr(text, name, None) for name in CONTEXT_FIELDS)
        length = next((size for size in stated if isinstance(size, int) and size > 0), None)
        ropes = self._ropes() if length else []
        for rope in ropes:
            if rope.get("rope_type") in ("yarn", "linear") and rope.get("factor"):
                # Where RoPE differs by layer, as in Gemma 3, the stated length is the scaled one.
                unscaled = length if len(ropes) == 1 else 0
                trained = rope.get("original_max_position_embeddings") or unscaled
                length = max(length or 0, int(trained * rope["factor"]))
        return length

    def short_context(self) -> int | None:
        """The length past which longrope changes the frequencies of every position."""
        switching = (rope for rope in self._ropes() if rope.get("rope_type") == "longrope")
        return min((rope["original_max_position_embeddings"] for rope in switching), default=None)

    def _ropes(self) -> list[Config]:
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def define(config: Any, architectures: list[str] | None = None) -> Definition:
    """The class that generates text from `config`: the one named, if there is a choice."""
    classes = [kinds[type(config)] for kinds in FACTORIES.values() if type(config) in kinds]
    known = [getattr(transformers, n) for n in architectures or () if hasattr(transformers, n)]
    # The text half of a larger model is mapped under the whole's config only.
    named = [
        cls
        for cls in known
        if cls in classes or (cls.__name__ in CAUSAL_NAMES and cls.config_class is type(config))
    ]
    # Another head's checkpoint may load into this one, and would then give nonsense.
    if not named and (known or not classes):
        name = architectures[0] if architectures else config.model_type
        raise StartupError(f"{name} is not a decoder that generates text, and only those are run.")
    model_class = (named or classes)[0]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    return Definition(model_class, config)


def read_definition(settings: EngineConfig, folder: Path) -> Definition:
    stored, overrides = read_model_config(folder, {}), settings.hf_overrides
    entries = stored | overrides
    code, model_type = entries.get("auto_map") or {}, str(entries.get("model_type"))
    shipped = next((code[factory] for factory in FACTORIES if factory in code), None)

    def remote(reference: str) -> Any:
        source = fetch(settings.model, ["*.py"], folder.name, settings.download_dir)
        return get_class_from_dynamic_module(reference, source, cache_dir=settings.download_dir)

    trusted = shipped is not None and settings.trust_remote_code
    if trusted and "AutoConfig" in code:
        config_class = remote(code["AutoConfig"])
    elif model_type in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
    elif shipped:
        raise StartupError(
            f"{settings.model} needs Python code of its own. Read that code and, if you trust it, "
            "set trust_remote_code."
        )
    else:
        name = (entries.get("architectures") or [model_type])[0]
        raise StartupError(
            f"The architecture {name} (model_type {model_type}) is not known to transformers "
            f"{transformers.__version__}. Upgrade transformers, or check config.json."
        )
    entries = apply_overrides(stored, overrides, config_class)
    entries.pop("transformers_weights", None)  # it could name a pickle
    entries = without_quantization(entries)  # or transformers would look for its own kernels
    config = config_class.from_dict(json.loads(json.dumps(entries), object_hook=_revive))
    if overrides_rope(overrides) and not trusted and not _has_rope(config.get_text_config()):
        raise StartupError(f"hf_overrides sets a RoPE, and {model_type} models have none.")
    if shipped and trusted:
        return Definition(remote(shipped), config)
    names = entries.get("architectures")
    definition = define(config, names)
    if names and not any(hasattr(transformers, name) for name in names):
        # The load's own check would compare with the same stand-in, and so could not object.
        if code:
            remedy = "Read that code and, if you trust it, set trust_remote_code."
            raise StartupError(
                f"{names[0]} is defined by Python code that comes with {settings.model}. "
                + (remedy if shipped else "It is not a decoder that generates text.")
            )
        logger.warning("transformers has no %s. Running it as %s", names[0], definition.name)
    return definition


def _has_rope(config: Any) -> bool:
    return any(field.name == "rope_parameters" for field in dataclasses.fields(config))


def _revive(entry: Config) -> Config | float:
    """transformers writes an infinity as an object, since JSON has none."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


@contextmanager
def quietly(progress: bool = False) -> Iterator[None]:
    """Probes set off warnings that are meant for people who call the model themselves."""
    log = transformers.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    if not progress:
        log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
