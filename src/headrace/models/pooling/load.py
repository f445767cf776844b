"""From a recipe and a folder to a pooling model on the device."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
from msgspec import structs
from torch import Tensor, nn

from headrace.config.checking import refuse_unknown
from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.layers.build import Build, WeightSource
from headrace.models.base import Model
from headrace.models.checkpoint import Checkpoint, DummyWeights
from headrace.models.decoder import EMBEDDING, HEAD, Decoder
from headrace.models.extensions import Extensions
from headrace.models.families import Config, DecoderSpec, read_spec
from headrace.models.files import fetch, read_model_config, read_text
from headrace.models.pooling.encoder import Encoder
from headrace.models.pooling.encoders import FAMILIES, SHARED_FIELDS, EncoderSpec, read_encoder_spec
from headrace.models.pooling.heads import DenseModule, Difference, Stage, build_head
from headrace.models.pooling.model import PoolingModel
from headrace.models.pooling.recipe import DECODERS, ENTRIES, Recipe
from headrace.models.sizing import choose_length
from headrace.models.weights import open_checkpoint, refuse_leftovers
from headrace.platforms.base import Platform

REWARD_HEAD = Stage("score.0", "relu"), Stage("score.2")
# The heads that a checkpoint was trained with, and buffers that older releases stored.
SPARE = re.compile(
    r"(cls|lm_head|decoder|head|vocab_\w+|(pre_)?classifier|score|linear|qa_outputs)\..*"
    r"|(.*\.)?(pooler\..*|position_ids|token_type_ids|inv_freq)"
)
OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass(frozen=True)
class Respelled:
    """Finds a tensor with or without the prefix that a body has under a head."""

    source: WeightSource
    prefixes: tuple[str, ...]
    hidden: str = ""  # a tensor that is said not to be there

    def __contains__(self, name: str) -> bool:
        return name != self.hidden and self._spelling(name) in self.source

    def read(self, name: str, *where: Any, **options: Any) -> Tensor:
        return self.source.read(self._spelling(name), *where, **options)

    def _spelling(self, name: str) -> str:
        bare = name.removeprefix(self.prefixes[0])
        stems = [bare, *(bare.replace(new, old) for new, old in OLD_NAMES.items())]
        spellings = (prefix + stem for prefix in (*self.prefixes, "") for stem in stems)
        return next((spelling for spelling in spellings if spelling in self.source), name)


def _colbert_width(weights: WeightSource) -> int:
    """No config says it."""
    source = weights.source if isinstance(weights, Respelled) else weights
    shapes = source.shapes if isinstance(source, Checkpoint) else {}
    return (shapes.get("linear.weight") or (128,))[0]


class Loader:
    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        platform: Platform,
        extensions: Extensions,
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> None:
        self._config, self._folder, self._platform = config, folder, platform
        self._layers, self._recipe, self.dtype = extensions.layers, recipe, dtype
        self._stored = read_model_config(folder, {})
        self._raw = self._stored | config.hf_overrides

    def load(self) -> tuple[Model, int]:
        """The model and its longest input. Refuses what it can before weights are downloaded."""
        recipe, config, kind = self._recipe, self._config, str(self._raw.get("model_type"))
        if config.compile:
            raise StartupError("compile does not work with pooling models. Leave it off.")
        if config.quantization or "quantization_config" in self._raw:
            raise StartupError("quantization does not work with pooling models. Use a plain one.")
        modes, layers = recipe.chain.modes or (), list[nn.Module]()
        if recipe.causal or (kind in FAMILIES and config.model_impl != "transformers"):
            body, layers, length = self._native()
        elif config.model_impl == "native":
            raise StartupError(
                f"This {kind} model has no native pooling. Set model_impl to auto to run it as "
                "transformers defines it."
            )
        else:
            from headrace.models.pooling.padded import load_padded  # transformers takes seconds

            body, length = load_padded(config, self._folder, self._platform, recipe, self.dtype)
            modes = modes if recipe.states_modes else (body.usual_mode,)
        layers += self._dense_modules(body.hidden_size * (1 if recipe.chain.late else len(modes)))
        bare_tokens = "embed" in recipe.tasks
        return PoolingModel(body, layers, modes, bare_tokens, self._platform.upload), length

    def _native(self) -> tuple[Model, list[nn.Module], int]:
        config, platform, recipe = self._config, self._platform, self._recipe
        spec = self._decoder_spec() if recipe.causal else self._encoder_spec()
        stored = self._raw.get("dtype") or self._raw.get("torch_dtype")
        post_norm = isinstance(spec, EncoderSpec) and not spec.pre_norm
        if config.dtype == "auto" and post_norm and stored != "bfloat16":
            # A stream that every layer normalizes stays small, so it can have finer steps.
            self.dtype = platform.preferred_dtype(torch.float16)
        context, size = spec.context_length, self.dtype.itemsize
        if config.max_model_len is None:
            context = min(context, recipe.max_length or context)
        cache = spec.cache_elements_per_token if isinstance(spec, DecoderSpec) else 0
        length = choose_length(config, platform, context, spec.parameters * size, cache * size)
        with self._weights(partial(open_checkpoint, config, self._folder)) as build:
            if isinstance(spec, DecoderSpec):
                return *self._decoder(build, spec, length), length
            return *self._encoder(build, spec, length), length

    def _decoder_spec(self) -> DecoderSpec:
        own_code = "AutoModel" in (self._raw.get("auto_map") or ()) and self._recipe.head == "none"
        if own_code and "is_causal" not in self._raw:
            raise StartupError(
                "This model comes with code of its own, which pooling does not run, and which may "
                'attend both ways. Say whether it does: set "is_causal" through hf_overrides.'
            )
        fixed: Config = {"architectures": [DECODERS[self._raw["model_type"]]]}
        stored = dict.fromkeys(ENTRIES) | self._stored
        spec = read_spec(stored | fixed, self._config.hf_overrides | fixed)
        return structs.replace(spec, tie_word_embeddings=True)  # so that it reads no head

    def _encoder_spec(self) -> EncoderSpec:
        known = {*self._stored, *SHARED_FIELDS, *ENTRIES, "architectures", "dtype", "torch_dtype"}
        refuse_unknown(self._config.hf_overrides, sorted(known), "entry for hf_overrides")
        return read_encoder_spec(self._raw)

    def _decoder(
        self, build: Build, spec: DecoderSpec, length: int
    ) -> tuple[Model, list[nn.Module]]:
        named = replace(build, weights=Respelled(build.weights, ("model.",), HEAD))
        body, head = Decoder(named, spec, length), self._recipe.head
        del body.head
        body.grouped = not self._layers
        if head == "vocabulary":
            source = HEAD if HEAD in build.weights else EMBEDDING
            shape, words = (
                (spec.vocab_size, spec.hidden_size),
                self._judging_tokens(spec.vocab_size),
            )
            rows = (build.read(source, *shape, index=(slice(at, at + 1),)) for at in words)
            return body, [Difference(*rows)]
        stages = REWARD_HEAD if head in ("reward", "process") else (Stage("score"),)
        return body, self._head(named, stages, spec.hidden_size)

    def _encoder(
        self, build: Build, spec: EncoderSpec, length: int
    ) -> tuple[Model, list[nn.Module]]:
        head, late = self._recipe.head, self._recipe.chain.late
        if head in ("reward", "process", "vocabulary"):
            raise StartupError("Reward heads and classifier_from_token are for decoders.")
        named = replace(build, weights=Respelled(build.weights, spec.names.prefixes))
        body = Encoder(named, spec, length, self._platform.upload, hides_keys=late is not None)
        stages = spec.sequence_head if head == "sequence" else spec.token_head
        return body, self._head(named, stages, spec.hidden_size)

    def _head(self, build: Build, stages: tuple[Stage, ...], hidden: int) -> list[nn.Module]:
        if self._recipe.head == "none":
            return []
        outputs = len(self._recipe.labels)
        if self._recipe.head == "colbert":
            stages, outputs = (Stage("linear"),), _colbert_width(build.weights)
        name = f"{stages[-1].name}.weight"
        if self._config.load_format != "dummy" and name not in build.weights:
            raise StartupError(
                f"The checkpoint has no {name}, so it has no trained head for "
                f"{self._recipe.tasks[0]}. Set convert to embed, or use a model that has one."
            )
        return build_head(build, stages, hidden, outputs)

    def _judging_tokens(self, vocab_size: int) -> list[int]:
        words, config = self._raw["classifier_from_token"], self._config
        source, revision = (
            (config.tokenizer, None) if config.tokenizer else (config.model, config.revision)
        )
        path = fetch(source, ["tokenizer.json"], revision, config.download_dir) / "tokenizer.json"
        find = tokenizers.Tokenizer.from_str(read_text(path)).token_to_id
        found = [find(str(word)) for word in words] if isinstance(words, list) else []
        ids = [token for token in found if token is not None and token < vocab_size]
        if not len(found) == len(ids) == 2:
            raise StartupError(
                f"classifier_from_token is {words!r}. It must be two tokens of the vocabulary, "
                'such as ["no", "yes"].'
            )
        return ids

    def _dense_modules(self, width: int) -> Iterator[nn.Module]:
        for dense in self._recipe.chain.dense:
            if dense.in_features != width:
                raise StartupError(
                    f"{dense.path} takes {dense.in_features} numbers, and is given {width}. "
                    "Check modules.json and pooler_config."
                )
            with self._weights(partial(self._open_dense, dense.path)) as build:
                yield DenseModule(build, dense)
            width = dense.out_features

    def _open_dense(
        self, place: str, dtype: torch.dtype, device: torch.device
    ) -> closing[Checkpoint]:
        name, config = f"{place}/model.safetensors", self._config
        path = self._folder / name
        if not path.exists():
            path = fetch(config.model, [name], self._folder.name, config.download_dir) / name
        if not path.exists():
            raise StartupError(
                f"{config.model} has no {name}. Only safetensors weights are read: "
                "sentence-transformers writes them when it saves the model again."
            )
        return closing(Checkpoint([path], dtype, device, progress=False))

    @contextmanager
    def _weights(
        self, files: Callable[[torch.dtype, torch.device], closing[Checkpoint]]
    ) -> Iterator[Build]:
        ops, device = self._platform.ops, self._platform.device
        if self._config.load_format == "dummy":
            yield Build(ops, DummyWeights(self.dtype, device), device, layers=self._layers)
            return
        with files(self.dtype, device) as weights:
            yield Build(ops, weights, device, layers=self._layers)
        refuse_leftovers(weights.unread, SPARE.fullmatch)
