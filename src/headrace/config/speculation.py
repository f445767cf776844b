"""The entries of `speculative_config`, which have vLLM's names."""

import reprlib
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from headrace.config.checking import Invalid, build_record, refuse_unknown
from headrace.config.engine import EngineConfig, Positive
from headrace.errors import StartupError

Method = Literal["ngram", "suffix", "draft_model", "eagle", "eagle3", "mtp", "dflash"]
MOST_DRAFTS = 64
Length = Annotated[int, Meta(ge=1, le=MOST_DRAFTS)]

LOOKUPS = ("ngram", "suffix")
USUAL_DRAFTS = {"ngram": 5}  # that of dflash is settled once its head is loaded
OTHER_DRAFTS = 3
USUAL_NGRAM = 5
CHECKPOINT_KEYS = ("model", "revision", "quantization", "draft_tensor_parallel_size")


class Speculation(Struct, frozen=True, kw_only=True):
    method: Method
    num_speculative_tokens: Length = OTHER_DRAFTS
    self_tuning: bool = True  # or else every draft is as long as it may be
    disable_by_batch_size: Positive | None = None

    model: Annotated[str, Meta(min_length=1)] | None = None
    revision: str | None = None
    quantization: str | None = None
    draft_tensor_parallel_size: Positive | None = None

    prompt_lookup_min: Length = USUAL_NGRAM
    prompt_lookup_max: Length = USUAL_NGRAM

    suffix_decoding_max_tree_depth: Length = 24
    suffix_decoding_max_cached_requests: Annotated[int, Meta(ge=0)] = 10_000
    suffix_decoding_max_spec_factor: Annotated[float, Meta(ge=0, le=64)] = 64.0
    suffix_decoding_min_token_prob: Annotated[float, Meta(ge=0, le=1)] = 0.1

    @property
    def looks_up(self) -> bool:
        """Its drafts are copied from earlier text, on the host."""
        return self.method in LOOKUPS


def read_speculation(config: EngineConfig) -> Speculation | None:
    """The checked entries, with their defaults filled in. None if speculation is off."""
    if not config.speculative_config:
        return None
    refuse_unknown(
        config.speculative_config, Speculation.__struct_fields__, "speculative_config key"
    )
    given = {key: value for key, value in config.speculative_config.items() if value is not None}
    if given.get("model") in LOOKUPS and given.setdefault("method", given["model"]) in LOOKUPS:
        del given["model"]
    given["method"] = _method(given)
    settings = _build(given)
    _refuse_foreign(given, settings)

    if settings.method == "suffix":
        given.setdefault("num_speculative_tokens", settings.suffix_decoding_max_tree_depth)
    given.setdefault("num_speculative_tokens", USUAL_DRAFTS.get(settings.method, OTHER_DRAFTS))
    given.setdefault("prompt_lookup_min", given.get("prompt_lookup_max", USUAL_NGRAM))
    given.setdefault("prompt_lookup_max", given["prompt_lookup_min"])
    settings = _build(given)
    if settings.prompt_lookup_min > settings.prompt_lookup_max:
        raise StartupError(
            f"In speculative_config, prompt_lookup_min={settings.prompt_lookup_min} is above "
            f"prompt_lookup_max={settings.prompt_lookup_max}. Lower the one, or raise the other."
        )
    return settings


def check_speculation(config: EngineConfig) -> None:
    """Refuse a bad entry, or a split that it cannot serve. `config` is of the whole engine."""
    if (settings := read_speculation(config)) is None:
        return
    if config.pipeline_parallel_size > 1:
        raise StartupError(
            "speculative_config does not work with pipeline_parallel_size. Leave one of them out."
        )
    if settings.draft_tensor_parallel_size not in (None, config.tensor_parallel_size):
        raise StartupError(
            "In speculative_config, draft_tensor_parallel_size differs from tensor_parallel_size. "
            "A drafter runs on the devices of its target, so leave it out."
        )


def _method(given: dict[str, Any]) -> Any:
    method, name = given.get("method"), str(given.get("model", "")).rstrip("/").split("/")[-1]
    if isinstance(method, str) and method.endswith("_mtp"):  # vLLM has had one for each family
        return "mtp"
    if method is not None:
        return method
    if not name:
        raise StartupError(
            'speculative_config needs a method or a model. Try {"method": "suffix"}.'
        )
    named = (head for head in ("eagle3", "eagle", "dflash") if head in name.lower())
    return next(named, "draft_model")


def _build(given: dict[str, Any]) -> Speculation:
    try:
        return build_record(Speculation, given)
    except Invalid as error:
        methods = ", ".join(Method.__args__)  # type: ignore[attr-defined]
        problem = f"choose one of {methods}" if error.field == "method" else error.problem
        raise StartupError(
            f"In speculative_config, {error.field}={reprlib.repr(given.get(error.field))} "
            f"is not valid: {problem}."
        ) from None


def _refuse_foreign(given: dict[str, Any], settings: Speculation) -> None:
    method = settings.method
    for key in given:
        if (
            (key.startswith("prompt_lookup_") and method != "ngram")
            or (key.startswith("suffix_decoding_") and method != "suffix")
            or (key in CHECKPOINT_KEYS and settings.looks_up)
        ):
            raise StartupError(
                f"In speculative_config, {key} does not apply to the method {method}. Leave it out."
            )
    if not (settings.looks_up or method == "mtp" or settings.model):
        raise StartupError(
            f"In speculative_config, the method {method} needs a model: a Hub name or a folder."
        )
